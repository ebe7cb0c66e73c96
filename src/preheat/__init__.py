"""A portable compile cache for ``torch.compile``. Importing it does not import torch."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from preheat.counters import Stats, stats
from preheat.errors import CacheMiss, PreheatError, PreheatWarning, SettingsError
from preheat.settings import configure

if TYPE_CHECKING:
    from preheat.runtime.ahead import warm_up
    from preheat.runtime.api import compile
    from preheat.runtime.install import install, load_ipython_extension
    from preheat.runtime.stores import flush

__version__ = "0.1.0"
__all__ = [
    "CacheMiss",
    "PreheatError",
    "PreheatWarning",
    "SettingsError",
    "Stats",
    "compile",
    "configure",
    "flush",
    "install",
    "load_ipython_extension",
    "stats",
    "warm_up",
]

_LAZY = {
    "compile": "preheat.runtime.api",
    "flush": "preheat.runtime.stores",
    "install": "preheat.runtime.install",
    "load_ipython_extension": "preheat.runtime.install",
    "warm_up": "preheat.runtime.ahead",
}


_PACKAGES = ("bundle", "fx", "profile", "report", "store", "testing")


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f"preheat.{name}")
    if name not in _LAZY:
        raise AttributeError(f"module 'preheat' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_LAZY[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
