"""Runs one node on fake tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import GraphModule, Node

from preheat.fx.inplace import is_in_place, is_reshaper
from preheat.fx.values import aliases, attribute, faked, tensors_in


@contextlib.contextmanager
def faking(mode: FakeTensorMode) -> Iterator[None]:
    # A function in a graph may use a real constant of its own.
    allowed, mode.allow_non_fake_inputs = mode.allow_non_fake_inputs, True
    try:
        with mode, enable_python_dispatcher():
            yield
    finally:
        mode.allow_non_fake_inputs = allowed


def call(node: Node, module: GraphModule, args: Sequence[Any], kwargs: Mapping[str, Any], mode: FakeTensorMode) -> Any:
    """Runs one call node. ``faking(mode)`` must be in force."""
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return _call_higher_order(node.target, args, kwargs, mode)
    if node.op == "call_function":
        return node.target(*args, **kwargs)
    if node.op == "call_method":
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    # Fake stand-ins, so that a layer in training leaves its real statistics alone.
    layer = attribute(module, node.target)
    state = faked({**dict(layer.named_parameters()), **dict(layer.named_buffers())}, mode)
    return torch.func.functional_call(layer, state, tuple(args), dict(kwargs))


def _call_higher_order(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any], mode: FakeTensorMode) -> Any:
    if operator.name() == "control_deps":
        # It only orders a call of its subgraph, and torch 2.11 cannot run it.
        operator, args = args[1], args[2:]
    # torch remembers a subgraph's result and its backward by identity. It must neither use nor keep one here.
    was_enabled, mode.cache_enabled = mode.cache_enabled, False
    try:
        with torch.no_grad():
            return operator(*aliases(args), **aliases(kwargs))
    finally:
        mode.cache_enabled = was_enabled


def rerun(node: Node, module: GraphModule, args: Sequence[Any], kwargs: Mapping[str, Any], mode: FakeTensorMode) -> Any:
    """Runs a node as ``call`` does, on values that are other nodes' metadata.

    Those values must not change, and their backward cannot be run a second time.
    """
    if is_input_check(node):
        return None
    if is_gradient(node):
        return tuple(map(torch.empty_like, tensors_in(args[1] if len(args) > 1 else kwargs["inputs"])))
    if is_reshaper(node) or (is_in_place(node) and any(map(_is_trained, tensors_in(args[0])))):
        args = aliases(args)
    return call(node, module, args, kwargs, mode)


def _is_trained(tensor: torch.Tensor) -> bool:
    """Returns whether a tensor is a leaf that requires grad, or a view of one.

    Autograd refuses to change such a tensor, but the graph may have been traced with autograd off.
    """
    return bool(tensor.requires_grad and (tensor if tensor._base is None else tensor._base).is_leaf)


def is_gradient(node: Node) -> bool:
    return node.target is torch.autograd.grad or getattr(node.target, "__name__", None) == "_autograd_grad"


def is_input_check(node: Node) -> bool:
    """Returns whether a node is an exported module's check of the sizes that it was traced for."""
    return bool(node.op == "call_module" and node.target == "_guards_fn")
