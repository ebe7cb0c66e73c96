"""Traces a frame as a stored entry was traced, so that Inductor asks for the very kernels that are stored.

A kernel's source depends on which sizes are dynamic, which of them share a symbol, the sizes that it is tuned for,
and the target.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch._dynamo import eval_frame
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from preheat import settings
from preheat.compat import patches
from preheat.compat.evaluator import Frame
from preheat.entry import target
from preheat.entry.guards import Guards
from preheat.entry.records import Graph
from preheat.record.request import CompileRequest
from preheat.record.trace import seen_sizes
from preheat.record.trace.steering import Steering
from preheat.replay.guards.paths import expression
from preheat.replay.lookup import Candidate, Query


@dataclasses.dataclass
class _TunedAsStored(Steering):
    """Steering that tunes for sizes with a given product, which is all that a graph's record keeps of them."""

    tuned_for: int = 0

    def symbol_hints(self, tracked: Any) -> dict[Any, int]:
        now = _symbols(tracked)
        if not (self.tuned_for and now):
            return {}
        for sizes in (now, now | super().symbol_hints(tracked)):
            if math.prod(sizes.values()) == self.tuned_for:
                return {} if sizes is now else sizes
        return _scaled(now, self.tuned_for)


def _symbols(tracked: Any) -> dict[Any, int]:
    """Returns this call's size for each symbol of a trace."""
    values = (it for each in tracked for it in (each.fake.shape if torch.is_tensor(each.fake) else [each.fake]))
    nodes = (value.node for value in values if isinstance(value, torch.SymInt))
    return {node.expr: node.hint for node in nodes if node.expr.is_Symbol and node.hint}


def _scaled(sizes: Mapping[Any, int], product: int) -> dict[Any, int]:
    """Returns sizes in about the same proportions, whose product is as near to ``product`` as can be."""
    scaled, waiting = {}, sorted(sizes, key=sizes.__getitem__)
    while waiting:
        factor = (product / math.prod(max(1, sizes[each]) for each in waiting)) ** (1 / len(waiting))
        symbol = waiting.pop(0)
        scaled[symbol] = max(2, round(sizes[symbol] * factor))
        product = max(1, round(product / scaled[symbol]))
    return scaled


def tuned_as(stored: Candidate, profiled: Steering) -> Steering:
    """Returns steering that tunes kernels for the sizes that a dynamic entry's were tuned for."""
    # The graph's key is the older recorder's, so its record cannot be looked up.
    graphs = (graph for _, graph in stored.cache.every(Graph) if graph.program == stored.entry.program)
    tuned_for = next((graph.tuned_for for graph in graphs), 0)
    return _TunedAsStored(hints=profiled.hints, names=profiled.names, tuned_for=tuned_for)


def _symbols_shared_as_in(guards: Guards) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which sizes share a symbol only if they do in the stored guards.

    With ``dynamic=True``, sizes that happen to be equal in this call would otherwise share one.
    """
    named = [(check.test, [expression(guards.paths, path) for path in check.paths]) for check in guards.shapes]
    leaders = {name: name for _, names in named for name in names}
    leaders |= {names[0]: names[1] for test, names in named if test == "{0} == {1}"}
    create, thread = ShapeEnv.create_symbol, threading.get_ident()
    by_leader: dict[tuple[ShapeEnv, str], dict[int, Any]] = {}

    def creating(env: Any, val: Any, source: Any, *args: Any, **kwargs: Any) -> Any:
        leader = leaders.get(source.name) if threading.get_ident() == thread else None
        if leader is None:
            return create(env, val, source, *args, **kwargs)
        shared, env.val_to_var = env.val_to_var, by_leader.setdefault((env, leader), {})
        try:
            return create(env, val, source, *args, **kwargs)
        finally:
            env.val_to_var = env.val_to_var | shared

    return patches.CREATE_SYMBOL.replaced(creating)


@contextlib.contextmanager
def _sizes_forgotten(frame: Frame) -> Iterator[None]:
    """Hides the sizes that this process has seen, which would make a static entry's graph dynamic."""
    state = seen_sizes.state_of(frame)
    before = dict(state)
    state.clear()
    try:
        yield
    finally:
        for name, seen in before.items():
            state[name] |= seen


def _building_for(label: str) -> contextlib.AbstractContextManager[None]:
    """Returns a context with the target set to ``label``. A machine that only serves usually has none set."""
    # An entry with no kernel fits any CPU. Should the trace build one after all, it has to run here.
    runs_here = label in target.LEVELS and target.LEVELS[label] <= target.cpu_features()
    return settings.overridden(target=label) if runs_here else contextlib.nullcontext()


def _whatever_the_stance() -> contextlib.AbstractContextManager[None]:
    """Lets this thread trace under a stance that forbids recompiles. Other threads keep to the stance."""
    by_stance, thread = eval_frame._callback_from_stance, threading.get_ident()

    def callback_for(callback: Any) -> Any:
        return callback if threading.get_ident() == thread else by_stance(callback)

    return patches.CALLBACK_FOR_STANCE.replaced(callback_for)


@contextlib.contextmanager
def as_stored(stored: Candidate, query: Query, request: CompileRequest) -> Iterator[CompileRequest]:
    """Sets Dynamo up as it was when an entry was traced, and yields the request to trace with."""
    assert stored.body is not None
    shares_symbols = query.arguments.get("dynamic") or not torch._dynamo.config.assume_static_by_default
    with (
        _sizes_forgotten(query.frame),
        _symbols_shared_as_in(stored.body.guards) if shares_symbols else contextlib.nullcontext(),
        _building_for(stored.entry.target.label),
        _whatever_the_stance(),
    ):
        yield dataclasses.replace(request, earlier=[stored.body], is_confirming=True)
