"""Tells the code that a target identifies, which is torch's and Python's, from the program's own."""

from __future__ import annotations

import functools
import os
import re
import sys
import types
from typing import Any

from preheat.replay.identity.fingerprint import IMMUTABLE_TYPE, is_torch_name

# Importing one of these imports Dynamo, or takes as long. No stored path may lead through them needlessly.
_COMPILER = re.compile(r"torch\.(_dynamo|_inductor|_functorch|_subclasses|_higher_order_ops|_export|fx)\b|preheat\b")
_QUERY = re.compile(
    r"^_*(get|is|are|has|can|current|initial|version|rank|len|in)(_|$)|_(enabled|available|count|allowed|supported)$"
)
_TRACED_STATE = re.compile(
    r"autocast|grad_enabled|inference_mode|torch_function|_nesting|dual_level|stack|default_dtype|is_\w*(ing|export)$"
)


@functools.cache
def is_standard(module: str) -> bool:
    """Returns True for a module of the standard library, and False for a user's file that shares its name."""
    package = module.partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None)
    folders = (os.path.dirname(functools.__file__), sys.base_prefix, sys.base_exec_prefix)
    return package in sys.stdlib_module_names and (
        file is None or (file.startswith(folders) and "site-packages" not in file)
    )


def home_of(value: Any) -> str:
    """Returns the name of the module that defines a function or class, or else the object's class."""
    if type(value) is types.FunctionType:
        # Not __module__, which functools.wraps copies from the function that is wrapped.
        return str(value.__globals__.get("__name__"))
    if issubclass(type(value), types.ModuleType):
        return str(vars(value).get("__name__"))
    kind = value if issubclass(type(value), type) else type(value)
    module = str(kind.__module__)
    return "<made at run time>" if is_standard(module) and _is_made_for_a_caller(kind, module) else module


def _is_made_for_a_caller(kind: type, module: str) -> bool:
    """Returns True for a class that only names the module that made it, as one from ``make_dataclass`` does."""
    if kind.__flags__ & IMMUTABLE_TYPE or "<locals>" in kind.__qualname__:
        return False
    held = getattr(sys.modules.get(module), "__dict__", {}).get(kind.__qualname__.partition(".")[0])
    return held is None if "." in kind.__qualname__ else held is not kind


@functools.cache
def is_fixed(module: str) -> bool:
    """Returns True if the module's source is the same in every process that has the same target."""
    return (
        is_torch_name(module)
        or module.partition(".")[0] in ("preheat", "torchgen", "pybind11_builtins")
        or is_standard(module)
    )


def is_compiler(module: str) -> bool:
    return _COMPILER.match(module) is not None


def is_traced_state(name: str) -> bool:
    """Returns True if a torch function of this name concerns state that each entry records, or the tracing itself."""
    return _TRACED_STATE.search(name) is not None


def is_query(name: str) -> bool:
    """Returns True if a torch function of this name reports on the process, and is safe to call again."""
    return _QUERY.search(name) is not None
