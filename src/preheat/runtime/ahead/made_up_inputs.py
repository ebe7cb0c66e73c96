"""Makes the arguments of one call into those of a call with another signature."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from preheat.profile.histogram import Shape, Signature
from preheat.profile.lattice import contiguous_strides
from preheat.runtime.observe import signatures
from preheat.runtime.observe.signatures import Parameters


def _repeated(tensor: torch.Tensor, sizes: Sequence[int]) -> torch.Tensor:
    """Returns the tensor's values, cut or repeated to these sizes, so that token ids and indices stay valid."""
    if not tensor.numel():
        return tensor.new_zeros(sizes)
    if tensor.dim() != len(sizes):
        return _repeated(tensor.reshape(-1), [torch.Size(sizes).numel()]).reshape(sizes)
    for dim, size in enumerate(sizes):
        tensor = tensor.index_select(dim, torch.arange(size, device=tensor.device) % tensor.size(dim))
    return tensor


def _resized_tensor(tensor: torch.Tensor, shape: Shape) -> torch.Tensor:
    sizes, strides = shape.sizes, shape.strides or contiguous_strides(shape.sizes)
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        fresh = torch.empty_strided(sizes, strides, dtype=tensor.dtype, device=tensor.device)
        # An expanded dimension holds one value.
        distinct = [min(size, 1) if stride == 0 else size for size, stride in zip(sizes, strides, strict=True)]
        fresh.as_strided(distinct, strides).copy_(_repeated(tensor.detach(), distinct))
        if type(tensor) is not torch.Tensor:
            fresh = fresh.as_subclass(type(tensor))
    if tensor.requires_grad:
        fresh = fresh.requires_grad_() if tensor.is_leaf else fresh.requires_grad_().clone()
    # mark_dynamic and its like are attributes.
    vars(fresh).update(vars(tensor))
    return fresh


def _is_container(value: Any) -> bool:
    return signatures.container_type(value) is not None or type(value) is set


class _Resizer:
    def __init__(self, signature: Signature) -> None:
        self.wanted = dict(signature)
        # What is one object in the real call stays one.
        self.made: dict[object, Any] = {}

    def of(self, value: Any, source: str, depth: int = 0) -> Any:
        wanted = self.wanted.get(source)
        if type(value) in (int, float):
            return value if wanted is None or isinstance(wanted, Shape) else wanted
        if signatures.has_sizes(value):
            own = Shape(tuple(value.shape), value.stride())
            shape = wanted if isinstance(wanted, Shape) else own
            if isinstance(value, torch.nn.Parameter) and shape.sizes == own.sizes:
                return value
            if (id(value), shape) not in self.made:
                self.made[id(value), shape] = _resized_tensor(value, shape)
            return self.made[id(value), shape]
        if depth >= signatures.MAX_DEPTH:
            return value
        if issubclass(type(value), tuple):
            items = [self.of(child.value, child.source(source), depth + 1) for child in signatures.children(value)]
            return getattr(type(value), "_make", type(value))(items)
        return self.made[id(value)] if id(value) in self.made else self._copy(value, source, depth)

    def _copy(self, value: Any, source: str, depth: int) -> Any:
        """Returns a container or data object as a copy with resized contents, and any other value as it is.

        It is copied since the call may change what it is given, as it does a key-value cache.
        """
        is_data = _is_container(value) or any(
            _is_container(it.value) or signatures.has_sizes(it.value) or signatures.attributes(it.value)
            for it in signatures.children(value)
        )
        # An object with __del__ is not copied: the copy's would release what the original still uses.
        if not is_data or hasattr(type(value), "__del__"):
            return value
        try:
            fresh = self.made[id(value)] = copy.copy(value)
        except Exception:  # An object may refuse in any way. It is then used as it is.
            return value
        for child in signatures.children(value) if fresh is not value else ():
            item = self.of(child.value, child.source(source), depth + 1)
            if item is not child.value:
                (vars(fresh) if child.is_attribute else fresh)[child.key] = item
        return fresh


def resized(
    parameters: Parameters, args: Sequence[Any], kwargs: Mapping[str, Any], signature: Signature
) -> tuple[list[Any], dict[str, Any]]:
    """Returns copies of the arguments, with the signature's sizes and numbers."""
    resizer = _Resizer(signature)
    new_args = [resizer.of(value, parameters.source(index)) for index, value in enumerate(args)]
    new_kwargs = {name: resizer.of(value, parameters.source(name)) for name, value in kwargs.items()}
    for name, default in parameters.left_out(args, kwargs).items():
        if (value := resizer.of(default, parameters.source(name))) != default:
            new_kwargs[name] = value
    return new_args, new_kwargs
