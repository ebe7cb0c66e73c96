"""Tracks who is making made-up calls on a thread: ``warm_up()`` or ``preheat build``. Such calls are not counted."""

from __future__ import annotations

import threading
from typing import Any, Protocol

from preheat.process import SharedState


class Rehearser(Protocol):
    # Whether to compile whatever on_miss says.
    is_build: bool

    def arrive(self, *call_parts: Any) -> None:
        """Is told of each call of a compiled function, before the call is made."""


class _OfThread(threading.local):
    rehearser: Rehearser | None = None


class Rehearsers(SharedState):
    def __init__(self) -> None:
        self.of_thread = _OfThread()
        self.of_all_threads: Rehearser | None = None

    def current(self) -> Rehearser | None:
        return self.of_thread.rehearser or self.of_all_threads
