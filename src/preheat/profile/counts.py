"""The calls of one frame in this process, counted by their sizes."""

from __future__ import annotations

import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

from preheat.profile import histogram, model
from preheat.profile.histogram import Count, Histogram, Signature
from preheat.profile.lattice import Change, Seen
from preheat.profile.model import FrameId, FrameProfile, Recompile, Run

_LONGEST_MERGE = 1.0

# One call's sizes as they were read: the layout of its arguments, and then the numbers. With no layout, a signature.
# It is turned into a signature only once, however many calls have it.
Reading = tuple[Any, ...]


def signature_of(reading: Reading) -> Signature:
    signature: Signature = reading[1] if reading[0] is None else reading[0].signature(reading)
    return signature


class FrameCounts:
    def __init__(self, identity: FrameId) -> None:
        self.identity = identity
        # The signatures that variants were compiled or loaded for.
        self.served: list[Signature] = []
        self.clear()

    def clear(self) -> None:
        self.pending: dict[Reading, int] = {}
        self._lock = threading.Lock()
        self._inputs: Mapping[str, Seen] = {}
        self._rows: Histogram = {}
        self._other = 0
        self._recompiles: list[Recompile] = []
        self._time = 0.0

    def merge_pending(self) -> None:
        """Adds the calls in ``pending`` to the histogram."""
        # A signal handler that flushes may have interrupted the thread that holds the lock.
        if not self._lock.acquire(timeout=_LONGEST_MERGE):
            return
        try:
            pending, self.pending = self.pending, {}
            if pending:
                rows = histogram.added({signature_of(it): Count(calls)} for it, calls in pending.copy().items())
                self._inputs = model.joined_inputs(self._inputs, model.seen_in(rows.keys() - self._rows.keys()))
                self._rows, dropped = histogram.bounded(histogram.added([self._rows, rows]))
                self._other += dropped
                self._time = round(time.time(), 3)
        finally:
            self._lock.release()

    def note_compile(self, varying: Mapping[str, Seen], causes: Sequence[Change]) -> None:
        with self._lock:
            self._inputs = model.joined_inputs(self._inputs, varying)
            if causes:
                recompile = Recompile(round(time.time(), 3), tuple(causes))
                self._recompiles = [*self._recompiles, recompile][-model.MAX_RECOMPILES :]

    def snapshot(self, run: str, rank: int | None) -> FrameProfile:
        self.merge_pending()
        runs = {run: Run(self._time, rank, self._rows, self._other)} if self._rows else {}
        return FrameProfile(self._inputs, runs, tuple(sorted(set(self._recompiles))))
