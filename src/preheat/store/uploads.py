"""Writes to the remote store, in order and off the calling thread."""

from __future__ import annotations

import collections
import contextlib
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


class Destination(Protocol):
    """What uploads need of a ``Remote``."""

    readonly: bool
    writing: Rest

    def store(self) -> Store: ...

    def request(self, jobs: Sequence[Callable[[Store], None]], rest: Rest, longer: float = 0.0) -> object: ...


def _put(key: str, data: bytes, store: Store) -> None:
    store.put(key, data)


def _delete(key: str, store: Store) -> None:
    store.delete(key)


class Uploads:
    """The queue of writes to the remote store.

    What fails stays first in line. It is tried again by ``finish``, or with the next upload after the store's rest.
    """

    def __init__(self, remote: Destination) -> None:
        self._remote = remote
        # A key alone is a record to remove.
        self._waiting: collections.deque[Parcel | str] = collections.deque()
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
        if insist and self._waiting and not was_running:
            self._remote.writing.end()
        self._resume()
        with self._changed:
            self._changed.wait_for(lambda: not self._running)
            self._sent.clear()
            warning, self._warning = self._warning, None
        if warning is not None:
            raise warning
        return not self._waiting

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
            with contextlib.suppress(RemoteFault):
                while True:
                    with self._changed:
                        if not self._waiting:
                            self._stop()
                            return
                    self._send(self._waiting[0])
                    with self._changed:
                        self._waiting.popleft()
        except PreheatWarning as warning:
            # With `strict`, it belongs on the thread that waits for us.
            self._warning = warning
        with self._changed:
            self._stop()

    def _stop(self) -> None:
        self._running = False
        self._changed.notify_all()

    def _send(self, job: Parcel | str) -> None:
        remote = self._remote
        if isinstance(job, str):
            remote.request([functools.partial(_delete, job)], remote.writing)
            return
        self._put_all({key: data for key, data in job.blobs.items() if key not in self._sent} | dict(job.signatures))
        self._sent.update(job.blobs)
        self._put_all({job.key: job.data})
        if hasattr(remote.store(), "touch"):
            remote.request([job.secure], remote.writing)
        Counters.get().add_remote(uploads=1)

    def _put_all(self, objects: Mapping[str, bytes]) -> None:
        jobs = [functools.partial(_put, key, data) for key, data in objects.items()]
        self._remote.request(jobs, self._remote.writing, sum(map(len, objects.values())) / SLOWEST_BYTES_PER_SECOND)
