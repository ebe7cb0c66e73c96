"""The turn to trace, which one thread has at a time. A lookup never waits for it."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from preheat.compat import dynamo_if_loaded
from preheat.process import SharedState


class Turn(SharedState):
    """Lets one thread trace at a time, and tells a lookup whether it may have seen the patches that a trace makes."""

    def __init__(self) -> None:
        # How often a thread has finished changing torch.
        self.changes = 0
        # Whether this process was forked during another thread's compile, which will never end here.
        self.is_lost = False
        self._lock = threading.RLock()
        self._changing: list[int] = []

    def after_fork(self) -> None:
        self._lock, self._changing = threading.RLock(), []
        self.is_lost = dynamo_if_loaded.is_held_by_lost_thread()

    @contextlib.contextmanager
    def changing_torch(self) -> Iterator[None]:
        changing, thread = self._changing, threading.get_ident()
        changing.append(thread)
        try:
            yield
        finally:
            self.changes += 1
            changing.remove(thread)

    @contextlib.contextmanager
    def taken(self, timeout: float = -1) -> Iterator[bool]:
        """Yields True with the turn held, or False once ``timeout`` has passed. A thread can take it again."""
        lock = self._lock
        if not lock.acquire(timeout=timeout):
            yield False
            return
        try:
            with self.changing_torch():
                yield True
        finally:
            lock.release()

    def was_disturbed_since(self, changes: int) -> bool:
        """Returns whether another thread is changing torch, or any has done so since ``changes`` was read."""
        return bool(set(self._changing) - {threading.get_ident()}) or self.changes != changes
