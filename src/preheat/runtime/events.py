"""Counts, logs and journals what happened to a frame."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from typing import Any

from preheat import counters, notices
from preheat.runtime import jobs, stores
from preheat.store import journal

listeners: list[Callable[[journal.Event], None]] = []


def make(frame: str, outcome: str | None, reason: str | None = None, **details: Any) -> journal.Event:
    return journal.Event(
        version=journal.VERSION,
        time=round(time.time(), 3),
        frame=frame,
        outcome=outcome and str(outcome),
        reason=reason and str(reason),
        **{"job": jobs.name(), "rank": jobs.rank(), **details},
    )


def report(event: journal.Event) -> None:
    if event.outcome is None and "torch._dynamo" in sys.modules:
        # The model is left to torch.compile. A report that begins later needs the figures of its graphs too.
        from preheat.record import notes

        notes.install()
    for listener in tuple(listeners):
        listener(event)
    counters.process.add(event.outcome, event.reason, event.saved, event.kernels_built, event.confirmed)
    stores.write_event(event)
    notices.tell(journal.describe(event))
