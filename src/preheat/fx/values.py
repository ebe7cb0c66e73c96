"""The fake values of a graph's nodes: where they are kept, and how to read and write them."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode, is_fake, maybe_get_fake_mode
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate, map_arg
from torch.utils._pytree import tree_map_only

from preheat.fx.errors import GraphError

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# make_fx, export and AOTAutograd use the first, Dynamo the second.
KEYS = ("val", "example_value")
MISSING: Any = object()


def recorded(node: Node) -> Any:
    """Returns the value in a node's metadata, or MISSING."""
    meta = node.meta
    return meta["val"] if "val" in meta else meta.get("example_value", MISSING)


def attribute(module: Any, path: str) -> Any:
    return functools.reduce(getattr, path.split("."), module)


def known(node: Node, module: GraphModule | None) -> Any:
    """Returns a node's value as ``recorded`` does, or the attribute itself for one that has no fake tensor."""
    value = recorded(node)
    if node.op == "get_attr" and module is not None and not isinstance(value, torch.Tensor):
        with contextlib.suppress(AttributeError):
            return attribute(module, node.target)
    return value


def fake_arguments(node: Node) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Returns a node's arguments and keywords, with each node among them replaced by its fake value.

    An attribute with no fake value, such as a subgraph, is given as it is.
    """

    def value_of(source: Node) -> Any:
        value = known(source, node.graph.owning_module)
        if value is MISSING:
            raise GraphError(f"{source.name}, an argument of {node.name}, has no fake value")
        return value

    return tuple(map_arg(node.args, value_of)), dict(map_arg(node.kwargs, value_of))


def leaves(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [leaf for each in value for leaf in leaves(each)]
    return leaves(list(value.values())) if isinstance(value, dict) else [value]


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [each for each in leaves(value) if isinstance(each, torch.Tensor)]


def aliases(value: Any) -> Any:
    """Returns a value with each tensor replaced by an alias, so that a call such as ``t_()`` changes no metadata."""

    def twin(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor) or torch._C._functorch.is_functorch_wrapped_tensor(leaf):
            return leaf
        return leaf.detach()

    return map_aggregate(value, twin)


def module_of(graph: Any) -> GraphModule:
    """Returns a graph module as it is, or that of an exported program. Raises for anything else."""
    module = graph if isinstance(graph, GraphModule) else getattr(graph, "graph_module", None)
    if not isinstance(module, GraphModule):
        raise GraphError(f"expected a torch.fx.GraphModule, not {type(graph).__name__}: trace or export it first")
    return module


def mode_of(module: GraphModule) -> FakeTensorMode | None:
    """Returns the mode that a graph's fake tensors belong to."""
    for node in module.graph.nodes:
        for tensor in tensors_in(recorded(node)):
            if (mode := maybe_get_fake_mode(tensor)) is not None:
                return mode
    return None


def new_mode() -> FakeTensorMode:
    from torch.fx.experimental.symbolic_shapes import ShapeEnv  # It brings sympy, which eager counting does without.

    return FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)


def faked(value: Any, mode: FakeTensorMode) -> Any:
    """Returns a value with its real tensors made fake."""
    if not any(not is_fake(each) for each in tensors_in(value)):
        return value
    return tree_map_only(
        torch.Tensor, lambda it: it if is_fake(it) else mode.from_tensor(it, static_shapes=True), value
    )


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
