"""A portable compile cache for ``torch.compile``. Importing it does not import torch."""

from __future__ import annotations

from typing import TYPE_CHECKING

from preheat import lazy
from preheat.counters import Stats, stats
from preheat.errors import CacheMiss, PreheatError, PreheatWarning, SettingsError
from preheat.process import flush
from preheat.settings import configure

if TYPE_CHECKING:
    from preheat.runtime.ahead.readiness import ready
    from preheat.runtime.ahead.warm_up import warm_up
    from preheat.runtime.api import compile
    from preheat.runtime.background.workers import wait
    from preheat.runtime.install import install, load_ipython_extension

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
    "ready",
    "stats",
    "wait",
    "warm_up",
]

_HOMES = {
    "preheat.runtime.ahead.readiness": ("ready",),
    "preheat.runtime.ahead.warm_up": ("warm_up",),
    "preheat.runtime.api": ("compile",),
    "preheat.runtime.background.workers": ("wait",),
    "preheat.runtime.install": ("install", "load_ipython_extension"),
    "preheat.bundle": (),
    "preheat.fx": (),
    "preheat.metrics": (),
    "preheat.profile": (),
    "preheat.report": (),
    "preheat.store": (),
    "preheat.testing": (),
}
__getattr__, __dir__ = lazy.exports(__name__, _HOMES)
