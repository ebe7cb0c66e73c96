"""Finds the C++ compiler, without importing Inductor."""

from __future__ import annotations

import os
import shutil

from preheat.compat import dynamo_if_loaded


def compiler_name() -> str:
    """Returns the command that Inductor runs unless its own setting names another."""
    return os.environ.get("CXX", "g++")


def compiler_path() -> str | None:
    return shutil.which(compiler_name())


def has_compiler() -> bool:
    """Returns whether there is a C++ compiler. Once Inductor has been imported, its own search decides."""
    found = dynamo_if_loaded.finds_compiler()
    return compiler_path() is not None if found is None else found
