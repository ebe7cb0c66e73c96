"""The events that a report listens to, and what it needs to know of graphs that were made before it began."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from types import CodeType, FrameType
from typing import Any, Protocol

from preheat.entry.figures import Break, Figures
from preheat.entry.records import Entry
from preheat.process import SharedState


class Listener(Protocol):
    def on_graph_call(
        self, program: str, caller: FrameType, inputs: Sequence[Any], run: Callable[[], Sequence[Any]]
    ) -> Sequence[Any]:
        """Returns ``run()``, which runs a stored graph. ``program`` is the graph's digest."""

    def on_own_work(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context for a lookup, a compile or a made-up call, none of which is the program's work."""


class ReportHooks(SharedState):
    def __init__(self) -> None:
        self.listener: Listener | None = None
        # The code of the function that each compiled function is called through.
        self.call_wrapper: CodeType | None = None
        # From live traces. Figures go by the name of the global that Dynamo keeps the compiled graph in.
        self.figures: dict[str, Figures] = {}
        self.breaks: dict[Break, None] = {}
        self.last_traced = ""
        # The keys of the entries that were used. They are read again only if a report is taken.
        self.entries: dict[str, None] = {}

    def on_use(self, key: str) -> None:
        if key.startswith(Entry.kind):
            self.entries[key] = None

    def own_work(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self.listener is None else self.listener.on_own_work()
