"""The journal of a fleet: in a store that its machines share, one record for each process.

A record lies under ``journals/<day in UTC>``, so that a reader lists only the days that it wants. A process writes its
new record and then removes its last, so a reader may meet both, and takes the later.
"""

from __future__ import annotations

import contextlib
import itertools
import time
from concurrent.futures import ThreadPoolExecutor

from preheat.entry import records
from preheat.errors import Damaged, NewerFormat
from preheat.store.base import Store
from preheat.store.journal import Event
from preheat.store.objects import JOURNALS, open_record, record_key

_DAY = 86400
_MOST_DAYS_LISTED = 31
_THREADS = 8


class Activity(records.Record, frozen=True, kw_only=True):
    """What one process has done since it started."""

    kind = JOURNALS
    # A release that knows only version 1 passes over it, and does not take it for unsigned code.
    written_as = 2
    run: str
    host: str
    job: str
    rank: int | None = None
    time: float
    counts: dict[str, float]
    # The latest misses and confirmations.
    events: list[Event]


def _day(moment: float) -> str:
    return time.strftime("%Y%m%d", time.gmtime(moment))


def stored_form(activity: Activity) -> tuple[str, bytes]:
    data = records.encode(activity)
    return record_key(JOURNALS, _day(activity.time), data), data


def read(store: Store, seconds: float) -> list[Activity]:
    """Returns the latest record of each process that has reported in the last so many seconds, the oldest first."""

    def opened(key: str) -> Activity | None:
        with contextlib.suppress(Damaged, NewerFormat):
            return open_record(store.get(key) or b"", key, Activity)
        return None

    now = time.time()
    with ThreadPoolExecutor(_THREADS) as pool:
        if seconds > _MOST_DAYS_LISTED * _DAY:
            keys = [item.key for item in store.scan(JOURNALS)]
        else:
            # Tomorrow too, for a machine whose clock is ahead.
            days = (f"{JOURNALS}/{_day(it)}" for it in range(int(now - seconds), int(now + 2 * _DAY), _DAY))
            keys = list(itertools.chain.from_iterable(pool.map(store.list, days)))
        found = [it for it in pool.map(opened, keys) if it is not None and it.time >= now - seconds]
    latest = {it.run: it for it in sorted(found, key=lambda it: it.time)}
    return sorted(latest.values(), key=lambda it: it.time)
