"""Lets a package export names whose modules are imported only when they are first asked for."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any


def exports(package: str, homes: Mapping[str, Sequence[str]]) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """The package's ``__getattr__`` and ``__dir__``. ``homes`` has names by module; none means the module itself."""

    def get(name: str) -> Any:
        for home, names in homes.items():
            if name in names or (not names and home == f"{package}.{name}"):
                module = importlib.import_module(home)
                return getattr(module, name) if names else module
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return get, lambda: sorted({*vars(sys.modules[package]), *sys.modules[package].__all__})
