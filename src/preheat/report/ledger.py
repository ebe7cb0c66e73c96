"""Adds the profiler's events up: each goes to a graph, or to the site in the program that ran it.

A node of a backward pass goes to whatever made it in the forward, which autograd's numbering of nodes tells.
"""

from __future__ import annotations

import bisect
import collections
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from preheat.report.graphs import MarkedCall, Meter
from preheat.report.profiler import COMPILING, GRAPH, NODE, Batch, is_operator, operators_in
from preheat.report.rows import Work

_MAX_REMEMBERED_NODES = 400_000


@dataclass
class Spent:
    """The eager work of one site."""

    nanoseconds: int = 0
    flops: int = 0
    calls: collections.Counter[str] = field(default_factory=collections.Counter)


class WorkLedger:
    def __init__(self, graphs: Meter, site_at: Callable[[int], int]) -> None:
        self.spent: dict[int, Spent] = collections.defaultdict(Spent)
        self.uncounted: set[str] = set()
        self._graphs = graphs
        self._site_at = site_at
        # The first node that each site or call of a graph made, in the order that they ran.
        self._first_nodes: list[int] = []
        self._makers: list[int | MarkedCall] = []
        # Whether the batch has any marks of ours, which could lie inside an operator.
        self._has_marks = False
        # A reentrant checkpoint runs a forward and its backward inside a node. Both belong to that node's site.
        self._enclosing: int | None = None

    def add(self, batch: Batch, thread: int | None, has_marks: bool) -> None:
        self._has_marks = has_marks
        for event in batch.roots:
            # The workers of a process group inherit the profiler. What they run is part of a collective.
            if thread is None or event.start_tid == thread or event.name.startswith(NODE):
                self._visit(event, batch)
        self.uncounted |= batch.uncounted
        if len(self._makers) > _MAX_REMEMBERED_NODES:
            del self._first_nodes[: _MAX_REMEMBERED_NODES // 2], self._makers[: _MAX_REMEMBERED_NODES // 2]

    def _visit(self, event: Any, batch: Batch) -> None:
        name = event.name
        if name.startswith(GRAPH):
            self._graph_call(event, batch)
        elif name.startswith(NODE):
            self._backward_node(event, batch)
        elif is_operator(name):
            site = self._site_of(event)
            self._made(event.extra_fields.sequence_number, site)
            self._spend(site, name, event, batch)
        elif name != COMPILING:
            # An autograd.Function is one of these: it makes a node, and calls operators.
            if (node := getattr(event.extra_fields, "sequence_number", -1)) >= 0:
                self._made(node, self._site_of(event))
            for child in event.children:
                self._visit(child, batch)

    def _site_of(self, event: Any) -> int:
        # The two clocks agree to well within the time that it takes to get from a line into its operator.
        return self._site_at(event.start_time_ns)

    def _made(self, node: int, maker: int | MarkedCall) -> None:
        """Notes which site or graph call made the autograd nodes from this number on.

        An operator that makes no node carries the number of the next one, so a later claim replaces it.
        """
        if self._first_nodes[-1:] == [node]:
            self._makers[-1] = maker
        elif node > (self._first_nodes[-1] if self._first_nodes else -1):
            self._first_nodes.append(node)
            self._makers.append(maker)

    def _own_time(self, event: Any, batch: Batch) -> int:
        """Returns an event's nanoseconds without the compiles, graphs and backward passes inside it.

        Those are added to their own totals here.
        """
        inner = self._marked_time(event, batch) if self._has_marks or not event.name.startswith("aten::") else 0
        return max(0, batch.nanoseconds(event) - inner)

    def _marked_time(self, parent: Any, batch: Batch) -> int:
        # As a closure this would be in a cycle with the batch, whose CUDA events must be freed before any fork.
        nanoseconds = 0
        for child in parent.children:
            if child.name.startswith((GRAPH, COMPILING, NODE)):
                self._visit(child, batch)
                nanoseconds += batch.nanoseconds(child)
            else:
                nanoseconds += self._marked_time(child, batch)
        return nanoseconds

    def _spend(self, site: int, name: str, event: Any, batch: Batch) -> None:
        spent, outer, self._enclosing = self.spent[site], self._enclosing, site
        nanoseconds = self._own_time(event, batch)
        self._enclosing = outer
        spent.nanoseconds += nanoseconds
        spent.flops += batch.flops(event)
        spent.calls[name] += 1

    def _graph_call(self, event: Any, batch: Batch) -> None:
        call = self._graphs.calls.pop(event.name, None)
        if call is None:
            return
        graph, figures = call.graph, call.graph.figures
        flops = call.flops
        if figures is None or flops is None or figures.uncounted:
            flops = max(flops or 0, batch.flops_below(event))
        operators = figures.operators if figures else max(1, operators_in(event))
        graph.calls += 1
        graph.bytes += call.bytes or 0
        graph.forward += Work(operators, self._own_time(event, batch) / 1e9, flops)
        if call.nodes:
            self._made(call.nodes.start, call)

    def _backward_node(self, event: Any, batch: Batch) -> None:
        node = event.extra_fields.sequence_number
        index = bisect.bisect(self._first_nodes, node) - 1
        maker = self._makers[index] if index >= 0 else None
        if isinstance(maker, MarkedCall) and node in maker.nodes:
            self._graph_backward(maker, node, event, batch)
        elif operators_in(event):
            site = maker if isinstance(maker, int) else self._site_of(event)
            site = site if self._enclosing is None else self._enclosing
            self._spend(site, event.name.removeprefix(NODE).rpartition("::")[2], event, batch)

    def _graph_backward(self, call: MarkedCall, node: int, event: Any, batch: Batch) -> None:
        """Adds a backward node to its graph's totals.

        A compiled backward is one node, or a few. A back end that only captures leaves one for each operator.
        """
        graph, figures = call.graph, call.graph.figures
        is_compiled = event.name.endswith("CompiledFunctionBackward")
        operators = 0 if figures else max(1, operators_in(event)) if is_compiled else 1
        flops = 0
        if call.backward_starts_at in (None, node):
            call.backward_starts_at = node
            graph.backward_calls += 1
            operators += figures.backward_operators if figures else 0
            flops = call.unseen_flops = (call.backward_flops or 0) if is_compiled else 0
        seen = batch.flops_below(event)
        flops += max(0, seen - call.unseen_flops)
        call.unseen_flops = max(0, call.unseen_flops - seen)
        graph.backward += Work(operators, self._own_time(event, batch) / 1e9, flops)
