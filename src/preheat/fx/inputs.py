"""Pairs the example inputs that a user gives with a graph's placeholders."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

from torch.fx import Node
from torch.fx._pytree import tree_flatten_spec
from torch.utils._pytree import TreeSpec, tree_is_leaf, tree_leaves

from preheat.fx.errors import GraphError
from preheat.fx.values import module_of, recorded


def bound_inputs(graph: Any, inputs: Sequence[Any]) -> dict[Node, Any]:
    """Returns the value of each placeholder of a graph module or an exported program."""
    if not isinstance(inputs, list | tuple):
        raise GraphError(f"example_inputs must be a list or a tuple, not {type(inputs).__name__}")
    module = module_of(graph)
    placeholders = module.graph.find_nodes(op="placeholder")
    spec = _spec_of(graph)
    rest = list(inputs) if spec is None or all(map(tree_is_leaf, inputs)) else _flattened(inputs, spec)
    bound = _own_state(graph, placeholders) if len(rest) < len(placeholders) else {}
    wanted = [node for node in placeholders if node not in bound]
    given = len(rest)
    for node in wanted:
        if node.target.startswith("*"):
            bound[node], rest = ({}, rest) if node.target.startswith("**") else (tuple(rest), [])
        elif rest or node.args:
            bound[node] = rest.pop(0) if rest else node.args[0]
    if rest or len(bound) < len(placeholders):
        raise GraphError(f"the graph takes {len(wanted)} inputs, and {given} were given")
    return bound


def _own_state(graph: Any, placeholders: Sequence[Node]) -> dict[Node, Any]:
    """Returns the weights, buffers and constants of an exported program, which its graph takes as inputs."""
    if graph is module_of(graph) or not hasattr(graph, "graph_signature"):
        return {}
    pairs = zip(placeholders, graph.graph_signature.input_specs, strict=True)
    return {node: recorded(node) for node, each in pairs if each.kind.name != "USER_INPUT"}


def _spec_of(graph: Any) -> TreeSpec | None:
    """Returns how the inputs were nested at the trace, if the graph takes their leaves."""
    nesting = getattr(module_of(graph).graph._codegen, "pytree_info", None) or getattr(graph, "call_spec", None)
    return getattr(nesting, "in_spec", None)


def _flattened(inputs: Sequence[Any], spec: TreeSpec) -> list[Any]:
    """Returns the leaves in the order that they had at the trace, whatever the order of a dict's keys is now."""
    given = sorted(map(id, tree_leaves(inputs)))
    for nested in (_as_call(inputs, spec), inputs):
        # torch's flattening raises all kinds of errors, and passes over whatever the spec does not name.
        with contextlib.suppress(Exception):
            flat = list(tree_flatten_spec(nested, spec))
            if sorted(map(id, flat)) == given:
                return flat
    if len(given) != spec.num_leaves:
        raise GraphError(f"the graph takes {spec.num_leaves} inputs, and {len(given)} were given")
    raise GraphError("example_inputs are not nested as the graph's were: give the same containers, with the same keys")


def _as_call(inputs: Sequence[Any], spec: TreeSpec) -> Sequence[Any]:
    """Returns the inputs as ``(args, kwargs)`` if the spec has that form, as export's does."""
    if [spec.child(index).type for index in range(spec.num_children)] != [tuple, dict]:
        return inputs
    count, names = spec.child(0).num_children, spec.child(1).context
    args, rest = inputs[:count], inputs[count:]
    is_by_name = len(rest) == 1 and isinstance(rest[0], dict) and rest[0].keys() == set(names)
    return args, rest[0] if is_by_name else dict(zip(names, rest, strict=False))
