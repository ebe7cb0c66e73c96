"""What the workers for one frame have come to, which decides whether it gets another."""

from __future__ import annotations

import weakref
from collections.abc import Hashable

from preheat.process import State
from preheat.runtime.background.outcome import Ending, Outcome
from preheat.runtime.serve.frame_state import FrameState

_MOST_WORKERS = 32
_MOST_FAILURES = 3


class History:
    def __init__(self) -> None:
        self.is_closed = False
        self._ended = self._stored = self._failures = 0
        self._served: set[Hashable] = set()
        self._lost: set[Hashable] = set()
        self._hopeless: set[Hashable] = set()

    def allows(self, call: Hashable) -> bool:
        return not self.is_closed and call not in self._hopeless

    def note(self, call: Hashable, outcome: Outcome) -> str:
        """Takes a worker's outcome. Returns why the call stays eager, or "" if it should hit now."""
        why = outcome.why
        self._ended += 1
        self._stored += outcome.ending is Ending.STORED
        self._failures += outcome.ending in (Ending.FAILED, Ending.LOST)
        if outcome.ending is Ending.FOUND and call in self._served:
            why = "the entry that its worker has stored does not fit it here; `preheat why` says what differs"
        # The cause of a kill is often elsewhere, so that call gets a second worker.
        if outcome.ending is Ending.LOST and call not in self._lost:
            self._lost.add(call)
        else:
            (self._hopeless if why else self._served).add(call)
        self.is_closed |= outcome.ending is Ending.IMPOSSIBLE or self._failures >= _MOST_FAILURES
        return why

    def exhausted(self, most_variants: int) -> str:
        """Returns why the frame may have no more workers, or "" if it may."""
        if self._stored >= most_variants:
            return f"{most_variants} variants of it have been compiled, which is Dynamo's recompile limit"
        return f"it has had {_MOST_WORKERS} workers" if self._ended >= _MOST_WORKERS else ""


class Histories(State):
    def __init__(self) -> None:
        # By the frame's lookup key too, since one code object can be the frame of many models.
        self._all: weakref.WeakKeyDictionary[FrameState, dict[str, History]] = weakref.WeakKeyDictionary()

    def of(self, state: FrameState, key: str) -> History:
        return self._all.setdefault(state, {}).setdefault(key, History())

    def states(self) -> list[FrameState]:
        return [state for reference in self._all.keyrefs() if (state := reference()) is not None]
