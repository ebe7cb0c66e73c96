"""Counts, logs and journals what happened to a frame."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import msgspec

from preheat import notices, settings
from preheat.compat import torch_logs
from preheat.counters import Counters
from preheat.host import jobs, ranks, stores
from preheat.process import SharedState
from preheat.store import journal

Listener = Callable[[journal.Event], None]


class _Listeners(SharedState):
    def __init__(self) -> None:
        self.all: list[Listener] = []


def subscribe(listener: Listener) -> Callable[[], None]:
    """Gives the listener each event from now on, from any thread. Returns a function that ends this."""
    listeners = _Listeners.get().all
    listeners.append(listener)
    return lambda: listeners.remove(listener)


def make(frame: str, outcome: str | None, reason: str | None = None, **details: Any) -> journal.Event:
    return journal.Event(
        version=journal.VERSION,
        time=round(time.time(), 3),
        frame=frame,
        outcome=outcome and str(outcome),
        reason=reason and str(reason),
        **{"job": jobs.name(), "rank": ranks.rank(), **details},
    )


def report(event: journal.Event) -> None:
    for listener in tuple(_Listeners.get().all):
        listener(event)
    Counters.get().add(event.outcome, event.reason, event.saved, event.kernels_built, event.confirmed)
    stores.write_event(event)
    if settings.current().journal and not stores.are_replaced():
        from preheat.host import fleet

        fleet.Sender.get().note(event)
    notices.tell(text := journal.describe(event))
    torch_logs.note(event.outcome or "left_to_torch", text, msgspec.structs.asdict(event))
