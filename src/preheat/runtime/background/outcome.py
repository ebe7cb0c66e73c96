"""What a worker tells its parent about the frame that it was started for."""

from __future__ import annotations

import enum

from msgspec import Struct


class Ending(enum.StrEnum):
    STORED = "stored"
    # Another process had stored an entry that fits.
    FOUND = "found"
    # The call itself is at fault, so other calls of the frame may compile.
    BAD_CALL = "bad call"
    FAILED = "failed"
    # No call of this frame will fare better.
    IMPOSSIBLE = "impossible"
    # The parent concludes this, for a worker that was killed or has hung.
    LOST = "lost"


class Outcome(Struct, frozen=True):
    ending: Ending
    why: str = ""
