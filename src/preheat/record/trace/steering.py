"""Steers one trace: which sizes are dynamic from the start, and which sizes the kernels are tuned for.

Nothing here touches a guard, so wrong steering costs time and never an answer.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

import sympy  # type: ignore[import-untyped]
import torch
from torch._dynamo.variables import builder
from torch._inductor.sizevars import SizeVarAllocator

from preheat.compat import dynamo, patches
from preheat.compat.evaluator import Frame
from preheat.profile.histogram import Shape, Value
from preheat.profile.lattice import Seen
from preheat.record.trace import seen_sizes


@dataclass
class Steering:
    inputs: Mapping[str, Seen] = field(default_factory=dict)
    hints: Mapping[str, Value] = field(default_factory=dict)
    # The profile's name for each tensor, by id. Dynamo may reach the same tensor by another way.
    names: Mapping[int, str] = field(default_factory=dict)
    least_recompile_limit: int = 0
    # Compile for this call's sizes alone, whatever has been seen.
    static: bool = False
    # Filled while tracing: the profile's name for each of Dynamo's.
    aliases: dict[str, str] = field(default_factory=dict)
    had_effect: bool = False

    def symbol_hints(self, tracked: Any) -> dict[sympy.Symbol, int]:
        """The size to tune for, for each symbol of a trace that has one."""
        found = {}
        for each in tracked:
            hint = self.hints.get(self.aliases.get(each.source.name, each.source.name))
            pairs: Any = [(each.fake, hint)] if isinstance(hint, int) else []
            if isinstance(hint, Shape) and isinstance(each.fake, torch.Tensor) and each.fake.dim() == len(hint.sizes):
                pairs = zip(each.fake.shape, hint.sizes, strict=True)
            for size, wanted in pairs:
                if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol and size.node.hint and wanted > 1:
                    found[size.node.expr] = wanted
        return found


def _recompile_limit(least: int) -> contextlib.AbstractContextManager[Any]:
    config = torch._dynamo.config
    is_users = config.recompile_limit != config._config["recompile_limit"].default
    changes = {} if is_users or least <= config.recompile_limit else {"recompile_limit": least}
    return cast(contextlib.AbstractContextManager[Any], config.patch(changes))


@contextlib.contextmanager
def applied(steering: Steering, frame: Frame) -> Iterator[None]:
    """After a static trace, or one that fails, Dynamo's record of the frame's sizes is as it was."""
    record_tensor, process = builder.record_automatic_dynamic, builder.process_automatic_dynamic

    def recording_tensor(tx: Any, name: str, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if id(tensor) in steering.names and name not in steering.names.values():
            steering.aliases[name] = steering.names[id(tensor)]
        return record_tensor(tx, name, tensor, *args, **kwargs)

    def processing(tx: Any, name: str, entry: Any, **kwargs: Any) -> Any:
        seen = steering.inputs.get(steering.aliases.get(name, name))
        if seen is not None and torch._dynamo.config.automatic_dynamic_shapes:
            widened = copy.copy(entry)
            widened |= seen_sizes.as_dynamo(seen)
            steering.had_effect |= widened != entry
            entry = widened
        return process(tx, name, entry, **kwargs)

    state = seen_sizes.state_of(frame)
    before = {name: copy.copy(entry) for name, entry in state.items()}
    if steering.static:
        state.clear()
    finished = False
    try:
        with (
            patches.RECORD_TENSOR_SIZES.replaced(recording_tensor),
            patches.MERGE_SIZES.replaced(processing),
            _recompile_limit(steering.least_recompile_limit),
        ):
            yield
        finished = True
    finally:
        if steering.static or (steering.had_effect and not finished):
            state.clear()
            state.update(before)


@contextlib.contextmanager
def tuning_for(hints: Mapping[sympy.Symbol, int]) -> Iterator[None]:
    """Inductor asks for these estimates only where any answer gives right code."""
    estimate = SizeVarAllocator.optimization_hint
    numbers = {symbol: sympy.Integer(size) for symbol, size in hints.items()}

    def estimating(self: Any, expr: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(expr, sympy.Expr) and expr.free_symbols:
            expr = expr.xreplace(self.inv_precomputed_replacements).xreplace(self.shape_env.replacements)
            expr = expr.xreplace(numbers)
        return estimate(self, expr, *args, **kwargs)

    with contextlib.ExitStack() as stack:
        if hints:
            stack.enter_context(patches.SIZE_TO_TUNE_FOR.replaced(estimating))
            stack.enter_context(dynamo.kernel_sizes_estimated())
        yield
