"""Follows the modes that a graph switches, so that a piece can begin and end in those that the graph began in."""

from __future__ import annotations

import collections
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from preheat.fx.regions import is_switch

_OPENS = ("_increment_nesting", "_enter_inference_mode", "_enter_dual_level", "pop_dynamic_layer_stack")
_CLOSES = ("_decrement_nesting", "_exit_inference_mode", "_exit_dual_level", "push_dynamic_layer_stack")
# Dynamo sets these in pairs, the second of which restores what the first has changed.
_TOGGLES = ("_sdpa_kernel", "_saved_tensors_hooks", "_set_fwd_grad_enabled", "set_inplace_requires_grad_allowed")


class Modes(NamedTuple):
    """The modes at one place in a graph."""

    grad: bool
    # The nodes that have entered autocast, outermost first.
    autocasts: tuple[Node, ...] = ()
    # False within any other mode, which a piece could not take up again.
    can_cut: bool = True


def before_each(graph: Graph) -> dict[Node, Modes]:
    """Returns the modes in which each node is reached."""
    found, now = {}, Modes(torch.is_grad_enabled())
    depth, toggled, is_lost = 0, collections.Counter[str](), False
    for node in graph.nodes:
        found[node] = now
        if not is_switch(node):
            continue
        name = node.target.__name__
        if name == "_set_grad_enabled":
            now = now._replace(grad=node.args[0])
        elif name == "_enter_autocast":
            now = now._replace(autocasts=(*now.autocasts, node))
        elif name == "_exit_autocast":
            now = now._replace(autocasts=tuple(each for each in now.autocasts if each is not node.args[0]))
        elif name.startswith(_TOGGLES):
            toggled[next(filter(name.startswith, _TOGGLES))] ^= 1
        else:
            step = name.endswith(_OPENS) - name.endswith(_CLOSES)
            depth += step
            # A setter that the program has called itself may never be undone.
            is_lost |= not step and name != "_backend_from_string" and not depth
        now = now._replace(can_cut=not (depth or toggled.total() or is_lost))
    return found
