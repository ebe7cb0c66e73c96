"""Makes all requests to a remote store.

Each has a deadline, and after a failure the store is left alone for a while.
"""

from __future__ import annotations

# The clients import this, which cannot be done once Python is exiting. An upload at exit may be their first use.
import concurrent.futures.thread  # noqa: F401
import functools
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import TypeVar

from preheat.counters import Cause, Counters
from preheat.errors import Damaged, PreheatError, RemoteFault
from preheat.process import SharedState
from preheat.store import deadline
from preheat.store.base import Store, touch
from preheat.store.rest import Rest
from preheat.store.uploads import Uploads

T = TypeVar("T")
_MAX_LIES = 3
# These say that the server is out of order. The others may be about one kind of request, such as writing.
_OUTAGES = (Cause.REFUSED, Cause.TIMEOUT, Cause.LYING)


def as_fault(error: Exception, seconds: float) -> RemoteFault:
    """Returns an error as a ``RemoteFault``.

    A client's or server's message is dropped, since it may quote a password.
    """
    if isinstance(error, RemoteFault):
        return error
    if isinstance(error, TimeoutError):
        return RemoteFault(Cause.TIMEOUT, f"did not answer within {seconds:g} s (the setting `timeout`)")
    if isinstance(error, Damaged):
        return RemoteFault(Cause.LYING, f"sent damaged data: {error}")
    if isinstance(error, PreheatError):
        return RemoteFault(Cause.ERROR, f"cannot be used: {error}")
    detail = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else type(error).__name__
    if isinstance(error, PermissionError):
        return RemoteFault(Cause.CREDENTIALS, f"refused access: {detail}")
    if isinstance(error, ConnectionError):
        return RemoteFault(Cause.REFUSED, f"cannot be reached: {detail}")
    return RemoteFault(Cause.ERROR, f"failed: {detail}")


class Remote:
    """A remote store, with deadlines, rests after failures, and a queue of uploads.

    ``connect`` makes the client, without using the network. ``on_fault`` hears of each failure, on any thread.
    """

    def __init__(
        self,
        connect: Callable[[], Store],
        timeout: float,
        readonly: bool = False,
        on_fault: Callable[[RemoteFault], None] = lambda fault: None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.timeout = timeout
        self.readonly = readonly
        self.contacted = False
        self.lies = 0
        self.reading, self.writing, self.leasing, self.removing = (Rest(clock) for _ in range(4))
        self.clock = clock
        self.uploads = Uploads(self)
        self._connect = connect
        self._store: Store | None = None
        self._inherited: list[Store | None] = []
        self._on_fault = on_fault
        self._lost_to_lies = 0.0
        _Connections.get().remotes.add(self)

    def store(self) -> Store:
        """Returns the client, which is made at first use."""
        if self._store is None:
            if (fault := self.reading.fault) is not None:
                raise RemoteFault(fault.cause, str(fault))
            try:
                with _Connections.get().lock:
                    self._store = self._connect() if self._store is None else self._store
            except Exception as error:
                raise self._failed(as_fault(error, self.timeout), None) from None
        return self._store

    def _failed(self, fault: RemoteFault, rest: Rest | None) -> RemoteFault:
        everything = (self.reading, self.writing, self.leasing, self.removing)
        for each in everything if rest is None or fault.cause in _OUTAGES else (rest,):
            each.begin(fault)
        self.report(fault)
        return fault

    def accepts_writes(self) -> bool:
        """Returns whether others can be expected to find what this process publishes."""
        return not self.readonly and not any(rest.fault for rest in (self.reading, self.writing, self.leasing))

    def report(self, fault: RemoteFault) -> None:
        Counters.get().add_remote(failure=fault.cause)
        self._on_fault(fault)

    def begin(self) -> float:
        """Makes the client, and returns the time from which a shared deadline counts. So importing it is not timed."""
        self.store()
        return time.monotonic()

    def read(self, jobs: Sequence[Callable[[Store], T]], started: float | None = None) -> list[T | None]:
        """Returns the jobs' results, with None for each that met damaged data.

        A fault is reported before it is raised.
        """
        if not jobs:
            return []
        started = self.begin() if started is None else started
        results = self.request(jobs, self.reading, started=started)
        if damage := next((it for it in results if isinstance(it, Damaged)), None):
            # One damaged object must not close the store to us, nor may a store full of them hold us up.
            self.lies += 1
            self._lost_to_lies += time.monotonic() - started
            fault = as_fault(damage, self.timeout)
            if self.lies >= _MAX_LIES or self._lost_to_lies > self.timeout / 5:
                self.reading.begin(fault)
            self.report(fault)
        return [None if isinstance(it, Damaged) else it for it in results]

    def request(
        self, jobs: Sequence[Callable[[Store], T]], rest: Rest, longer: float = 0.0, started: float | None = None
    ) -> list[T | Damaged]:
        if not jobs:
            return []
        if (fault := rest.fault) is not None:
            raise RemoteFault(fault.cause, str(fault))
        store, self.contacted = self.store(), True
        try:
            results = deadline.gather([functools.partial(job, store) for job in jobs], self.timeout + longer, started)
        except Exception as error:
            fault = as_fault(error, self.timeout)
        else:
            if rest.fault is None:
                rest.end()
            return results
        raise self._failed(fault, rest)

    def mark_used(self, key: str) -> None:
        """Marks a record as used in a shared folder, so that the folder too is collected least recently used first."""
        if not self.readonly and hasattr(self._store, "touch"):
            deadline.start(functools.partial(touch, self.store(), key))

    def _start_afresh(self) -> None:
        """Leaves the parent's connections, threads and uploads behind, in a forked child."""
        # Not dropped, since that would run the client's clean-up on connections that the parent still uses.
        self._inherited.append(self._store)
        self._store = None
        self.uploads = Uploads(self)


class _Connections(SharedState):
    """Makes a fork wait while a client is made. Otherwise the child would find import locks held for ever."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.remotes: weakref.WeakSet[Remote] = weakref.WeakSet()

    def before_fork(self) -> None:
        self.lock.acquire()

    def after_fork_in_parent(self) -> None:
        self.lock.release()

    def after_fork(self) -> None:
        self.lock._at_fork_reinit()  # type: ignore[attr-defined]
        for remote in self.remotes:
            remote._start_afresh()
