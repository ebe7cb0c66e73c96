"""What a whole graph gets right, and pieces that only hand tensors to each other would not."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch.fx import Node

from preheat.record.regions.pieces import Indivisible, Whole, name_of_call, storage_of, value_of

# Dynamo's example of a tensor shows it as the last of these has left it.
_CHANGES_OF_LAYOUT = frozenset(
    f"{name}_"
    for name in ("squeeze", "unsqueeze", "t", "transpose", "swapaxes", "swapdims", "as_strided", "resize", "resize_as")
) | {"set_", "detach_", "requires_grad_"}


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
    names = set(map(name_of_call, whole.body))
    if changes := names & _CHANGES_OF_LAYOUT:
        raise Indivisible(f"it calls {min(changes)}")
    tensors = [node for node in taken if storage_of(node) is not None]
    if any(value_of(node).is_conj() or value_of(node).is_neg() for node in tensors):
        raise Indivisible("a piece would take a conjugate view")
    handed_on = [value_of(node) for node in tensors if node not in whole.inputs]
    if any(name.startswith("as_strided") for name in names) and any(it._is_view() for it in handed_on):
        raise Indivisible("as_strided could read a view that another piece has made")
    if whole.has_grad:
        # Its piece would be given zeros for that gradient. They would turn None into 0, and 0 times infinity into NaN.
        reached = _edges_reached_from(map(value_of, outputs))
        if any(
            it.requires_grad and (it.grad_fn is None or (it.grad_fn, it.output_nr) not in reached) for it in handed_on
        ):
            raise Indivisible("a piece would hand on a tensor that requires a gradient and gets none")
