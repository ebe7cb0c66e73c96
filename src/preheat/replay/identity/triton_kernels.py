"""Describes a program's own Triton kernels. Triton compiles their source text, and reads the names in it itself."""

from __future__ import annotations

import ast
import builtins
import types
from collections.abc import Callable, Iterator
from typing import Any

from preheat.errors import NotReplayable

_FLAGS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline", "version")
_OF_AUTOTUNER = ("fn", "keys", "reset_to_zero", "restore_value", "configs")
# Each of these holds Python code that runs when the kernel is compiled or launched.
_HOOKS = (
    *("launch_metadata", "_repr", "pre_run_hooks", "perf_model", "early_config_prune"),
    *("user_defined_pre_hook", "user_defined_post_hook"),
)


def _is_in_target(home: object) -> bool:
    """Returns True for a module that the target's versions of torch and Triton identify."""
    return str(home).partition(".")[0] in ("triton", "torch", "builtins", "math")


def _kind(value: Any) -> str:
    """Returns the name of an object's class if that is one of Triton's, or else ""."""
    return type(value).__name__ if str(type(value).__module__).startswith("triton.") else ""


def is_of_triton(value: Any) -> bool:
    """Returns True for an instance of one of Triton's classes."""
    return bool(_kind(value))


def is_kernel(value: Any) -> bool:
    return _kind(value) in ("JITFunction", "Autotuner")


def function_of(kernel: Any) -> Any:
    """Returns the ``@triton.jit`` function inside any autotuners."""
    return function_of(kernel.fn) if _kind(kernel) in ("Autotuner", "Heuristics") else kernel


def _names_read(tree: ast.AST) -> Iterator[list[str]]:
    """Yields each name in the source, with the attributes that are taken from it."""
    inner: set[ast.AST] = set()
    for node in ast.walk(tree):
        parts, root = [], node
        while isinstance(root, ast.Attribute) and node not in inner:
            parts.append(root.attr)
            inner.add(root := root.value)
        if isinstance(root, ast.Name) and node not in inner:
            yield [root.id, *reversed(parts)]


class Reader:
    """Gathers, by label, all that a value means to Triton. ``literal`` gives the text of a plain value, or None."""

    def __init__(self, literal: Callable[[Any], str | None]) -> None:
        self.parts: dict[str, str] = {}
        self._literal = literal
        self._labels: dict[int, str] = {}

    def add(self, label: str, value: Any) -> None:
        kind = _kind(value)
        if (text := self._literal(value)) is not None:
            self.parts[label] = text
        elif type(value) in (list, tuple, dict):
            members = value if type(value) is dict else dict(enumerate(value))
            self.parts[label] = f"{type(value).__name__} {list(members)}"
            for key, member in members.items():
                self.add(f"{label}[{key!r}]", member)
        elif kind == "constexpr":
            self.add(f"{label}.value", value.value)
        elif kind == "Config":
            self.add(label, vars(value))
        elif kind == "dtype":
            self.parts[label] = repr(value)
        elif isinstance(value, types.ModuleType) and _is_in_target(value.__name__):
            self.parts[label] = f"module {value.__name__}"
        elif hasattr(value, "__qualname__") and kind != "Autotuner" and _is_in_target(value.__module__):
            self.parts[label] = f"{value.__module__}.{value.__qualname__}"
        elif is_kernel(value):
            self._add_kernel(label, value)
        else:
            raise NotReplayable(f"a Triton kernel reads {label}, a {type(value).__name__}, which cannot be compared")

    def _add_kernel(self, label: str, kernel: Any) -> None:
        if (first := self._labels.setdefault(id(kernel), label)) != label:
            self.parts[label] = f"as {first}"
            return
        if hooks := [name for name in _HOOKS if getattr(kernel, name, None)]:
            raise NotReplayable(f"the Triton kernel {label} has Python code as its {hooks[0].strip('_')}")
        if _kind(kernel) == "Autotuner":
            for name in _OF_AUTOTUNER:
                self.add(f"{label}.{name}", getattr(kernel, name))
            return
        tree, function = ast.parse(kernel.src), kernel.fn
        self.add(f"the source of {label}", ast.dump(tree))
        self.add(f"the options of {label}", [getattr(kernel, name, None) for name in _FLAGS])
        self.add(f"the defaults of {label}", [function.__defaults__, function.__kwdefaults__])
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        scope = vars(builtins) | function.__globals__ | {name: cell.cell_contents for name, cell in cells}
        # An argument hides a global throughout. Another local may be assigned only after the global was read.
        for name, *attributes in _names_read(tree):
            if name in scope and name not in kernel.arg_names:
                self._add_read(f"{label}.{name}", scope[name], attributes, name in function.__code__.co_varnames)

    def _add_read(self, label: str, value: Any, attributes: list[str], is_local: bool) -> None:
        while attributes and isinstance(value, types.ModuleType):
            label, value = f"{label}.{attributes[0]}", getattr(value, attributes.pop(0), None)
        # Triton refuses to read any other kind of global, so such a name can only mean the local.
        if label not in self.parts and (_kind(value) or not is_local):
            self.add(label, value)
