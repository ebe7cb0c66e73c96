"""How much of its storage a tensor covers."""

from __future__ import annotations

import torch


def extent(tensor: torch.Tensor) -> int:
    """Returns the number of elements from a strided tensor's first in memory to its last, gaps included."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return last + 1 if tensor.numel() else 0
