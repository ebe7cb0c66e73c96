"""Joins a stored forward and backward into one node of autograd's graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from preheat.compat import evaluator, version
from preheat.entry.program import Backward, Layout
from preheat.replay.devices.base import Boxed


class _Hidden:
    """Carries a tensor past autograd, which would otherwise make it an output of the node."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor


def _laid_out(gradient: Any, layout: Layout) -> Any:
    if not isinstance(gradient, torch.Tensor):
        return gradient
    if type(gradient) is not torch.Tensor and hasattr(gradient, "__coerce_same_metadata_as_tangent__"):
        gradient = gradient.__coerce_same_metadata_as_tangent__(None, torch.Tensor)
    if type(gradient) is not torch.Tensor or gradient.layout is not torch.strided:
        raise RuntimeError(f"a compiled backward needs plain dense gradients, and got a {type(gradient).__name__}")
    if layout.memory_format:
        return gradient.contiguous(memory_format=getattr(torch, layout.memory_format))
    if gradient.shape == layout.sizes and gradient.stride() == layout.strides:
        return gradient
    return gradient.new_empty_strided(layout.sizes, layout.strides).copy_(gradient)


class _NoSecondDerivative(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, compute: Callable[[], Any], *tracked: Any) -> Any:
        return compute()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise RuntimeError("torch.compile with aot_autograd does not currently support double backward")


def _check_backward_is_allowed(plan: Backward) -> None:
    if torch._C._functorch.peek_interpreter_stack() is not None:
        raise RuntimeError("a compiled backward cannot run inside vmap, grad or vjp; compile the whole transform")
    if not plan.deterministic and torch.are_deterministic_algorithms_enabled():
        raise RuntimeError("this backward was compiled before torch.use_deterministic_algorithms(True) was set")
    if plan.mutates_inputs and torch.is_grad_enabled():
        raise RuntimeError("a compiled backward that changes its inputs cannot run with create_graph=True")


def differentiable(forward: Boxed, backward: Boxed, plan: Backward) -> Boxed:
    saved_inputs = frozenset(plan.saved_inputs)
    checked, unchecked, sizes = (slice(*span) for span in (plan.saved, plan.saved_unchecked, plan.saved_sizes))

    def for_saving(tensors: Sequence[Any], first: int) -> list[torch.Tensor]:
        # A saved view would keep its base's history alive, in a cycle through this node.
        return [it.detach() if it._is_view() and i not in saved_inputs else it for i, it in enumerate(tensors, first)]

    class CompiledFunction(torch.autograd.Function):  # type: ignore[misc]
        boxed_grads_call = True

        @staticmethod
        def forward(ctx: Any, *inputs: Any) -> tuple[Any, ...]:
            results = forward(list(inputs))
            ctx.save_for_backward(*for_saving(results[checked], 0))
            ctx.unchecked = for_saving(results[unchecked], len(results[checked]))
            ctx.sizes = results[sizes]
            returned = list(results[: plan.returned])
            for i in plan.unsafe_views:
                returned[i] = torch.ops.aten._unsafe_view(returned[i], returned[i].shape)
            for i in plan.hidden:
                returned[i] = _Hidden(returned[i])
            constant = (returned[i] for i in plan.non_differentiable)
            ctx.mark_non_differentiable(*(each for each in constant if isinstance(each, torch.Tensor)))
            ctx._materialize_non_diff_grads = False
            return tuple(returned)

        @staticmethod
        def backward(ctx: Any, *given: Any) -> Any:
            gradients = given[0] if version.BOXES_GRADIENTS else list(given)
            with evaluator.frames_unwatched():
                _check_backward_is_allowed(plan)
                inputs = [*ctx.sizes, *ctx.saved_tensors, *ctx.unchecked]
                inputs += [_laid_out(gradients[i], layout) for i, layout in plan.tangents] + [None] * plan.tokens
                gradients.clear()

                def compute() -> tuple[Any, ...]:
                    ctx.maybe_clear_saved_tensors()
                    results = backward(inputs)
                    return tuple(results[: len(results) - plan.tokens])

                if torch.is_grad_enabled():
                    return _NoSecondDerivative.apply(compute, torch.empty(0, requires_grad=True), *inputs)
                return compute()

    def run(inputs: list[Any]) -> Sequence[Any]:
        for index in plan.detached_inputs:
            if isinstance(inputs[index], torch.Tensor):
                inputs[index] = inputs[index].detach()
        with torch.autograd._force_original_view_tracking(True), torch.enable_grad():
            results = CompiledFunction.apply(*inputs)
        return [each.tensor if type(each) is _Hidden else each for each in results] if plan.hidden else results

    return run
