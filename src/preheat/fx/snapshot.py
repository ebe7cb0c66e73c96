"""What a node was when its metadata was last known to be right."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from preheat.fx import compare, values
from preheat.fx.inplace import is_reshaper
from preheat.fx.regions import is_switch
from preheat.fx.subgraphs import graphs_in


class Snapshot:
    """A node's call and value at one time. FX replaces arguments and never edits them, so identity shows an edit."""

    __slots__ = (
        *("args", "held", "inputs", "is_reshaper", "is_special", "is_switch", "kwargs", "op", "owned", "recorded"),
        *("region", "storages", "subgraphs", "target", "value"),
    )

    def __init__(self, node: Node, value: Any, sources: Mapping[Node, Snapshot], region: Node | None) -> None:
        self.op, self.target, self.args, self.kwargs = node.op, node.target, node._args, node._kwargs
        self.recorded = values.recorded(node)
        self.value = value
        self.region = region
        self.inputs: dict[Node, Any] = {source: each.value for source, each in sources.items()}
        self.storages = compare.storages(value)
        # What the node allocated, as opposed to what it took from an input.
        self.owned = set(self.storages).difference(*(each.storages for each in sources.values()))
        # For each subgraph that it calls, the revision of the outputs that ``value`` was made from.
        self.subgraphs = dict.fromkeys(graphs_in(self.inputs) if node.op == "call_function" else (), 0)
        self.held = held_by(node)
        self.is_switch = is_switch(node)
        self.is_reshaper = is_reshaper(node)
        self.is_special = self.is_switch or self.is_reshaper or bool(self.subgraphs) or self.held is not None

    def is_call_like(self, node: Node, args: Any, kwargs: Any) -> bool:
        """Returns whether the node is still this call, on arguments that differ at most in where they are stored."""
        before = map_arg((self.args, self.kwargs), self.inputs.get)
        return bool(node.target == self.target) and compare.alike((args, kwargs), before)


def held_by(node: Node) -> Any:
    """Describes the attribute or layer that a node names, which a pass can change without touching the node."""
    if node.op not in ("get_attr", "call_module"):
        return None
    try:
        held = values.attribute(node.graph.owning_module, node.target)
    except AttributeError:
        return ()
    tensors, settings = [held] if isinstance(held, torch.Tensor) else [], []
    if isinstance(held, torch.nn.Module) and not (node.op == "get_attr" and isinstance(held, GraphModule)):
        tensors = [*held.parameters(), *held.buffers()]
        settings = [(type(each), each.training, each.extra_repr()) for each in held.modules()]
    layouts = [
        (each.shape, each.layout == torch.strided and each.stride(), each.dtype, each.device) for each in tensors
    ]
    # Holding the object keeps its address from being used again. It is compared only if the addresses are equal.
    return id(held), settings, str(layouts), held
