"""What a whole graph gets right, and pieces that only hand tensors to each other would not."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from preheat.record.graph.capture import AotPieces
from preheat.record.regions.pieces import Indivisible, Whole, name_of_call, storage_of, value_of

# Dynamo's example of a tensor shows it as the last of these has left it.
_CHANGES_OF_LAYOUT = frozenset(
    f"{name}_"
    for name in ("squeeze", "unsqueeze", "t", "transpose", "swapaxes", "swapdims", "as_strided", "resize", "resize_as")
) | {"set_", "detach_", "requires_grad_"}
# To a piece, a tensor that an earlier one has made is a leaf.
_USES_OF_HISTORY = frozenset({"grad", "backward", "retain_grad"})
# Its piece would be given zeros for that gradient. They would turn None into 0, and 0 times infinity into NaN.
GETS_NO_GRADIENT = "a piece would hand on a tensor that requires a gradient and gets none"


def _edges_reached_from(tensors: Iterable[Any]) -> set[tuple[Any, int]]:
    """Returns the results of autograd's nodes that a backward from these tensors gives a gradient."""
    waiting = [(it.grad_fn, it.output_nr) for it in tensors if isinstance(it, torch.Tensor)]
    reached, opened = set(), {None}
    while waiting:
        reached.add(edge := waiting.pop())
        if edge[0] not in opened:
            opened.add(edge[0])
            waiting += edge[0].next_functions
    return reached


def refuse(whole: Whole, taken: Collection[Node], outputs: Collection[Node]) -> None:
    """Raises Indivisible unless the nodes in ``taken`` can be the inputs of pieces."""
    nodes = [node for each in whole.module.modules() if isinstance(each, GraphModule) for node in each.graph.nodes]
    names = {name_of_call(node) for node in nodes if node.op.startswith("call_")}
    if changes := names & (_CHANGES_OF_LAYOUT | _USES_OF_HISTORY):
        raise Indivisible(f"it calls {min(changes)}")
    tensors = [node for node in taken if storage_of(node) is not None]
    if any(_is_lazily_signed(value_of(node)) for node in tensors):
        raise Indivisible("a piece would take a conjugate view")
    handed_on = [value_of(node) for node in tensors if node not in whole.inputs]
    if any(name.startswith("as_strided") for name in names) and any(it._is_view() for it in handed_on):
        raise Indivisible("as_strided could read a view that another piece has made")
    if not whole.has_grad:
        return
    if not whole.modes[whole.body[0]].grad:
        # What joins the pieces runs in the caller's mode, and a view that is made there has no history.
        raise Indivisible("it turns gradients on, and is called with them off")
    tracked = [it for it in handed_on if it.requires_grad]
    if tracked and (any(it.is_complex() for it in tracked) or any(map(_is_lazily_signed, map(value_of, nodes)))):
        raise Indivisible("a piece's backward could take a conjugate view")
    reached = _edges_reached_from(map(value_of, outputs))
    if any(it.grad_fn is None or (it.grad_fn, it.output_nr) not in reached for it in tracked):
        raise Indivisible(GETS_NO_GRADIENT)


def _is_lazily_signed(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_conj() or value.is_neg())


def differentiated_inputs(assembly: AotPieces) -> set[int]:
    """Returns the inputs to which a compiled piece passes a gradient. A custom backward may give None."""
    outputs = assembly.metadata.output_info
    found = {it.base_idx for it in outputs if it.output_type.name in ("is_input", "alias_of_input")}
    if assembly.autograd is None:
        return found
    gradients = assembly.autograd.lazy_backward_info.bw_module.graph.output_node().args[0]
    return found | {part.input for part, it in zip(assembly.flat_inputs(), gradients, strict=False) if it is not None}
