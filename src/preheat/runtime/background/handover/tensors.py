"""Copies tensors without their values. Only small ones on the CPU keep those, since Dynamo reads a scalar's.

Any other tensor lies at addresses that cannot be read. It takes no memory, and a compile that did read it would end the
worker, and so could not build made-up values into an entry.
"""

from __future__ import annotations

import ctypes
import mmap
import os
from typing import Any

import torch

from preheat.replay.identity.outline import attributes
from preheat.runtime.background.handover import rebuild

# In bytes. A pipe holds at least this much.
SMALL = 4096
_PROT_NONE = 0


def reduce_storage(storage: torch.UntypedStorage) -> tuple[Any, ...]:
    size, address = storage.nbytes(), storage.data_ptr()
    values = _bytes_at(address, size) if storage.device.type == "cpu" and size <= SMALL else None
    return new_storage, (storage.device, size, address % mmap.PAGESIZE, values)


def _bytes_at(address: int, size: int) -> bytes | None:
    """Reads memory by way of the kernel, which fails cleanly where a fork lacks the page. It lacks pinned ones."""
    source, sink = os.pipe()
    try:
        return os.read(source, size) if size and os.write(sink, (ctypes.c_char * size).from_address(address)) else b""
    except OSError:
        return None
    finally:
        os.close(source)
        os.close(sink)


def new_storage(device: torch.device, size: int, misalignment: int, values: bytes | None) -> Any:
    if device.type == "meta" or not size:
        return torch.UntypedStorage(size, device=device)
    reserve = ctypes.CDLL(None).mmap
    reserve.restype, reserve.argtypes = ctypes.c_ssize_t, [ctypes.c_ssize_t] * 6
    access = mmap.PROT_READ | mmap.PROT_WRITE if values else _PROT_NONE
    if (start := reserve(0, misalignment + size, access, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)) == -1:
        raise MemoryError(f"no addresses are left for a tensor of {size} bytes")
    if values:
        ctypes.memmove(start + misalignment, values, size)
    return torch._C._construct_storage_from_data_pointer(start + misalignment, device, size)


def reduce_array(array: Any) -> tuple[Any, ...]:
    """Returns how to make a large NumPy array again."""
    size = array.itemsize + sum((n - 1) * abs(step) for n, step in zip(array.shape, array.strides, strict=True))
    start = sum((n - 1) * -step for n, step in zip(array.shape, array.strides, strict=True) if step < 0)
    return type(array), (array.shape, array.dtype, rebuild.Call(_unreadable, size), start, array.strides)


def _unreadable(size: int) -> Any:
    return (ctypes.c_char * size).from_address(new_storage(torch.device("cpu"), size, 0, None).data_ptr())


def reduce_tensor(tensor: torch.Tensor) -> tuple[Any, ...]:
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise TypeError("only dense tensors are handed over")
    base = tensor._base
    if torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python):
        memory = None  # A subclass that handles its own operators keeps its data in attributes.
    else:
        memory = base if base is not None and base.dtype is tensor.dtype else tensor.untyped_storage()
    layout = (tuple(tensor.shape), tensor.stride(), tensor.storage_offset())
    traits = (tensor.requires_grad, tensor.is_leaf, tensor.is_inference())
    has_grad = tensor.is_leaf or tensor.retains_grad
    state = (
        attributes(tensor),
        tensor.grad if has_grad else None,
        tensor.retains_grad,
        tensor.is_conj(),
        tensor.is_neg(),
    )
    return new_tensor, (type(tensor), memory, tensor.dtype, tensor.device, layout, *traits), state, None, None, fill


class _Computed(torch.autograd.Function):  # type: ignore[misc]
    """Gives a tensor a history, and runs no kernel."""

    @staticmethod
    def forward(context: Any, leaf: torch.Tensor, results: list[torch.Tensor]) -> torch.Tensor:
        return results[0]


def new_tensor(
    kind: type,
    memory: Any,
    dtype: torch.dtype,
    device: torch.device,
    layout: tuple[Any, Any, int],
    requires_grad: bool,
    is_leaf: bool,
    is_inference: bool,
) -> torch.Tensor:
    sizes, strides, offset = layout
    with torch._C.DisableTorchFunction(), torch.inference_mode(is_inference), torch.set_grad_enabled(not is_leaf):
        if memory is None:
            tensor = torch.Tensor._make_wrapper_subclass(kind, *layout, dtype=dtype, device=device)
        elif isinstance(memory, torch.Tensor):
            tensor = torch.as_strided(memory, *layout)
        else:
            tensor = torch.empty(0, dtype=dtype, device=device).set_(memory, offset, sizes, strides)
        if not is_leaf and tensor.is_leaf:
            tensor = _Computed.apply(torch.empty(0, requires_grad=True), [tensor])
        elif requires_grad != tensor.requires_grad:
            tensor.requires_grad_(requires_grad)
    tensor.__class__ = kind
    return tensor


def fill(tensor: torch.Tensor, state: tuple[Any, ...]) -> None:
    own, grad, retains_grad, is_conjugated, is_negated = state
    rebuild.fill(tensor, (own, None))
    with torch._C.DisableTorchFunction():
        torch._C._set_conj(tensor, is_conjugated)
        torch._C._set_neg(tensor, is_negated)
        if retains_grad:
            tensor.retain_grad()
        if grad is not None:
            tensor.grad = grad
