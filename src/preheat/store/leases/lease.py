"""Lets one process do a piece of work while the others wait for its result. No result depends on it for being right."""

from __future__ import annotations

import contextlib
import enum
import os
import threading
import time
from collections.abc import Callable
from types import TracebackType
from typing import Any, Protocol

from preheat.errors import PreheatWarning, StoreError
from preheat.process import SharedState
from preheat.store import deadline

EXPIRY_SECONDS = 10.0
_BEATS_PER_EXPIRY = 5


class Claim(enum.Enum):
    TAKEN = enum.auto()
    BUSY = enum.auto()
    # A holder has finished cleanly since the first claim.
    DONE = enum.auto()


class Lock(Protocol):
    """One contender's hold on one key."""

    def claim(self) -> Claim: ...

    def pause(self, seconds: float) -> None:
        """Returns when another claim is worth making, and after ``seconds`` at the latest."""

    def renew(self) -> None: ...

    def release(self, clean: bool) -> None: ...


# Makes a call that may take so many seconds longer than a request usually does.
Caller = Callable[[Callable[[], Any], float], Any]


class _Held(SharedState):
    """The leases that are held here, each as its process, thread and key."""

    def __init__(self) -> None:
        self.owners: set[tuple[int, int, str]] = set()


class Lease:
    """A context that waits for any other holder of a key. On entry, exactly one of three things is so.

    ``held``: go ahead. Neither ``held`` nor ``timed_out``: a holder has finished, so look for its result.
    ``timed_out``: ``wait`` seconds have passed. In each case ``waited`` says whether there was another holder.
    """

    def __init__(
        self,
        key: str,
        lock: Lock | None,
        wait: float,
        expiry: float = EXPIRY_SECONDS,
        call: Caller = lambda step, longer: step(),
        before_release: Callable[[], object] = lambda: None,
    ) -> None:
        self.held = self.waited = self.timed_out = False
        self._key = key
        self._lock = lock
        self._wait = wait
        self._expiry = expiry
        self._call = call
        self._before_release = before_release
        self._owner: tuple[int, int, str] | None = None
        self._over = threading.Event()

    def __enter__(self) -> Lease:
        owner = (os.getpid(), threading.get_ident(), self._key)
        try:
            # A thread that comes to the same key again must not wait for itself.
            claim = None if self._lock is None or owner in _Held.get().owners else self._contend(self._lock)
        except (OSError, StoreError):
            claim = None
        self.held, self.timed_out = claim in (None, Claim.TAKEN), claim is Claim.BUSY
        if claim is Claim.TAKEN:
            self._owner = owner
            _Held.get().owners.add(owner)
            deadline.start(self._beat)
        return self

    def _contend(self, lock: Lock) -> Claim:
        give_up = time.monotonic() + self._wait
        while (claim := Claim(self._call(lock.claim, 0))) is Claim.BUSY:
            self.waited = True
            if (seconds := min(give_up - time.monotonic(), self._expiry)) <= 0:
                break
            self._call(lambda: lock.pause(seconds), seconds)
        return claim

    def _beat(self) -> None:
        assert self._lock is not None
        while not self._over.wait(self._expiry / _BEATS_PER_EXPIRY):
            with contextlib.suppress(OSError, StoreError, PreheatWarning):
                self._call(self._lock.renew, self._expiry / 2)

    def __exit__(self, kind: type[BaseException] | None, error: object, trace: TracebackType | None) -> None:
        lock, owner, self._owner = self._lock, self._owner, None
        # A forked child leaves this block too, but the lease is its parent's.
        if lock is None or owner is None or owner[0] != os.getpid():
            return
        try:
            if kind is None:
                self._before_release()
        finally:
            self._over.set()
            _Held.get().owners.discard(owner)
            with contextlib.suppress(OSError, StoreError):
                self._call(lambda: lock.release(clean=kind is None), 0)


class ThreadLocks:
    """Locks among the threads of one process, where no holder can die unnoticed."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.busy: set[str] = set()
        self.finishes: dict[str, int] = {}

    def lock(self, key: str) -> Lock:
        return _ThreadLock(self, key)


class _ThreadLock:
    def __init__(self, locks: ThreadLocks, key: str) -> None:
        self._locks = locks
        self._key = key
        self._finishes: int | None = None

    def claim(self) -> Claim:
        with self._locks.changed:
            before, self._finishes = self._finishes, self._locks.finishes.get(self._key, 0)
            if before not in (None, self._finishes):
                return Claim.DONE
            if self._key in self._locks.busy:
                return Claim.BUSY
            self._locks.busy.add(self._key)
            return Claim.TAKEN

    def pause(self, seconds: float) -> None:
        locks, key = self._locks, self._key
        with locks.changed:
            locks.changed.wait_for(
                lambda: key not in locks.busy or locks.finishes.get(key, 0) != self._finishes, seconds
            )

    def renew(self) -> None:
        pass

    def release(self, clean: bool) -> None:
        with self._locks.changed:
            self._locks.busy.discard(self._key)
            self._locks.finishes[self._key] = self._locks.finishes.get(self._key, 0) + clean
            self._locks.changed.notify_all()
