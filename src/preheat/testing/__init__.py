"""Tests with a cache of their own: stores in memory that count and can be made to fail."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from preheat.testing.assertions import assert_no_compiles
    from preheat.testing.sandbox import MachineRun, Sandbox
    from preheat.testing.tier import Counts, Fault, Tier

__all__ = ["Counts", "Fault", "MachineRun", "Sandbox", "Tier", "assert_no_compiles"]

# pytest imports this package for its plugin in every project that has preheat installed.
_LAZY = {
    "Counts": "tier",
    "Fault": "tier",
    "MachineRun": "sandbox",
    "Sandbox": "sandbox",
    "Tier": "tier",
    "assert_no_compiles": "assertions",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'preheat.testing' has no attribute {name!r}")
    return getattr(importlib.import_module(f"preheat.testing.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
