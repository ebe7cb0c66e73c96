"""Watches Dynamo trace one frame, and keeps what it would otherwise throw away."""

from __future__ import annotations

import contextlib
import functools
import os
import types
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._dynamo.guards import CheckFunctionManager, convert_to_concrete_values
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.symbolic_convert import InstructionTranslator, is_stdlib
from torch._dynamo.variables.optimizer import OptimizerVariable

from preheat.compat import dtensor, patches
from preheat.compat.evaluator import Frame
from preheat.errors import NotReplayable
from preheat.record.account import sightings
from preheat.record.account.calls import RealCall
from preheat.record.account.sightings import Sightings
from preheat.record.containment import Containment
from preheat.record.guards.translator import Sizes
from preheat.record.trace import graph_notes
from preheat.record.trace.graph_notes import Notes


@dataclass
class Attempt:
    """One pass of Dynamo over the frame. It starts again, for one, when it meets a graph break."""

    guards: list[Any]
    ordered: list[Any]
    traced: list[types.CodeType]
    imports: dict[str, str]
    installed: dict[str, Any]
    relations: list[Any] = field(default_factory=list)
    sizes: dict[Any, Sizes] = field(default_factory=dict)
    random_calls: list[Any] = field(default_factory=list)


@dataclass
class Trace:
    # Of the latest attempt.
    sightings: Sightings | None = None
    notes: Notes = field(default_factory=Notes)
    # By the id of Dynamo's list of traced code, which each attempt has its own of, and which is kept alive here.
    attempts: dict[int, Attempt] = field(default_factory=dict)
    final: Attempt | None = None
    # Calls that created an optimizer's state: optimizer, arguments, keyword arguments.
    optimizer_setup: list[tuple[Any, list[Any], dict[str, Any]]] = field(default_factory=list)

    def real_calls(self) -> list[RealCall]:
        if self.sightings is None:
            raise NotReplayable("its trace was not watched")
        return list(self.sightings.calls.real_calls.values())


def _attempt(output: Any) -> Attempt:
    scope = output.global_scope
    return Attempt(
        guards=list(output.guards),
        ordered=list(output.guard_on_key_order),
        traced=output.traced_code,
        imports=dict(output.import_sources),
        installed={name: scope[name] for name in output.installed_globals if name in scope},
    )


def _final_attempt(output: Any) -> Attempt:
    final = _attempt(output)
    final.traced = list(final.traced)
    final.relations = list(output.aotautograd_guards)
    final.random_calls = list(output.random_calls)
    for source, layout in output.input_source_to_sizes_strides.items():
        sizes, strides = (tuple(convert_to_concrete_values(layout[part] or ())) for part in ("size", "stride"))
        final.sizes[source] = (sizes, strides)
    return final


def _current_side_effects(owner: object) -> Any:
    return InstructionTranslator.current_tx().output.side_effects


@contextlib.contextmanager
def watching(frame: Frame, containment: Containment) -> Iterator[Trace]:
    trace, globals_before = Trace(), set(frame.f_globals)
    with containment.step():
        dtensor.forget_plans()
    finish_attempt = OutputGraph.call_cleanup_hooks
    build_guards = CheckFunctionManager.__init__
    optimizer_arguments = OptimizerVariable.get_python_args

    def finishing_attempt(output: Any) -> None:
        with containment.step():
            if output.traced_code[0] is frame.f_code:
                trace.attempts[id(output.traced_code)] = _attempt(output)
        finish_attempt(output)

    def building_guards(self: Any, code: Any, output: Any, *args: Any, **kwargs: Any) -> None:
        build_guards(self, code, output, *args, **kwargs)
        with containment.step():
            if code is frame.f_code:
                trace.final = _final_attempt(output)
                # Dynamo adds the result of a constant function to the globals without listing it.
                added = frame.f_globals.keys() - globals_before - trace.final.imports.keys()
                trace.final.installed |= {name: frame.f_globals[name] for name in sorted(added)}

    def setting_up_optimizer(self: Any, *args: Any, **kwargs: Any) -> Any:
        plain, named = optimizer_arguments(self, *args, **kwargs)
        # Copied now, since the call fills the lists.
        trace.optimizer_setup.append((self.value, [list(it) if type(it) is list else it for it in plain], dict(named)))
        return plain, named

    with (
        # First, since its patches stay, and the end of a passing patch on the same place would undo them.
        graph_notes.collecting(frame.f_code) as trace.notes,
        sightings.watching(frame, containment, functools.partial(setattr, trace, "sightings")),
        patches.FINISH_ATTEMPT.replaced(finishing_attempt),
        patches.BUILD_GUARDS.replaced(building_guards),
        patches.OPTIMIZER_ARGUMENTS.replaced(setting_up_optimizer),
        # Each higher-order operator replaces the table of side effects, and an object would go on writing to the old.
        patches.ATTRIBUTE_WRITES.replaced(property(_current_side_effects, lambda owner, table: None)),
        # Dynamo takes the standard library's globals as fixed, and os.getenv reads the environment through one.
        patches.IS_STANDARD_MODULE.replaced(lambda module: module is not os and is_stdlib(module)),
        # By default it does not notice a module's new hook, and its bytecode calls back into Dynamo for the profiler.
        torch._dynamo.config.patch(skip_nnmodule_hook_guards=False, record_runtime_overhead=False),
    ):
        yield trace
