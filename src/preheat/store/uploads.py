"""Writes to the remote store, in order and off the calling thread."""

from __future__ import annotations

import collections
import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from preheat.counters import Cause, Counters
from preheat.errors import PreheatWarning, RemoteFault
from preheat.store import deadline
from preheat.store.base import Store
from preheat.store.objects import Parcel
from preheat.store.rest import Rest

MAX_WAITING_BYTES = 256 * 2**20
# An upload gets the timeout, and beyond it the time that its size takes at this speed.
SLOWEST_BYTES_PER_SECOND = 10**6
# After so many unrelated records were refused in a row, the store is taken to refuse all writes.
_MOST_REFUSALS = 3


class Destination(Protocol):
    """What uploads need of a ``Remote``."""

    readonly: bool
    writing: Rest
    removing: Rest
    clock: Callable[[], float]

    def store(self) -> Store: ...

    def request(self, jobs: Sequence[Callable[[Store], None]], rest: Rest, longer: float = 0.0) -> object: ...


def _put(key: str, data: bytes, store: Store) -> None:
    store.put(key, data)


def _delete(key: str, store: Store) -> None:
    store.delete(key)


def _group(key: str) -> str:
    return key.rpartition("/")[0]


class Uploads:
    """The queue of writes to the remote store.

    What fails in an outage stays first in line. A record that a working store refuses is set aside, since it may be
    refused for good. Both are tried again by ``finish``, or with the next upload after a rest. A refused removal is
    dropped.
    """

    def __init__(self, remote: Destination) -> None:
        self._remote = remote
        # A key alone is a record to remove.
        self._waiting: collections.deque[Parcel | str] = collections.deque()
        self._refused: list[Parcel] = []
        # Removals in the group of a refused record, which may be what replaces them.
        self._held_back: list[str] = []
        self._until_retry = Rest(remote.clock)
        self._refusals = 0
        self._changed = threading.Condition()
        self._running = False
        # The kernel, graph and entry of one compile share their blobs. Later, the store may have lost them.
        self._sent: set[str] = set()
        self._warning: PreheatWarning | None = None

    def add(self, parcel: Parcel) -> None:
        with self._changed:
            held = sum(it.size for it in self._waiting if isinstance(it, Parcel))
            if held < MAX_WAITING_BYTES or self._remote.writing.fault is None:
                self._waiting.append(parcel)
            if self._until_retry.fault is None:
                self._retry_refused()
        self._resume()

    def remove(self, key: str) -> None:
        with self._changed:
            self._waiting.append(key)
        self._resume()

    def finish(self, insist: bool = False) -> bool:
        """Waits until all is sent or the store fails, and returns True if nothing is left.

        ``insist`` cuts a rest short.
        """
        with self._changed:
            was_running = self._running
            self._changed.wait_for(lambda: not self._running)
            if insist and not was_running:
                self._retry_refused()
        if insist and self._waiting and not was_running:
            self._remote.writing.end()
        self._resume()
        with self._changed:
            self._changed.wait_for(lambda: not self._running)
            self._sent.clear()
            warning, self._warning = self._warning, None
        if warning is not None:
            raise warning
        return not self._waiting and not self._refused

    def _retry_refused(self) -> None:
        self._waiting += [*self._refused, *self._held_back]
        self._refused, self._held_back = [], []

    def finish_at_exit(self) -> None:
        """Waits for the uploads at exit.

        A store that refused the connection is tried once more, since that is quick.
        """
        fault = self._remote.writing.fault
        self.finish(insist=fault is not None and fault.cause == Cause.REFUSED)

    def _resume(self) -> None:
        if not self._waiting or self._remote.writing.fault is not None:
            return
        try:
            self._remote.store()
        except RemoteFault:
            return
        # Only now may it turn out to be a folder that cannot be written.
        if self._remote.readonly:
            self._waiting.clear()
            return
        with self._changed:
            if self._running:
                return
            self._running = True
        # No daemon, so that children of multiprocessing wait for it too. It ends once it has nothing to do.
        if deadline.start(self._run, daemon=False) is None:
            self._run()

    def _run(self) -> None:
        try:
            while True:
                with self._changed:
                    if not self._waiting or self._remote.writing.fault is not None:
                        self._stop()
                        return
                self._attempt(self._waiting[0])
        except BaseException:
            with self._changed:
                self._stop()
            raise

    def _attempt(self, job: Parcel | str) -> None:
        """Sends the first job in line. It stays there only if the store is out of order."""
        remote, outcome = self._remote, Rest(self._remote.clock)
        try:
            if isinstance(job, Parcel):
                self._send(job, outcome)
            elif not self._holds_back(job) and remote.removing.fault is None:
                remote.request([functools.partial(_delete, job)], remote.removing)
        except (RemoteFault, PreheatWarning) as error:
            if isinstance(error, PreheatWarning):
                # With `strict`, it belongs on the thread that waits for us.
                self._warning = error
            if remote.writing.fault is not None:
                return
            if isinstance(job, Parcel):
                self._set_aside(job, outcome.fault or RemoteFault(Cause.ERROR, str(error)))
        with self._changed:
            self._waiting.popleft()

    def _holds_back(self, key: str) -> bool:
        with self._changed:
            if is_held := any(_group(it.key) == _group(key) for it in self._refused):
                self._held_back.append(key)
        return is_held

    def _set_aside(self, parcel: Parcel, fault: RemoteFault) -> None:
        with self._changed:
            # The records of one compile share their blobs, and one that is too large fails them all.
            self._refusals += not any(parcel.blobs.keys() & it.blobs.keys() for it in self._refused)
            if sum(it.size for it in self._refused) < MAX_WAITING_BYTES:
                self._refused.append(parcel)
        self._until_retry.begin(fault)
        if self._refusals >= _MOST_REFUSALS:
            self._refusals = 0
            self._remote.writing.begin(fault)

    def _stop(self) -> None:
        self._running = False
        self._changed.notify_all()

    def _send(self, parcel: Parcel, rest: Rest) -> None:
        remote = self._remote
        blobs = {key: data for key, data in parcel.blobs.items() if key not in self._sent}
        self._put_all(blobs | dict(parcel.signatures), rest)
        self._sent.update(parcel.blobs)
        self._put_all({parcel.key: parcel.data}, rest)
        if hasattr(remote.store(), "touch"):
            remote.request([parcel.secure], rest)
        self._refusals = 0
        if remote.writing.fault is None:
            remote.writing.end()
        Counters.get().add_remote(uploads=1)

    def _put_all(self, objects: Mapping[str, bytes], rest: Rest) -> None:
        jobs = [functools.partial(_put, key, data) for key, data in objects.items()]
        self._remote.request(jobs, rest, sum(map(len, objects.values())) / SLOWEST_BYTES_PER_SECOND)
