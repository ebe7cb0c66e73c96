"""The workers of this process. One compiles at a time, and the others wait, each with its frame."""

from __future__ import annotations

import collections
import contextlib
import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import msgspec

from preheat import notices, settings
from preheat.process import State
from preheat.runtime.background.child import Child
from preheat.runtime.background.history import Histories
from preheat.runtime.background.outcome import Ending, Outcome
from preheat.runtime.serve.eager.follower import Follower

MOST_PENDING = 8
# A worker may be idle while it waits for a lease. This much longer, and it has hung.
_GRACE_SECONDS = 10.0
_SECONDS_BETWEEN_CHECKS = 2.0


@dataclass
class Job:
    child: Child
    # Calls with the same ``kind`` differ in sizes and numbers alone.
    kind: Hashable
    call: Hashable
    is_wanted: Callable[[], bool]
    # Is called on the supervising thread.
    on_end: Callable[[Outcome], None]
    is_cancelled: bool = False

    def cancel(self) -> None:
        self.is_cancelled = True
        self.child.interrupt()


class Workers(State):
    def __init__(self) -> None:
        self.is_in_worker = False
        self.jobs: collections.deque[Job] = collections.deque()
        self.after_fork()

    def after_fork(self) -> None:
        for job in self.jobs:
            job.child.let_go()
        self.jobs = collections.deque()
        # Held by the thread that is about to fork. Others do not wait for it.
        self.starting = threading.Lock()
        self._changed = threading.Condition()
        self._problems: collections.deque[tuple[str, str]] = collections.deque()

    def add(self, job: Job) -> None:
        with self._changed:
            if not self.jobs:
                try:
                    threading.Thread(target=self._supervise, name="preheat-workers", daemon=True).start()
                except RuntimeError:
                    job.child.end()
                    raise
            self.jobs.append(job)

    def note_problem(self, topic: str, message: str) -> None:
        """Keeps a warning for one of the program's own threads, where ``strict`` can raise it."""
        self._problems.append((topic, message))

    def warn(self) -> None:
        while self._problems:
            with contextlib.suppress(IndexError):
                notices.warn_once(*self._problems.popleft())

    def until_idle(self, timeout: float | None) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self.jobs, timeout)

    def at_exit(self) -> None:
        for job in tuple(self.jobs):
            job.child.let_go()

    def _supervise(self) -> None:
        while True:
            with self._changed:
                job = self.jobs[0]
            try:
                _see_through(job)
            except Exception:  # The other jobs, and whoever waits for them, still need this thread.
                notices.logger.warning("preheat: a background compile was lost", exc_info=True)
            with self._changed:
                self.jobs.popleft()
                self._changed.notify_all()
                if not self.jobs:
                    return


def _see_through(job: Job) -> None:
    try:
        outcome = _outcome_of(job.child) if job.is_wanted() and not job.is_cancelled else None
    finally:
        job.child.end()
    if outcome is not None and not job.is_cancelled:
        Follower.get().look_at_all()
        job.on_end(outcome)
    # Calls that found no room are offered again.
    Histories.get().look_again()


def run_to_end(child: Child) -> tuple[bytes, str]:
    """Lets a worker begin, and waits for its end. Returns all that it sent, and why it may not have sent more."""
    child.begin()
    told, last_busy = bytearray(), time.monotonic()
    while (piece := child.read(_SECONDS_BETWEEN_CHECKS)) != b"":
        told += piece or b""
        if piece or child.is_busy():
            last_busy = time.monotonic()
        elif (idle := time.monotonic() - last_busy) > settings.current().lease_wait + _GRACE_SECONDS:
            return bytes(told), f"its worker hung, and was ended after {idle:.0f} s"
    return bytes(told), "its worker was killed, or has crashed"


def _outcome_of(child: Child) -> Outcome:
    """After its outcome, a worker may go on to the frames past a graph break."""
    told, why_not = run_to_end(child)
    line, is_whole, _ = told.partition(b"\n")
    return msgspec.json.decode(line, type=Outcome) if is_whole else Outcome(Ending.LOST, why_not)


def wait(timeout: float | None = None) -> bool:
    """Waits until no background compile is pending, and returns True. Returns False after ``timeout`` seconds.

    What the workers have stored is found by the next call. One that found no room for a worker starts it then.
    """
    workers = Workers.get()
    is_idle = workers.until_idle(timeout)
    workers.warn()
    return is_idle
