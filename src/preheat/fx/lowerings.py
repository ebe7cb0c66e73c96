"""Nodes that Inductor's pattern matcher leaves in a graph. They take its own IR, and cannot be run on tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from preheat.compat import inductor
from preheat.fx.errors import GraphError
from preheat.fx.values import MISSING, known, recorded


def is_lowering(node: Node) -> bool:
    return hasattr(node.target, "_inductor_lowering_function")


def fused_calls(node: Node) -> list[tuple[Any, Any, Any]] | None:
    """Returns the operators that a node replaced, each with fake arguments and keywords, or None if not known.

    The replaced nodes have lost their arguments, but the match that is bound to the target still has them.
    """
    match = next(iter(getattr(node.target, "args", ())), None)
    matched = getattr(getattr(match, "ctx", None), "pattern_to_node", None)
    if match is None or matched is None:
        return None

    def matched_by(pattern: Any) -> Any:
        return map_arg(matched.get(pattern, pattern), lambda each: known(each, node.graph.owning_module))

    return [
        (replaced.target, *map_aggregate((pattern.args, pattern.kwargs), matched_by))
        for pattern, replaced in matched.items()
        if hasattr(pattern, "kwargs") and replaced in match.nodes
    ]


def value_of(node: Node, args: Sequence[Any], kwargs: Mapping[str, Any], is_outdated: bool) -> Any:
    """Returns the result that a lowering declares, or else its metadata. Raises if that is missing or outdated."""
    if (declared := inductor.declared_result(node.target, args, kwargs, MISSING)) is not MISSING:
        return declared
    if is_outdated:
        raise GraphError(
            f"the inputs of {node.name} have changed, and an Inductor lowering cannot be run: set its meta['val']"
        )
    if recorded(node) is MISSING:
        raise GraphError(
            f"{node.name} is an Inductor lowering, which cannot be run: give it meta['val'] when you add it"
        )
    return recorded(node)
