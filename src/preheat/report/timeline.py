"""The hits, compiles and misses during a report."""

from __future__ import annotations

import collections
from typing import Any

from preheat.counters import Outcome
from preheat.host import ranks
from preheat.report.data import MAX_TIMELINE
from preheat.report.rows import Served
from preheat.store import journal


class Timeline:
    def __init__(self, began: float) -> None:
        self.began = began
        self.served: list[Served] = []
        self.outcomes: collections.Counter[str] = collections.Counter()
        self.misses: collections.Counter[str] = collections.Counter()
        self.missed_frames: set[str] = set()
        self.compile_seconds = self.load_seconds = 0.0
        self._rank: int | None = None

    def rank(self) -> int | None:
        """Returns this process's rank.

        It is remembered, since the program may leave its process group before the end.
        """
        self._rank = ranks.rank() if self._rank is None else self._rank
        return self._rank

    def add(self, started: float, seconds: float, frame: str, outcome: str, **details: Any) -> None:
        self.outcomes[outcome] += 1
        if len(self.served) < MAX_TIMELINE:
            start, seconds = round(max(0.0, started - self.began), 3), round(seconds, 3)
            named = {"frame": frame, "outcome": str(outcome), "rank": self.rank(), **details}
            self.served.append(Served(start=start, seconds=seconds, **named))

    def add_event(self, event: journal.Event) -> None:
        if event.reason:
            self.misses[event.reason] += 1
        if event.outcome == Outcome.EAGER_FALLBACK:
            self.missed_frames.add(event.frame)
        started, outcome = event.time - event.seconds, event.outcome or "left_to_torch"
        self.add(started, event.seconds, event.frame, outcome, reason=event.reason, causes=journal.causes(event))
