"""Tells the program's own modules, which are rebuilt and never run again, from libraries, which are imported."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
import types
from collections.abc import Iterable
from importlib.machinery import PathFinder
from typing import Any

import torch

from preheat.errors import NotReplayable
from preheat.replay.identity import origins
from preheat.runtime.background.handover.rebuild import Placeholder

# For each of the program's modules: its names in ``sys.modules``, and its globals with None for most values.
Outline = list[tuple[list[str], dict[str, Any]]]

_USED_BY_THE_COMPILER = ("filelock", "numpy", "sympy", "triton", "typing_extensions")
_STANDARD = os.path.dirname(contextlib.__file__) + os.sep
_WHEREABOUTS = ("__name__", "__file__", "__package__", "__path__")


def is_fixed(name: str) -> bool:
    """Returns True for a module that the worker itself runs on, and whose state must therefore be left alone."""
    return origins.is_fixed(name) or name.partition(".")[0] in _USED_BY_THE_COMPILER


def _is_library_file(name: str, file: str) -> bool:
    beside_torch = os.path.join(os.path.dirname(torch.__path__[0]), name.partition(".")[0])
    is_installed = file.startswith((_STANDARD, beside_torch)) or "/site-packages/" in file or "/dist-packages/" in file
    return is_installed or is_fixed(name) or file.endswith(".so")


def _place(name: str) -> str:
    """Returns the file or folder of a module, or else of the nearest package that has one."""
    scope = getattr(sys.modules.get(name), "__dict__", {})
    place = scope.get("__file__") or next(iter(scope.get("__path__") or ()), "")
    return str(place) or (_place(name.rpartition(".")[0]) if "." in name else "")


def holds_weights(values: Iterable[Any]) -> bool:
    layers = (each for each in values if issubclass(type(each), torch.nn.Module))
    return any(next(torch.nn.Module.parameters(each), None) is not None for each in layers)


class Modules:
    """The modules of this process. One that is installed is still the program's if importing it made a model."""

    def __init__(self) -> None:
        loaded = {name: it for name, it in sys.modules.copy().items() if issubclass(type(it), types.ModuleType)}
        self.libraries = {
            name: module
            for name, module in loaded.items()
            if module is not loaded.get("__main__")
            and _is_library_file(name, _place(name))
            and (is_fixed(name) or not holds_weights(vars(module).values()))
        }
        # A module that has no file may be the work of a native library, which would make it again.
        self.own = {n: it for n, it in loaded.items() if n not in self.libraries and (_place(n) or n == "__main__")}

    def outline(self) -> Outline:
        found: dict[int, tuple[list[str], dict[str, Any]]] = {}
        for name, module in self.own.items():
            scope = {key: held if key in _WHEREABOUTS else None for key, held in vars(module).items()}
            scope |= {"__path__": list(path)} if (path := scope.get("__path__")) else {}
            found.setdefault(id(module), ([], scope))[0].append(name)
        return list(found.values())

    def within(self, packages: set[str]) -> list[str]:
        """Returns what is loaded of these libraries. Any part of one may have registered something."""
        return [name for name in self.libraries if name.partition(".")[0] in packages and "__main__" not in name]


def is_programs_own(name: str, path: Any = None) -> bool:
    """Returns whether importing a module, from a package's ``path``, would run one of the program's files."""
    spec = PathFinder.find_spec(name, path)
    return bool(spec and spec.origin and not _is_library_file(name, spec.origin))


class _ProgramGuard:
    """Keeps a module of the program from being run, where the traced code is the first to import it."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> None:
        if is_programs_own(name, path):
            raise NotReplayable(f"it imports {name} as it runs; import that module before the first call")


def set_up(outline: Outline, libraries: Iterable[str]) -> None:
    """Puts an empty module in the place of each of the program's, and then imports the libraries."""
    for names, scope in outline:
        module = types.ModuleType(names[0])
        vars(module).update({key: Placeholder() for key in scope if not key.startswith("__")})
        vars(module).update({key: scope[key] for key in _WHEREABOUTS if key in scope})
        sys.modules.update(dict.fromkeys(names, module))
    for name in libraries:
        with contextlib.suppress(Exception):  # Some are not imported, but made by others as those run.
            importlib.import_module(name)
    sys.meta_path.insert(0, _ProgramGuard)
