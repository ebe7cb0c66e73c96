"""Turns a tensor that a graph holds into data."""

from __future__ import annotations

import ctypes
from typing import Any

import torch

from preheat.entry.program import Constant
from preheat.errors import NotLean
from preheat.replay.tensors import device_name, extent


def stored_constant(tensor: Any) -> Constant:
    if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided or tensor.is_meta:
        raise NotLean("it has a constant that is not a plain tensor")
    with torch.utils._python_dispatch._disable_current_modes():
        span = tensor.detach().resolve_conj().resolve_neg().as_strided([extent(tensor)], [1]).cpu()
        data = ctypes.string_at(span.data_ptr(), span.nbytes)
    dtype = str(tensor.dtype).removeprefix("torch.")
    return Constant(dtype, tuple(tensor.shape), tensor.stride(), data, device_name(tensor.device))
