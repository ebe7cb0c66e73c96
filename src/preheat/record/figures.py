"""Works out the figures of a graph that Dynamo traced, before any back end has changed it."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils._sympy.printers import PythonPrinter

from preheat import fx
from preheat.entry.digest import of_inputs
from preheat.entry.figures import Figures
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

    cost = fx.measure(graph)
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
