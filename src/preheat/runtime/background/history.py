"""What the workers for one frame have come to, which decides whether it gets another."""

from __future__ import annotations

import weakref
from collections.abc import Hashable

from preheat.process import State
from preheat.runtime.background.outcome import Ending, Outcome
from preheat.runtime.serve.frame_state import FrameState

_MOST_WORKERS = 32
_MOST_FAILURES = 3
_MISFIT = "the entry that its worker has stored does not fit it here; `preheat why` says what differs"


class History:
    def __init__(self) -> None:
        self.is_closed = False
        # Dynamo gave the frame up in a worker that had only a copy of it. That is not stored, so it is kept here.
        self.is_abandoned = False
        self._was_offered = False
        self._ended = self._stored = self._failures = 0
        self._served: set[Hashable] = set()
        self._retried: set[Hashable] = set()
        self._hopeless: set[Hashable] = set()

    def take_first_offer(self) -> bool:
        is_first, self._was_offered = not self._was_offered, True
        return is_first

    def allows(self, call: Hashable) -> bool:
        return not self.is_closed and call not in self._hopeless

    def note(self, call: Hashable, outcome: Outcome) -> str:
        """Takes a worker's outcome. Returns what to warn of, or "" if there is nothing."""
        ending, why = outcome.ending, outcome.why
        self._ended += 1
        self._stored += ending is Ending.STORED
        self._failures += ending in (Ending.FAILED, Ending.LOST)
        self.is_abandoned |= ending is Ending.ABANDONED
        self.is_closed |= ending is Ending.IMPOSSIBLE or self._failures >= _MOST_FAILURES
        if ending is Ending.FOUND and outcome.had_copy and call in self._served:
            why = _MISFIT
        # The cause of a kill is often elsewhere, so that call gets a second worker too.
        if ending in (Ending.LOST, Ending.TOO_EARLY) and call not in self._retried:
            self._retried.add(call)
            return why if ending is Ending.LOST else ""
        (self._hopeless if why else self._served).add(call)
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

    def look_again(self) -> None:
        """Has every call that was left to eager looked up, and offered to a worker, once more."""
        for reference in self._all.keyrefs():
            if (state := reference()) is not None:
                state.look_again()
