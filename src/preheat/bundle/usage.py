"""Keeps track of what this process uses: in its recorder, and in the store under its job's name."""

from __future__ import annotations

import contextlib

from preheat.bundle import recorders
from preheat.bundle.schema import PROFILES, Use
from preheat.entry import records
from preheat.entry.digest import of_inputs
from preheat.errors import StoreError
from preheat.host import jobs, stores
from preheat.process import State
from preheat.store.base import store_kind, touch
from preheat.store.objects import record_key

# An export finds these from the entries that they belong to, or by the job's name.
_FOUND_OTHERWISE = ("kernels", "autotune", "quarantine", PROFILES, Use.kind)


def _store_use(key: str) -> None:
    """Notes in the store that this job uses a record. It is written at once, so that a kill loses nothing."""
    cache = stores.current()
    if store_kind(key) in _FOUND_OTHERWISE or cache is None or cache.readonly:
        return
    job = jobs.name()
    data = records.encode(Use(job=job, used=key))
    name = record_key(Use.kind, of_inputs(job), data)
    # Whatever keeps us from writing this is reported when an entry is written.
    with contextlib.suppress(OSError, StoreError):
        # The touch keeps it from being evicted before the record that it names.
        if cache.local.get(name) != data or not touch(cache.local, name):
            cache.local.put(name, data)


class _Usage(State):
    def on_use(self, key: str) -> None:
        recorders.note(key)
        _store_use(key)


def start() -> None:
    """Notes each record that is written or used from now on. Calling it again does nothing."""
    _Usage.get()
