"""Works out the figures of a graph that Dynamo traced, before any back end has changed it."""

from __future__ import annotations

import collections
import dataclasses
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.node import map_arg
from torch.utils._sympy.printers import PythonPrinter

from preheat import fx
from preheat.entry.digest import of_inputs
from preheat.entry.figures import Figures
from preheat.fx.cost import total
from preheat.fx.count import needs_full_run
from preheat.fx.regions import is_switch
from preheat.notices import logger

# The positions of the two factors. The gradient of each costs as much as the product did.
_FACTORS = {
    **dict.fromkeys(("linear", "matmul", "mm", "bmm", "mv", "dot", "conv1d", "conv2d", "conv3d"), (0, 1)),
    **dict.fromkeys(("addmm", "addmv", "baddbmm"), (1, 2)),
}


def _value(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else None


def _tensors(node: Any) -> list[torch.Tensor]:
    value = _value(node)
    return [each for each in (value if isinstance(value, tuple | list) else [value]) if isinstance(each, torch.Tensor)]


def _name(node: Node) -> str:
    return node.target if isinstance(node.target, str) else str(getattr(node.target, "__name__", ""))


def _subgraphs(graph: GraphModule, node: Node) -> list[GraphModule]:
    held = (operator.attrgetter(each.target)(graph) for each in node.all_input_nodes if each.op == "get_attr")
    return [each for each in held if isinstance(each, GraphModule)]


def _operators(graph: GraphModule) -> Iterator[Node]:
    """The calls that would each be an operator in eager. Arithmetic on sizes and picking from a tuple are not."""
    for node in graph.graph.nodes:
        if not node.op.startswith("call_"):
            continue
        if subgraphs := _subgraphs(graph, node):
            for subgraph in subgraphs:
                yield from _operators(subgraph)
        elif node.target in (operator.getitem, operator.setitem, getattr):
            if isinstance(_value(node.args[0]), torch.Tensor) and (_tensors(node) or _name(node) == "setitem"):
                yield node
        elif _tensors(node) or _name(node).startswith("_foreach_"):
            yield node


def _needs_grad(node: Any) -> bool:
    return any(each.requires_grad for each in _tensors(node))


def _backward_flops(graph: GraphModule, costs: Mapping[Node, fx.Cost]) -> Any:
    flops, reached = 0, set(graph.graph.find_nodes(op="output"))
    for node in reversed(graph.graph.nodes):
        if node not in reached:
            continue
        reached.update(filter(_needs_grad, node.all_input_nodes))
        if node not in costs or costs[node].flops == 0:
            continue
        if _name(node) in _FACTORS:
            flops += costs[node].flops * sum(_needs_grad(node.args[i]) for i in _FACTORS[_name(node)] if node.args[i:])
        elif _name(node) == "scaled_dot_product_attention" and node.args[2:] and all(map(_needs_grad, node.args[:3])):
            flops += costs[node].flops * 2
    return flops


def _described(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return type(value), value.dtype, value.device, _described(value.shape), _described(value.stride())
    if isinstance(value, tuple | list):
        return tuple(map(_described, value))
    if isinstance(value, slice):
        return slice, _described((value.start, value.stop, value.step))
    return value.node.expr if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) else (type(value), value)


def _first_alike(graph: GraphModule) -> dict[Node, Node]:
    """For each call, the first that does the same to the same shapes."""
    inputs = {node: _described(_value(node)) for node in graph.graph.nodes}
    firsts: dict[Any, Node] = {}
    alike = {}
    for node in graph.graph.nodes:
        if node.op.startswith("call_"):
            arguments = map_arg((node.args, tuple(node.kwargs.items())), node.all_input_nodes.index)
            key = (node.target, _described(arguments), tuple(map(inputs.get, node.all_input_nodes)), inputs[node])
            alike[node] = firsts.setdefault(key, node)
    return alike


def _needs_whole_graph(node: Node) -> bool:
    is_mode = is_switch(node) and _name(node) != "_set_grad_enabled"
    return node.op in ("get_attr", "call_module") or is_mode or needs_full_run(node)


def _cost(graph: GraphModule) -> fx.Cost:
    """Counting runs each call on fake tensors, which would slow a compile. Layers repeat, so each kind is run once."""
    if any(map(_needs_whole_graph, graph.graph.nodes)):
        return fx.measure(graph)
    try:
        alike = _first_alike(graph)
    except (TypeError, RuntimeError):
        # An argument cannot be hashed, or a tensor has no strides.
        return fx.measure(graph)
    sample, copies = Graph(), {}
    firsts = dict.fromkeys(alike.values())
    for node in dict.fromkeys(each for first in firsts for each in first.all_input_nodes if each not in firsts):
        copies[node] = sample.placeholder(node.name)
        copies[node].meta = dict(node.meta)
    for node in firsts:
        copies[node] = sample.node_copy(node, copies.__getitem__)
    sample.output(())
    measured = fx.measure(_LazyGraphModule({}, sample)).nodes
    costs = {node: measured[copies[first]] for node, first in alike.items() if copies[first] in measured}
    repeats = collections.Counter(first for node, first in alike.items() if node in costs)
    sums = total(fx.Cost(costs[it].flops * n, costs[it].bytes * n, costs[it].uncounted) for it, n in repeats.items())
    return dataclasses.replace(sums, nodes=costs)


def _formulas(graph: GraphModule) -> dict[str, Any]:
    inputs = map(_value, graph.graph.find_nodes(op="placeholder"))
    sizes = {str(value.node.expr): index for index, value in enumerate(inputs) if isinstance(value, torch.SymInt)}
    used: set[str] = set()

    def formula(count: Any) -> str:
        """There is none for a count that depends on data."""
        names = set(map(str, getattr(count, "free_symbols", ())))
        if not names <= sizes.keys():
            return ""
        used.update(names)
        return str(PythonPrinter().doprint(count) if names else int(count))

    cost = _cost(graph)
    counts = {"flops": cost.flops, "bytes": cost.bytes, "backward_flops": _backward_flops(graph, cost.nodes)}
    formulas = {name: formula(count) for name, count in counts.items()}
    return {**formulas, "sizes": {name: sizes[name] for name in sorted(used)}, "uncounted": cost.uncounted}


def of_graph(graph: GraphModule) -> Figures:
    with torch._C.DisableTorchFunction():
        operators = list(_operators(graph))
        inputs = [each for node in graph.graph.find_nodes(op="placeholder") for each in _tensors(node)]
        layouts = [(str(each.dtype), str(each.shape), each.requires_grad) for each in inputs]
        differentiated = sum(map(_needs_grad, operators))
    try:
        formulas = _formulas(graph)
    except Exception:
        # A report then counts the operators that it sees the graph call.
        logger.debug("the FLOPs of a graph are unknown", exc_info=True)
        formulas = {}
    return Figures(of_inputs(list(map(_name, operators)), layouts)[:16], len(operators), differentiated, **formulas)
