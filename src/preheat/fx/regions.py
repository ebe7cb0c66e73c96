"""Calls that Dynamo puts in a graph to switch a mode on or off: autocast, no_grad, vmap and the like.

What a node computes depends on those before it, so they are played in order whenever any node is run.
"""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

_SWITCHES = frozenset(
    {
        *("_set_grad_enabled", "_set_fwd_grad_enabled", "_enter_inference_mode", "_exit_inference_mode"),
        *("_enter_autocast", "_exit_autocast", "autocast_increment_nesting", "autocast_decrement_nesting"),
        *("set_autocast_enabled", "set_autocast_dtype", "set_autocast_cache_enabled"),
        *(f"_{kind}_{step}_nesting" for kind in ("vmap", "grad", "jvp") for step in ("increment", "decrement")),
        *("_enter_dual_level", "_exit_dual_level", "push_dynamic_layer_stack", "pop_dynamic_layer_stack"),
        *("set_inplace_requires_grad_allowed", "_saved_tensors_hooks_disable", "_saved_tensors_hooks_enable"),
        *("_sdpa_kernel", "_backend_from_string", "_set_deterministic_algorithms"),
    }
)
# These change no shape, stride or dtype, so they are not played. The first would be seen by every thread.
_INERT = ("_set_deterministic_algorithms", "autocast_increment_nesting", "autocast_decrement_nesting")
_DEVICES = ("cpu", "cuda")


def is_switch(node: Node) -> bool:
    return node.op == "call_function" and getattr(node.target, "__name__", None) in _SWITCHES


def differentiates(switch: Node) -> bool:
    return switch.target.__name__ in ("_grad_increment_nesting", "_jvp_increment_nesting", "_enter_dual_level")


class ModeSwitches(contextlib.ExitStack):
    """Plays a graph's switches, given in order, and leaves the thread's modes as it found them."""

    def __init__(self, switches: Iterable[Node], value_of: Callable[[Node], Any]) -> None:
        super().__init__()
        self._value_of = value_of
        self._ahead = deque(switches)
        self._results: dict[Node, Any] = {}

    def reach(self, node: Node) -> None:
        """Plays the switches up to and including ``node``."""
        while self._ahead and self._ahead[0] <= node:
            if not self._results:
                self._plan_return()
            self._play_next()

    def _value(self, node: Node) -> Any:
        return self._results[node] if node in self._results else self._value_of(node)

    def _play_next(self) -> None:
        node = self._ahead.popleft()
        args, kwargs = map_arg((node.args, node.kwargs), self._value)
        self._results[node] = None if node.target.__name__ in _INERT else node.target(*args, **kwargs)

    def _plan_return(self) -> None:
        # A program may call these setters directly, and never switch back. Dynamo closes all other modes in the graph.
        functorch = torch._C._functorch
        self.callback(torch._C._set_grad_enabled, torch.is_grad_enabled())
        self.callback(torch._C._set_fwd_grad_enabled, torch._C._is_fwd_grad_enabled())
        self.callback(functorch.set_inplace_requires_grad_allowed, functorch.get_inplace_requires_grad_allowed())
        self.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        setters = (node for node in self._ahead if node.target.__name__.startswith("set_autocast_"))
        for device in {*_DEVICES, *(each for node in setters for each in node.args if isinstance(each, str))}:
            self.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
            self.callback(torch.set_autocast_dtype, device, torch.get_autocast_dtype(device))
        self.callback(self._play_rest)

    def _play_rest(self) -> None:
        while self._ahead:
            self._play_next()
