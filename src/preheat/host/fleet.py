"""Sends this process's counters and latest misses to the store that the setting ``journal`` names."""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import time

from preheat import settings
from preheat.errors import RemoteFault
from preheat.host import jobs, ranks
from preheat.host.reporter import Counts, Reporter
from preheat.notices import logger, warn_once
from preheat.store import address, deadline, fleet
from preheat.store.base import Store
from preheat.store.journal import Event
from preheat.store.remote import Remote

MOST_EVENTS = 32


class _Destination(Remote):
    """The journal's store. Its failures are not those of the remote store, and are not counted."""

    def __init__(self, place: str, timeout: float) -> None:
        def connect() -> Store:
            # The journal holds no code, so it does not matter who else can write there.
            opening = functools.partial(address.open_store, place, timeout, trusted=True)
            return opening() if address.folder_of(place) is None else deadline.within(opening, timeout)

        super().__init__(connect, timeout)
        self.place = place
        self.is_removing = False

    def report(self, fault: RemoteFault) -> None:
        problem = f"the journal's store {address.shown(self.place)} {fault}"
        if self.is_removing:
            logger.info("an outdated record stays, since %s", problem)
        else:
            warn_once("journal", f"{problem}; carrying on without it")

    def replace(self, old: str, key: str, data: bytes) -> None:
        self.is_removing = False
        self.request([lambda store: store.put(key, data)], self.writing)
        self.is_removing = True
        with contextlib.suppress(RemoteFault):
            self.request([lambda store: store.delete(old)] if old else [], self.removing)


class Sender(Reporter):
    first_pause, longest_pause = 2.0, 60.0

    def __init__(self) -> None:
        super().__init__()
        self._destination: _Destination | None = None
        self._start_run()

    def _start_run(self) -> None:
        self._run_name, self._key = os.urandom(8).hex(), ""
        self._events: collections.deque[Event] = collections.deque(maxlen=MOST_EVENTS)

    def note(self, event: Event) -> None:
        if event.reason or event.confirmed:
            self._events.append(event)
        self.start()

    def send(self, counts: Counts) -> bool:
        wanted = settings.current()
        if wanted.journal is None:
            return False
        if self._destination is None or self._destination.place != wanted.journal:
            self._destination = _Destination(wanted.journal, wanted.timeout)
        activity = fleet.Activity(
            run=self._run_name,
            host=os.uname().nodename,
            job=jobs.name(),
            rank=next((it.rank for it in self._events.copy()), ranks.rank()),
            time=time.time(),
            counts=dict(counts),
            events=list(self._events.copy()),
        )
        key, data = fleet.stored_form(activity)
        try:
            self._destination.replace(self._key, key, data)
        except RemoteFault:
            return False
        self._key = key
        return True

    def after_fork(self) -> None:
        self._start_run()
        super().after_fork()
