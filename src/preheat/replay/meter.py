"""What a report needs to know of the graphs in this process, including those that were made before it began."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from preheat.entry.figures import Break, Figures
from preheat.entry.records import Entry
from preheat.store import activity

# While a report is taken, a loaded program runs as ``observer(its digest, its inputs, a function that runs it)``.
observer: Callable[[str, tuple[Any, ...], Callable[[], Any]], Any] | None = None

# From live traces. Figures go by the name of the global that Dynamo keeps the compiled graph in.
figures: dict[str, Figures] = {}
breaks: dict[Break, None] = {}
last_traced = ""

# The keys of the entries that were used. They are read again only if a report is taken.
entries: dict[str, None] = {}


def _note(key: str) -> None:
    if key.startswith(Entry.kind):
        entries[key] = None


activity.listeners.append(_note)
