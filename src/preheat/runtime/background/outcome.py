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
    # Tracing it would import one of the program's modules, which the eager call has done by now.
    TOO_EARLY = "too early"
    # Dynamo gave it up, in a worker that had only a copy of the call.
    ABANDONED = "abandoned"
    # The parent concludes this, for a worker that was killed or has hung.
    LOST = "lost"


class Outcome(Struct, frozen=True):
    ending: Ending
    why: str = ""
    # Whether the call was handed to a new Python.
    had_copy: bool = False
