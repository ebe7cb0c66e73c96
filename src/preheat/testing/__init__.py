"""Tests with a cache of their own: stores in memory that count and can be made to fail."""

from __future__ import annotations

from typing import TYPE_CHECKING

from preheat import lazy

if TYPE_CHECKING:
    from preheat.testing.assertions import assert_no_compiles
    from preheat.testing.sandbox import MachineRun, Sandbox
    from preheat.testing.tier import Counts, Fault, Tier

__all__ = ["Counts", "Fault", "MachineRun", "Sandbox", "Tier", "assert_no_compiles"]

# pytest imports this package for its plugin in every project that has preheat installed.
_HOMES = {
    "preheat.testing.assertions": ("assert_no_compiles",),
    "preheat.testing.sandbox": ("MachineRun", "Sandbox"),
    "preheat.testing.tier": ("Counts", "Fault", "Tier"),
}
__getattr__, __dir__ = lazy.exports(__name__, _HOMES)
