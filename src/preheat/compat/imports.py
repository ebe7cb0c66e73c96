"""Follows the program's imports without causing any. A warm start must not import Dynamo."""

from __future__ import annotations

import importlib.util
import sys
import threading
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def loaded(name: str) -> Any:
    """Returns a module if the program has finished importing it, or else None."""
    module = sys.modules.get(name)
    return None if getattr(getattr(module, "__spec__", None), "_initializing", False) else module


def under_way_elsewhere() -> list[str]:
    """Returns the modules that other threads are importing."""
    locks = {name: reference() for name, reference in sys.modules["_frozen_importlib"]._module_locks.copy().items()}
    return [name for name, lock in locks.items() if lock and lock.owner not in (None, threading.get_ident())]


class _Watcher(threading.local):
    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self.name = name
        self.action = action
        self.searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self.name or self.searching:
            return None
        self.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is None or spec.loader is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_then_act(module: ModuleType) -> None:
            # Another watcher of the same module may have done this.
            vars(loader).pop("exec_module", None)
            execute(module)
            self.action()

        # Libraries often look a module up without importing it, so the watcher stays in place.
        loader.exec_module = execute_then_act
        return spec


def after_import(name: str, action: Callable[[], None]) -> None:
    """Calls ``action`` once the module has been imported, which may be now."""
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _Watcher(name, action))
