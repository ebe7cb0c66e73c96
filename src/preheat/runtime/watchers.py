"""Lets the gate and the test kit see each event as it is reported."""

from __future__ import annotations

import functools
from collections.abc import Callable

from preheat.runtime import events
from preheat.store.journal import Event

Watcher = Callable[[Event], None]


@functools.cache
def watchers() -> list[Watcher]:
    """The functions that are told of every event."""
    told: list[Watcher] = []
    report = events.report

    def tell_and_report(event: Event) -> None:
        for watcher in tuple(told):
            watcher(event)
        report(event)

    events.report = tell_and_report
    return told
