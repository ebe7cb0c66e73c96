"""Writes fake values into a graph, in the form that its tracer used."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import GraphModule, Node

from preheat.fx.values import KEYS, MISSING, leaves


def key_of(module: GraphModule) -> str | None:
    return next((key for node in module.graph.nodes for key in KEYS if key in node.meta), None)


def belongs(node: Node, value: Any) -> bool:
    """Returns whether a tracer would record this value. It does not for an output, a subgraph or an empty result."""
    if any(each is MISSING for each in leaves(value)):
        return False
    if node.op == "get_attr":
        return isinstance(value, torch.Tensor)
    return any(key in node.meta for key in KEYS) or (node.op != "output" and value is not None)


def record(node: Node, value: Any, default_key: str) -> None:
    if node.op == "placeholder":
        # Dynamo gives a subgraph's input the very dict of the node that feeds it.
        node.meta = dict(node.meta)
    for key in [key for key in KEYS if key in node.meta] or [default_key]:
        node.meta[key] = value
    if node.meta.pop("tensor_meta", None) is not None and isinstance(value, torch.Tensor):
        from torch.fx.passes.shape_prop import _extract_tensor_metadata  # Loaded by whoever wrote the last one.

        node.meta["tensor_meta"] = _extract_tensor_metadata(value, include_contiguity=value.layout == torch.strided)


def unshared(value: Any) -> Any:
    """Returns a tensor like this one on new storage, in the fake mode that is in force."""
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided or hasattr(value, "__tensor_flatten__"):
        return value
    like = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)
    return like.requires_grad_(value.requires_grad)
