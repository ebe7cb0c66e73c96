"""Follows the modes that a graph switches, so that a piece can begin and end in those that the graph began in."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from preheat.fx.regions import is_switch

_OPENS = ("_increment_nesting", "_enter_inference_mode", "_enter_dual_level", "pop_dynamic_layer_stack")
_CLOSES = ("_decrement_nesting", "_exit_inference_mode", "_exit_dual_level", "push_dynamic_layer_stack")
# Dynamo undoes each of these by another call, so the last one in a graph gives the state that the graph began in.
_SETTERS = ("_sdpa_kernel", "_saved_tensors_hooks")


class Modes(NamedTuple):
    """The modes at one place in a graph."""

    grad: bool
    # The nodes that have entered autocast, outermost first.
    autocasts: tuple[Node, ...] = ()
    # False within any other mode, which a piece could not take up again.
    can_cut: bool = True


@contextlib.contextmanager
def restored() -> Iterator[None]:
    """Undoes what the block does to grad mode and autocast. A compile that fails may be inside either."""
    with contextlib.ExitStack() as stack:
        stack.callback(torch._C._set_grad_enabled, torch.is_grad_enabled())
        for device in ("cpu", "cuda"):
            stack.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
            stack.callback(torch.set_autocast_dtype, device, torch.get_autocast_dtype(device))
        yield


def _setting(switch: Node) -> tuple[str, str] | None:
    """Returns which of ``_SETTERS`` a node is, and what it sets."""
    name = switch.target.__name__
    value = repr((name, map_arg((switch.args, switch.kwargs), lambda node: node.args)))
    return next(((each, value) for each in _SETTERS if name.startswith(each)), None)


def before_each(graph: Graph) -> dict[Node, Modes]:
    """Returns the modes in which each node is reached."""
    found, now = {}, Modes(torch.is_grad_enabled())
    settings = {node: _setting(node) for node in graph.nodes if is_switch(node)}
    at_first, changed = dict(filter(None, settings.values())), dict[str, bool]()
    depth, is_lost = 0, False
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
        elif setting := settings[node]:
            changed[setting[0]] = setting[1] != at_first[setting[0]]
        else:
            step = name.endswith(_OPENS) - name.endswith(_CLOSES)
            depth += step
            # A setter that the program has called itself may never be undone.
            is_lost |= not step and name != "_backend_from_string" and not depth
        now = now._replace(can_cut=not (depth or any(changed.values()) or is_lost))
    return found
