"""Tensors that wrap other tensors, by torch's protocol of ``__tensor_flatten__`` and ``__tensor_unflatten__``.

Such a *wrapper* consists of its inner tensors and a *context*, which holds all else that it takes to build it again.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

_PLAIN = frozenset({torch.Tensor, torch.nn.Parameter})


def is_wrapper(value: Any) -> bool:
    kind = type(value)
    return issubclass(kind, torch.Tensor) and kind not in _PLAIN and is_traceable_wrapper_subclass(value)


def context_of(wrapper: Any) -> Any:
    return wrapper.__tensor_flatten__()[1]


def parts_of(wrapper: Any) -> dict[str, Any]:
    """Returns the inner tensors by name. A DTensor lists its mesh with them."""
    return {name: getattr(wrapper, name) for name in wrapper.__tensor_flatten__()[0]}


def unwrapped(values: Collection[Any]) -> Collection[torch.Tensor]:
    """Returns the tensors among the values, with each wrapper replaced by its inner tensors at any depth."""
    if _PLAIN.issuperset(map(type, values)):
        return values
    found: list[torch.Tensor] = []
    for each in values:
        if is_wrapper(each):
            found += unwrapped(parts_of(each).values())
        elif isinstance(each, torch.Tensor):
            found.append(each)
    return found


def rebuilt(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Returns a tensor like ``value``, with ``change`` applied to each plain tensor that it consists of."""
    if not is_wrapper(value):
        return change(value) if isinstance(value, torch.Tensor) else value
    parts = {name: rebuilt(part, change) for name, part in parts_of(value).items()}
    return type(value).__tensor_unflatten__(parts, context_of(value), value.size(), value.stride())


def context_test(wrapper: Any) -> Callable[[Any], bool]:
    """Returns a test of whether another wrapper has the context that this one has now, as Dynamo would judge it."""
    expected = copy.deepcopy(context_of(wrapper))
    if (compare := getattr(type(wrapper), "__metadata_guard__", None)) is not None:
        return lambda other: bool(compare(expected, context_of(other)))
    return lambda other: bool(context_of(other) == expected)
