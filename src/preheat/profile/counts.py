"""The calls of one frame in this process, counted by their sizes."""

from __future__ import annotations

import collections
import threading
import time
from collections.abc import Mapping, Sequence

from preheat.profile import folding, histogram, model
from preheat.profile.histogram import Signature
from preheat.profile.lattice import Change, Seen
from preheat.profile.model import FrameId, FrameProfile, Recompile, Run
from preheat.profile.tally import Tally

_LONGEST_MERGE = 1.0


class FrameCounts:
    """Calls and compiles only add to it, and take no lock. The slow part is left to whoever takes a snapshot."""

    def __init__(self, identity: FrameId) -> None:
        self.identity = identity
        # The signatures that variants were compiled or loaded for.
        self.served: list[Signature] = []
        self.clear()

    def clear(self) -> None:
        self.pending = Tally()
        self._lock = threading.Lock()
        self._inputs: Mapping[str, Seen] = {}
        self._traced: Mapping[str, Seen] = {}
        self._run = Run()
        self._recompiles: collections.deque[Recompile] = collections.deque(maxlen=model.MAX_RECOMPILES)

    def _merge_pending(self, rank: int | None) -> None:
        # A signal handler that flushes may have interrupted the thread that holds the lock.
        if not self._lock.acquire(timeout=_LONGEST_MERGE):
            return
        try:
            pending, self.pending, old = self.pending, Tally(), self._run
            if new := pending.rows():
                self._inputs = model.joined_inputs(self._inputs, model.seen_in(new))
                rows, dropped = folding.bounded(histogram.added([old.rows, new]))
                self._run = Run(round(time.time(), 3), rank, rows, old.other + pending.other + dropped)
            elif old.rank != rank:
                self._run = Run(old.time, rank, old.rows, old.other)
        finally:
            self._lock.release()

    def note_compile(self, varying: Mapping[str, Seen], causes: Sequence[Change]) -> None:
        """Is called by the one thread that has the turn to compile."""
        self._traced = model.joined_inputs(self._traced, varying)
        if causes:
            self._recompiles.append(Recompile(round(time.time(), 3), tuple(causes)))

    def snapshot(self, run: str, rank: int | None) -> FrameProfile:
        self._merge_pending(rank)
        inputs, recompiles = model.joined_inputs(self._inputs, self._traced), sorted(set(self._recompiles.copy()))
        return FrameProfile(inputs, {run: self._run} if self._run.rows else {}, tuple(recompiles))
