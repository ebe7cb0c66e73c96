"""Counts this process's hits, misses and requests to the remote store."""

from __future__ import annotations

import collections
import enum
import threading
from dataclasses import dataclass, field

from preheat.process import State


class Outcome(enum.StrEnum):
    DIRECT_HIT = "direct_hit"
    GRAPH_HIT = "graph_hit"
    COMPILE = "compile"
    EAGER_FALLBACK = "eager_fallback"
    ERROR = "error"
    TRACED = "traced"  # Dynamo traced the frame and found no graph in it.


class Reason(enum.StrEnum):
    """Why a frame had no direct hit, from the least difference to the greatest."""

    SHAPE = "shape"
    INPUT = "input"
    VALUE = "value"
    CODE = "code"
    SETTINGS = "settings"
    TARGET = "target"
    RELEASE = "release"
    DAMAGED = "damaged"
    QUARANTINED = "quarantined"
    UNTRUSTED = "untrusted"
    REMOTE = "remote"
    UNSUPPORTED = "unsupported"
    NEW = "new"


class Cause(enum.StrEnum):
    """Why a request to the remote store failed."""

    REFUSED = "refused"
    TIMEOUT = "timeout"
    LYING = "lying"
    CREDENTIALS = "credentials"
    INCOMPLETE = "incomplete"
    ERROR = "error"


@dataclass(frozen=True)
class Stats:
    """The counters of a process. Hits and misses count once for each variant of a frame, and not for each call."""

    direct_hits: int = 0
    graph_hits: int = 0
    compiles: int = 0
    eager_fallbacks: int = 0
    seconds_saved: float = 0.0
    misses: dict[str, int] = field(default_factory=dict)
    kernels_built: int = 0
    remote_hits: int = 0
    remote_uploads: int = 0
    remote_failures: dict[str, int] = field(default_factory=dict)
    # Entries of an older recorder that a trace has confirmed. Each is also among the graph hits.
    confirmed: int = 0
    # Outermost calls of compiled functions: those served wholly by compiled code, and those that a miss left to eager.
    compiled_calls: int = 0
    eager_calls: int = 0


class Counters(State):
    def __init__(self) -> None:
        # Raised without the lock, which would slow every call. No other thread runs within such a statement.
        self.compiled_calls = self.eager_calls = 0
        # Entries that a worker has made or loaded for this process. Loading one here counts as nothing more.
        self.counted_entries: set[str] = set()
        self._lock = threading.Lock()
        self._outcomes: collections.Counter[str] = collections.Counter()
        self._misses: collections.Counter[str] = collections.Counter()
        self._saved = 0.0
        self._kernels = 0
        self._confirmed = 0
        self._remote_hits = 0
        self._remote_uploads = 0
        self._remote_failures: collections.Counter[str] = collections.Counter()

    def add(
        self,
        outcome: str | None,
        reason: str | None,
        saved: float = 0.0,
        kernels_built: int = 0,
        confirmed: bool = False,
    ) -> None:
        with self._lock:
            self._confirmed += confirmed and outcome == Outcome.GRAPH_HIT
            self._saved += saved
            self._kernels += kernels_built
            if outcome is not None:
                self._outcomes[outcome] += 1
            if reason is not None:
                self._misses[str(reason)] += 1

    def add_remote(self, hits: int = 0, uploads: int = 0, failure: str | None = None) -> None:
        with self._lock:
            self._remote_hits += hits
            self._remote_uploads += uploads
            if failure is not None:
                self._remote_failures[str(failure)] += 1

    def snapshot(self) -> Stats:
        with self._lock:
            return Stats(
                direct_hits=self._outcomes[Outcome.DIRECT_HIT],
                graph_hits=self._outcomes[Outcome.GRAPH_HIT],
                compiles=self._outcomes[Outcome.COMPILE],
                eager_fallbacks=self._outcomes[Outcome.EAGER_FALLBACK],
                seconds_saved=self._saved,
                misses=dict(self._misses),
                kernels_built=self._kernels,
                remote_hits=self._remote_hits,
                remote_uploads=self._remote_uploads,
                remote_failures=dict(self._remote_failures),
                confirmed=self._confirmed,
                compiled_calls=self.compiled_calls,
                eager_calls=self.eager_calls,
            )

    def after_fork(self) -> None:
        self._lock = threading.Lock()


def stats() -> Stats:
    """Returns the counters of this process, as they stand now."""
    return Counters.get().snapshot()
