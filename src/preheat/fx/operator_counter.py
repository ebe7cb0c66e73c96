"""Counts a call that has no formula of its own, such as ``x @ w`` or a module, by the operators that it runs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from preheat.fx.cost import Cost
from preheat.fx.operators import has_formula, name_of, operator_bytes, operator_flops
from preheat.fx.values import tensors_in


def cost_of_call(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> Cost:
    flops = operator_flops(target, args, kwargs)
    moved = operator_bytes(target, args, kwargs, result)
    return Cost(0, moved, (label(target),)) if flops is None else Cost(flops, moved)


def label(target: Any) -> str:
    return name_of(target) or getattr(getattr(target, "func", target), "__name__", None) or str(target)


def is_composite(operator: OpOverload) -> bool:
    return (
        bool(operator._can_decompose())
        and operator.namespace != "prim"
        and not operator.name().startswith("aten::sym_")
    )


def hides_axes(args: Any) -> bool:
    """Returns whether any tensor is wrapped, as by vmap, which hides an axis from all but the operators below it."""
    return any(map(torch._C._functorch.is_functorch_wrapped_tensor, tensors_in(args)))


class OperatorCounter:
    def __init__(self) -> None:
        self.costs: list[Cost] = []
        self.inside = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with _Functions(self), _Operators(self):
            yield

    def count(self, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        self.inside = True
        try:
            result = target(*args, **kwargs)
            self.costs.append(cost_of_call(target, args, kwargs, result))
        finally:
            self.inside = False
        return result


class _Functions(TorchFunctionMode):  # type: ignore[misc]
    """Sees attention and recurrent layers whole, before torch picks a kernel or unrolls them."""

    def __init__(self, counter: OperatorCounter) -> None:
        super().__init__()
        self.counter = counter

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if not self.counter.inside and has_formula(function) and not hides_axes(args):
            return self.counter.count(function, args, kwargs or {})
        return function(*args, **kwargs or {})


class _Operators(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self, counter: OperatorCounter) -> None:
        super().__init__()
        self.counter = counter

    def __torch_dispatch__(self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.counter.inside or getattr(operator, "namespace", None) == "prim":
            return operator(*args, **kwargs)
        # In inference mode, composite operators arrive whole.
        if isinstance(operator, OpOverload) and is_composite(operator) and not has_formula(operator):
            with self:
                return operator.decompose(*args, **kwargs)
        return self.counter.count(operator, args, kwargs)
