"""Compares fake values. Nothing here adds a guard: what cannot be proved equal counts as different."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

import torch
from torch._C import _functorch
from torch.fx import GraphModule
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from preheat.fx.values import SYMBOLIC, tensors_in


def alike(new: Any, old: Any) -> bool:
    """Returns whether two values agree in structure, numbers, shapes, strides, dtypes and devices.

    Subclasses must also agree in type and context, such as a DTensor's placements. Storage may differ.
    """
    if new is old:
        return True
    if isinstance(new, torch.Tensor) and isinstance(old, torch.Tensor):
        return _tensors_alike(new, old)
    if isinstance(new, list | tuple) and isinstance(old, list | tuple):
        return len(new) == len(old) and all(map(alike, new, old))
    if isinstance(new, dict) and isinstance(old, dict):
        return list(new) == list(old) and all(map(alike, new.values(), old.values()))
    if isinstance(new, slice) and isinstance(old, slice):
        return alike((new.start, new.stop, new.step), (old.start, old.stop, old.step))
    if isinstance(new, SYMBOLIC) or isinstance(old, SYMBOLIC):
        return _symbols_alike(new, old)
    return type(new) is type(old) and not isinstance(new, GraphModule) and (new == old) is True


def _symbols_alike(new: Any, old: Any) -> bool:
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # Loaded by whoever made the symbol.

    for kind in ((bool, torch.SymBool), (int, torch.SymInt), (float, torch.SymFloat)):
        if isinstance(new, kind) or isinstance(old, kind):
            if not (isinstance(new, kind) and isinstance(old, kind)):
                return False
            return str(new) == str(old) or bool(statically_known_true(new == old))
    return False


def _tensors_alike(new: torch.Tensor, old: torch.Tensor) -> bool:
    # What torch.func.grad wrapped is of no use once that call has ended.
    if _functorch.is_dead_tensor_wrapper(old) or _kind(new) != _kind(old) or not alike(new.shape, old.shape):
        return False
    if _functorch.is_functorch_wrapped_tensor(new):
        return alike(_inner(new), _inner(old))
    if new.layout == torch.strided and not alike(new.stride(), old.stride()):
        return False
    # The context comes last: it may compare sizes with ==, which adds no guard once they are known to be equal.
    return not is_traceable_wrapper_subclass(new) or (
        alike(_inner(new), _inner(old)) and alike(new.__tensor_flatten__(), old.__tensor_flatten__())
    )


def _kind(tensor: torch.Tensor) -> tuple[Any, ...]:
    batch_axis = _functorch.maybe_get_bdim(tensor)
    wrapper = type(tensor) if is_traceable_wrapper_subclass(tensor) else _functorch.is_functorch_wrapped_tensor(tensor)
    return wrapper, tensor.dtype, tensor.device, tensor.layout, tensor.is_conj(), tensor.is_neg(), batch_axis


def _inner(tensor: torch.Tensor) -> list[Any] | None:
    """Returns the tensors inside a wrapper, such as vmap's or a DTensor, or None for a plain tensor."""
    if _functorch.is_functorch_wrapped_tensor(tensor):
        return [_functorch.get_unwrapped(tensor)]
    if is_traceable_wrapper_subclass(tensor):
        return [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    return None


def _stored(value: Any) -> list[torch.Tensor]:
    found = []
    for tensor in tensors_in(value):
        if (inner := _inner(tensor)) is not None:
            found += _stored(inner)
        elif tensor.layout == torch.strided:
            found.append(tensor)
    return found


def storages(value: Any) -> list[int]:
    """Returns the addresses of a value's storages. They are valid for as long as ``value`` is kept."""
    return [each.untyped_storage()._cdata for each in _stored(value)]


def interchangeable(new: Any, old: Any, borrowed: Container[int], owned: Container[int]) -> bool:
    """Returns whether a node can keep its ``old`` value.

    Every run allocates anew, so storage that is not ``borrowed`` from an input matches any that the node ``owned``.
    """
    if not alike(new, old):
        return False
    if not alike(*([each.storage_offset() for each in _stored(value)] for value in (new, old))):
        return False
    pairs = set(zip(storages(new), storages(old), strict=True))
    is_one_to_one = len(pairs) == len({now for now, _ in pairs}) == len({then for _, then in pairs})
    return is_one_to_one and all(now == then or (now not in borrowed and then in owned) for now, then in pairs)
