"""Shape profiles: which sizes a program's compiled functions meet, and how often. Nothing here imports torch."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from preheat import lazy

if TYPE_CHECKING:
    from preheat.profile.file import ProfileError, read, write
    from preheat.profile.model import Profile, merge
    from preheat.profile.planning import plan

__all__ = ["Profile", "ProfileError", "current", "exchange", "merge", "plan", "read", "write"]

# A warm start imports this package to record, and needs none of these.
_HOMES = {
    "preheat.profile.file": ("ProfileError", "read", "write"),
    "preheat.profile.model": ("Profile", "merge"),
    "preheat.profile.planning": ("plan",),
}
__getattr__, __dir__ = lazy.exports(__name__, _HOMES)


def current() -> Profile:
    """This job's profile: what the store holds, and what this process has recorded since."""
    profile: Profile = importlib.import_module("preheat.runtime.profiling").everything()
    return profile


def exchange(group: Any = None) -> Profile:
    """Merge the profiles of all ranks over a process group, and steer by the result. Every rank must call it."""
    profile: Profile = importlib.import_module("preheat.runtime.ranks").exchange_profiles(group)
    return profile
