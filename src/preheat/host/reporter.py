"""Hands this process's counters to something outside it, from a thread that no call waits for."""

from __future__ import annotations

import dataclasses
import threading
import time
from collections.abc import Mapping

from preheat import counters, process
from preheat.errors import PreheatWarning
from preheat.notices import logger
from preheat.store import deadline

# The fields of `Stats` that are not zero, by name. A table's rows are named as in "misses.shape".
Counts = Mapping[str, float]


def flat(stats: counters.Stats) -> Counts:
    counts: dict[str, float] = {}
    for name, value in dataclasses.asdict(stats).items():
        counts |= {f"{name}.{row}": it for row, it in value.items()} if isinstance(value, dict) else {name: value}
    return {name: count for name, count in counts.items() if count}


def as_stats(counts: Counts) -> counters.Stats:
    """Undoes ``flat``. A counter that only a later release knows is left out."""
    fields = dataclasses.asdict(counters.Stats())
    for name, empty in fields.items():
        if isinstance(empty, dict):
            fields[name] = {key.partition(".")[2]: int(it) for key, it in counts.items() if key.startswith(f"{name}.")}
        else:
            fields[name] = type(empty)(counts.get(name, 0))
    return counters.Stats(**fields)


class Reporter(process.State):
    """Once started, calls ``send`` when the counters have changed: after each pause, in ``flush()`` and at exit.

    A forked child goes on by itself, and leaves out what it has inherited, which its parent reports.
    """

    # The pause doubles from the first to the longest.
    first_pause = longest_pause = 1.0

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.is_started = False
        self._inherited: Counts = {}
        self._at_fork: Counts = {}
        self._sent: Counts = {}

    def send(self, counts: Counts) -> bool:
        """Passes on this process's totals. Returns False if that has to be tried again."""
        raise NotImplementedError

    def start(self) -> None:
        if not self.is_started:
            self.is_started = True
            deadline.start(self._run)

    def _is_in_force(self) -> bool:
        # While a sandbox lasts, stats() gives the sandbox's counters.
        return self.is_started and type(self).get() is self

    def _run(self) -> None:
        pause = self.first_pause
        while True:
            time.sleep(pause)
            pause = min(2 * pause, self.longest_pause)
            process.save_when_worker_ends()
            try:
                self.update()
            except PreheatWarning as warning:
                logger.warning("%s", warning)

    def update(self) -> None:
        if self._is_in_force():
            with self.lock:
                own = ((name, it - self._inherited.get(name, 0)) for name, it in flat(counters.stats()).items())
                counts = {name: count for name, count in own if count > 0}
                if counts != self._sent and self.send(counts):
                    self._sent = counts

    def wait(self, explicit: bool) -> None:
        # Not in `save`, so that what the others save is counted.
        self.update()

    def before_fork(self) -> None:
        if self._is_in_force():
            self._at_fork = flat(counters.stats())

    def after_fork(self) -> None:
        self.lock, self._inherited, self._sent = threading.RLock(), self._at_fork, {}
        if self.is_started:
            deadline.start(self._run)
