"""Counts, logs and journals what happened to a frame."""

from __future__ import annotations

import time
from typing import Any

from preheat import counters, notices
from preheat.runtime import stores
from preheat.store import journal


def make(frame: str, outcome: str | None, reason: str | None = None, **details: Any) -> journal.Event:
    return journal.Event(
        version=journal.VERSION,
        time=round(time.time(), 3),
        frame=frame,
        outcome=outcome and str(outcome),
        reason=reason and str(reason),
        **details,
    )


def report(event: journal.Event) -> None:
    counters.process.add(event.outcome, event.reason, event.saved, event.kernels_built)
    stores.write_event(event)
    notices.tell(journal.describe(event))
