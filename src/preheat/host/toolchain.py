"""The C++ compiler, as far as can be told without importing Inductor."""

from __future__ import annotations

import os
import shutil


def compiler_name() -> str:
    """Returns the command that Inductor runs unless its own setting names another."""
    return os.environ.get("CXX", "g++")


def compiler_path() -> str | None:
    return shutil.which(compiler_name())
