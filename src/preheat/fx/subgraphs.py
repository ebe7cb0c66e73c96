"""Which subgraphs a higher-order operator calls, with what, and how often."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch._ops import HigherOrderOperator
from torch.fx import GraphModule, Node

from preheat.compat import inductor
from preheat.fx.values import leaves, recorded

# Where the subgraph is among the arguments, and where its operands start.
_CALLED_ONCE = {
    "invoke_subgraph": (0, 2),
    "control_deps": (1, 2),
    "wrap_with_set_grad_enabled": (1, 2),
    "dynamo_bypassing_wrapper": (1, 2),
    "wrap_with_autocast": (4, 5),
    **dict.fromkeys(("wrap", "tag_activation_checkpoint", "wrap_activation_checkpoint"), (0, 1)),
    **dict.fromkeys(("invoke_quant", "invoke_quant_packed", "foreach_map"), (0, 1)),
}


class SubgraphCall(NamedTuple):
    graph: GraphModule
    # One for each placeholder, or None if the operator's convention is not known.
    operands: Sequence[Any] | None
    # None where it depends on the data.
    times: Any = 1


def kind_of(node: Node) -> str | None:
    """Returns the name of the higher-order operator that a node calls."""
    return str(node.target.name()) if isinstance(node.target, HigherOrderOperator) else None


def graphs_in(value: Any) -> list[GraphModule]:
    return list(dict.fromkeys(each for each in leaves(value) if isinstance(each, GraphModule)))


def context_of(node: Node) -> contextlib.AbstractContextManager[Any]:
    """Returns the modes that a node puts in force for its subgraph."""
    context: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
    if kind_of(node) == "wrap_with_autocast":
        context = torch.autocast(*node.args[:4])
    elif kind_of(node) in ("flex_attention", "flex_attention_backward"):
        context = inductor.indexing_by_tensors()
    return context


def calls_of(node: Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[SubgraphCall]:
    """Returns the calls that a node makes to its subgraphs. ``args`` are fake, and their mode must be in force."""
    calls = _by_convention(kind_of(node), args)
    if calls is None:
        calls = [SubgraphCall(each, None) for each in leaves([args, kwargs])]
    return [each for each in calls if isinstance(each.graph, GraphModule)]


def _by_convention(kind: str | None, args: Sequence[Any]) -> list[SubgraphCall] | None:
    match kind:
        case "cond":
            return [SubgraphCall(branch, args[3]) for branch in args[1:3]]
        case "switch":
            return [SubgraphCall(branch, args[2]) for branch in args[1]]
        case "flex_gemm":
            # The body holds the product as well as its epilogue.
            return [SubgraphCall(args[1], args[2])]
        case "while_loop" | "while_loop_stack_output":
            # A carried int changes with each trip, so its placeholder has a symbol of its own.
            return [SubgraphCall(part, [*_carried(part, args[2]), *args[3]], None) for part in args[:2]]
        case "scan":
            return [SubgraphCall(args[0], [*args[1], *_rows(args[2]), *args[3]], args[2][0].shape[0])]
        case "associative_scan":
            return [SubgraphCall(args[0], [*_rows(args[1]), *_rows(args[1]), *args[2]], args[1][0].shape[0] - 1)]
        case "map_impl":
            return [SubgraphCall(args[0], [*_rows(args[1]), *args[2]], args[1][0].shape[0])]
        case "flex_attention":
            return [*_score_mod(args[3], args[0], 5, args[7:8]), *_mask_mod(args[4][-1], args[8:9])]
        case "flex_attention_backward":
            forward, joint = _score_mod(args[7], args[0], 5, args[12:13]), _score_mod(args[8], args[0], 6, args[12:13])
            return [*forward, *joint, *_mask_mod(args[9][-1], args[13:14])]
        case "hints_wrapper" | "strict_mode" | "run_const_graph":
            return [SubgraphCall(args[0], args[1])]
        case "autograd_function_apply":
            return [SubgraphCall(args[0], args[2:]), SubgraphCall(args[1], None, 0)]
        case str() if kind in _CALLED_ONCE:
            graph, first = _CALLED_ONCE[kind]
            return [SubgraphCall(args[graph], args[first:])]
    return None


def _own_inputs(graph: Any) -> list[Any]:
    return [recorded(node) for node in graph.graph.find_nodes(op="placeholder")] if hasattr(graph, "graph") else []


def _carried(graph: GraphModule, values: Sequence[Any]) -> list[Any]:
    pairs = zip(values, _own_inputs(graph), strict=False)
    return [own if isinstance(own, torch.SymInt) else value for value, own in pairs]


def _rows(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    # Contiguous, as the tracer's are. Indexing would ask whether there is a first row.
    return [each.new_empty(each.shape[1:]) for each in tensors]


def _score_mod(graph: Any, query: torch.Tensor, scalars: int, buffers: Sequence[Any]) -> list[SubgraphCall]:
    """Returns the call of flex attention's score function.

    It takes the score, four indices, in the backward the score's gradient, and then what it captured.
    """
    own = _own_inputs(graph)[:scalars]
    own = [it.to(query.dtype) if isinstance(it, torch.Tensor) and it.is_floating_point() else it for it in own]
    return [SubgraphCall(graph, [*own, *leaves(buffers)], 0)]


def _mask_mod(graph: Any, buffers: Sequence[Any]) -> list[SubgraphCall]:
    return [SubgraphCall(graph, [*_own_inputs(graph)[:4], *leaves(buffers)], 0)]
