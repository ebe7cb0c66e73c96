"""Runs the pieces of a graph that was compiled by regions."""

from __future__ import annotations

import marshal
from collections.abc import Sequence
from typing import Any

import torch

from preheat.replay.devices.base import Boxed


def _dense(tensor: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    """Returns the tensor, or a copy without gaps if Inductor has padded it. The next piece takes exact strides."""
    expected = 1
    sizes, strides = tensor.shape, tensor.stride()
    for dim in reversed(order):
        if sizes[dim] > 1 and strides[dim] != expected and tensor.numel():
            return tensor.permute(order).contiguous().permute(sorted(order, key=order.__getitem__))
        expected *= sizes[dim]
    return tensor


def _unshared(result: torch.Tensor, given: torch.Tensor) -> torch.Tensor:
    """Inductor may hand back an input for such as ``x * 1``, and one of the two is going to be changed."""
    return result.clone() if torch._C._is_alias_of(result, given) else result


def joined(code: bytes, pieces: Sequence[Boxed]) -> Boxed:
    """``code`` is as in ``JoinedProgram``."""
    scope: dict[str, Any] = {"pieces": pieces, "dense": _dense, "unshared": _unshared}
    exec(marshal.loads(code), scope)
    run: Boxed = scope["run"]
    return run
