"""Shape profiles: which sizes a program's compiled functions meet, and how often. Nothing here imports torch."""

from __future__ import annotations

from typing import TYPE_CHECKING

from preheat import lazy

if TYPE_CHECKING:
    from preheat.profile.agreement import exchange
    from preheat.profile.file import ProfileError, read, write
    from preheat.profile.live import current
    from preheat.profile.model import Profile, merge
    from preheat.profile.planner import plan

__all__ = ["Profile", "ProfileError", "current", "exchange", "merge", "plan", "read", "write"]

# A warm start imports this package to record, and needs none of these.
_HOMES = {
    "preheat.profile.agreement": ("exchange",),
    "preheat.profile.live": ("current",),
    "preheat.profile.file": ("ProfileError", "read", "write"),
    "preheat.profile.model": ("Profile", "merge"),
    "preheat.profile.planner": ("plan",),
}
__getattr__, __dir__ = lazy.exports(__name__, _HOMES)
