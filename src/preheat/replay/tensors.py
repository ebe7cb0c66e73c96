"""Where a tensor is: on which device, and on how much of its storage."""

from __future__ import annotations

import torch

# In bytes. Inductor's kernels for GPUs may assume that an input starts at a multiple of this.
GPU_ALIGNMENT = 16


def extent(tensor: torch.Tensor) -> int:
    """Returns the number of elements from a strided tensor's first in memory to its last, gaps included."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return last + 1 if tensor.numel() else 0


def copy_with_strides(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a copy with the same strides, at the start of a storage of its own."""
    return tensor.as_strided([extent(tensor)], [1]).clone().as_strided(tensor.shape, tensor.stride())


def relative_index(gpu: int) -> int | None:
    """Returns a GPU's index as it is stored, which is None for the current one."""
    return None if gpu == torch.cuda.current_device() else gpu


def device_name(device: torch.device) -> str:
    """Returns a tensor's device as it is stored, which is "cuda" with no index for the current GPU."""
    return "cuda" if device.type == "cuda" and relative_index(device.index) is None else str(device)
