"""Questions that a pass asks about one node."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Node

from preheat.compat import inductor
from preheat.fx.subgraphs import kind_of
from preheat.fx.values import attribute, known

# Inductor compiles their subgraphs apart, so what goes in and comes out is in memory.
_BOUNDARIES = ("cond", "while_loop", "while_loop_stack_output", "invoke_subgraph")


def is_realized(node: Node) -> bool:
    """Returns whether Inductor is certain to have an ATen node's result in memory, as opposed to fusing it away.

    False means that it depends on Inductor's heuristics or settings. The first call imports Inductor.
    """
    source = node
    while source.target is operator.getitem and isinstance(source.args[0], Node):
        source = source.args[0]
    if source.op in ("placeholder", "output") or _is_opaque(source):
        return True
    if source.op == "get_attr":
        # The smallest constants are written into the kernel.
        held = known(source, source.graph.owning_module)
        return isinstance(held, torch.Tensor) and isinstance(held.numel(), int) and held.numel() > 8
    return any(
        user.op == "output" or inductor.needs_realized_inputs(user.target) or _is_opaque(user) for user in node.users
    )


def _is_opaque(node: Node) -> bool:
    """Returns whether Inductor calls the operator as it is, on real tensors."""
    target = node.target
    if not isinstance(target, OpOverload):
        return kind_of(node) in _BOUNDARIES
    return inductor.falls_back_on(target)


def matches_module_function(node: Node, module_type: type, function: Callable[..., Any] | str) -> bool:
    """Returns whether ``node`` applies ``function`` to a ``module_type`` layer's result, and is its only user.

    A method is given by its name or as ``torch.Tensor.name``. A subclass does not match, since it may compute
    something else.
    """
    if node.op == "call_method":
        is_function = function == node.target or function is getattr(torch.Tensor, node.target, None)
    else:
        is_function = node.op == "call_function" and node.target == function
    source = node.args[0] if node.args else node.kwargs.get("input")
    if not (is_function and isinstance(source, Node) and source.op == "call_module" and len(source.users) == 1):
        return False
    try:
        return type(attribute(source.graph.owning_module, source.target)) is module_type
    except AttributeError:
        return False
