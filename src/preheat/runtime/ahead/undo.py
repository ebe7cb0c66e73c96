"""Puts back what made-up calls are likely to change."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from preheat.replay.devices import machine


def _of_type(objects: Sequence[Any], kind: type) -> list[Any]:
    return list({id(each): each for each in objects if issubclass(type(each), kind)}.values())


def _refill(table: dict[str, Any], content: dict[str, Any]) -> None:
    for name in table.keys() - content.keys():
        del table[name]
    table.update(content)


def _rewrite(tensor: torch.Tensor, content: torch.Tensor) -> None:
    if tensor.shape == content.shape and not torch.equal(tensor, content):
        with torch.inference_mode():
            tensor.data.copy_(content)


@contextlib.contextmanager
def undone(objects: Sequence[Any]) -> Iterator[None]:
    """Restores, after the block, random generators, gradients, and the attributes and buffers of the given modules."""
    modules = _of_type([it for root in _of_type(objects, torch.nn.Module) for it in root.modules()], torch.nn.Module)
    given = _of_type(objects, torch.nn.Parameter)
    buffers = [it for module in modules for it in module._buffers.values() if type(it) is torch.Tensor]
    weights = _of_type([*given, *(it for module in modules for it in module._parameters.values())], torch.nn.Parameter)
    with contextlib.ExitStack() as undo:
        undo.enter_context(machine.generators_restored())
        undo.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy.random"):
            undo.callback(numpy.set_state, numpy.get_state())
        for generator in _of_type(objects, torch.Generator):
            undo.callback(generator.set_state, generator.get_state())
        # Together, since an attribute may say what a buffer holds. A lazy module is set up for good.
        settled = [module for module in modules if "_initialize_hook" not in vars(module)]
        for table in (each for module in settled for each in (vars(module), module._buffers)):
            undo.callback(_refill, table, dict(table))
        for tensor in (*buffers, *given):
            if tensor.layout is torch.strided and not tensor.is_meta:
                undo.callback(_rewrite, tensor, tensor.detach().clone())
        for weight in weights:
            if weight.requires_grad:
                undo.callback(setattr, weight, "grad", weight.grad)
                weight.grad = None
        yield
