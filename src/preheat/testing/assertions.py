"""Assertions on what a block of code cost."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from preheat import wording
from preheat.compat import dynamo_if_loaded
from preheat.counters import Outcome
from preheat.host.events import subscribe
from preheat.store import journal

_AFTER_A_TRACE = (Outcome.GRAPH_HIT, Outcome.COMPILE)


@contextlib.contextmanager
def assert_no_compiles(*, allow_graph_hits: bool = False) -> Iterator[None]:
    """Fails if any frame in the block, in any thread, is not served from the store. Also a decorator.

    A frame that misses and runs eagerly counts, and so does a compile by plain ``torch.compile``.
    ``allow_graph_hits`` lets Dynamo trace, provided that the graph is stored.
    """
    __tracebackhide__ = True
    events: list[journal.Event] = []
    before = dynamo_if_loaded.graphs_traced()
    unsubscribe = subscribe(events.append)
    try:
        yield
    finally:
        unsubscribe()
    allowed = (Outcome.GRAPH_HIT, Outcome.TRACED) if allow_graph_hits else ()
    # An event with no outcome only says that a model was handed to torch.compile; any compile is counted below.
    found = [journal.describe(it) for it in events if it.reason and it.outcome and it.outcome not in allowed]
    unexplained = dynamo_if_loaded.graphs_traced() - before - sum(event.outcome in _AFTER_A_TRACE for event in events)
    if unexplained > 0 and not found:
        found = [f"Dynamo compiled {wording.counted(unexplained, 'graph')} outside the store"]
        found += [journal.describe(event) for event in events if event.outcome is None]
    if found:
        raise AssertionError("\n".join(["expected no compiles, but", *found]).replace("\n", "\n  "))
