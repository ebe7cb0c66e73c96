"""The figures that counting gives."""

from __future__ import annotations

import importlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Node

from preheat.fx.errors import GraphError
from preheat.fx.formulas import Count
from preheat.fx.operators import plain


@dataclass(frozen=True)
class Cost:
    """What a graph or a node costs. A figure is an int, or a sympy expression where sizes are symbolic."""

    flops: Count = 0
    bytes: Count = 0
    # The heavy operators whose FLOPs are not in ``flops``.
    uncounted: tuple[str, ...] = ()
    # For a graph: the cost of each call. A subgraph's is in that of its caller.
    nodes: Mapping[Node, Cost] = field(default_factory=dict, repr=False)
    # For a graph: the value that each symbol had when it was traced. A size that depends on data has none.
    traced_sizes: Mapping[str, int] = field(default_factory=dict, repr=False)

    def at(self, sizes: Mapping[Any, int]) -> Cost:
        """Returns the cost for given sizes. A key is a symbol, its name, or the size of a fake tensor."""
        values = {str(key): value for key, value in sizes.items()}
        names = {*self.traced_sizes, *self._symbols()}
        for name, value in values.items():
            # A size that was traced as a constant, and is given as that constant, needs no symbol.
            if name not in names and name != str(value):
                raise GraphError(f"the graph has no size {name}; its sizes are: {', '.join(sorted(names)) or 'fixed'}")
            if not isinstance(value, int) or value < 0:
                raise GraphError(f"the size {name} must be a whole number, 0 or more, not {value!r}")
        return self._with(values)

    def _symbols(self) -> set[str]:
        return {str(symbol) for each in (self.flops, self.bytes) for symbol in getattr(each, "free_symbols", ())}

    def _with(self, values: Mapping[str, int]) -> Cost:
        nodes = {node: cost._with(values) for node, cost in self.nodes.items()}
        return Cost(_put(self.flops, values), _put(self.bytes, values), self.uncounted, nodes, self.traced_sizes)


def _sympy() -> Any:
    # It takes a while to import, and counting eager calls does without it.
    return importlib.import_module("sympy")


def _put(count: Count, values: Mapping[str, int]) -> Count:
    if isinstance(count, int):
        return count
    given = {each: _sympy().Integer(values[each.name]) for each in count.free_symbols if each.name in values}
    return plain(count.xreplace(given))


def total(costs: Iterable[Cost]) -> Cost:
    parts = list(costs)
    uncounted = tuple(sorted({name for each in parts for name in each.uncounted}))
    return Cost(plain(sum(each.flops for each in parts)), plain(sum(each.bytes for each in parts)), uncounted)


def dearest(costs: Iterable[Cost]) -> Cost:
    parts = list(costs)
    flops, moved = _sympy().Max(*(each.flops for each in parts)), _sympy().Max(*(each.bytes for each in parts))
    return Cost(plain(flops), plain(moved), total(parts).uncounted)
