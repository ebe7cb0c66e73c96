"""Runs Dynamo and Inductor on a frame, as torch.compile would, and stores what they make."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch._dynamo
from torch._dynamo import convert_frame, eval_frame, trace_rules

from preheat.counters import Outcome
from preheat.entry.records import Action, Entry
from preheat.notices import logger
from preheat.record import compat, entry, head_start, seen_sizes, split, steering, trace
from preheat.record.backend import GraphBuilder
from preheat.record.containment import Containment
from preheat.record.order import Order
from preheat.replay import bytecode, frames, verdict
from preheat.replay.compat import Frame
from preheat.replay.fingerprint import Fingerprinter
from preheat.replay.lookup import Moment
from preheat.store.cache import Cache


@dataclass
class Traced:
    verdict: Any
    outcome: Outcome | None = None
    unstored: str = ""
    key: str = ""
    entry: Entry | None = None
    seen_sizes: Mapping[str, str] = field(default_factory=dict)
    saved: float = 0.0
    kernels_built: int = 0
    errors: list[Exception] = field(default_factory=list)


class _Backend(torch._TorchCompileInductorWrapper):  # type: ignore[misc]
    builder: GraphBuilder | None = None
    passes: Sequence[Any] = ()

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.splits: list[split.Split] = []

    def __call__(self, graph: Any, inputs: Sequence[Any], **kwargs: Any) -> Any:
        compile = functools.partial(super().__call__, **kwargs)
        if self.splits:
            return self.splits[-1].compile_piece(compile, graph, inputs)
        return self.build(graph, inputs, compile, storable=not kwargs)

    def build(self, graph: Any, inputs: Sequence[Any], compile: split.Compile, storable: bool = True) -> Any:
        if self.passes:
            from preheat.fx.passes import run_passes

            with self.builder.untraced.watching(set()) if self.builder else contextlib.nullcontext():
                graph = run_passes(graph, self.passes, inputs)
        if self.builder is None or not storable:
            return compile(graph, inputs)
        built = self.builder.build(graph, inputs, compile)
        inspect = self.builder.order.inspect
        return built.call if inspect is None else inspect(built)


class Compiler:
    """Dynamo, set up with one set of torch.compile's arguments. Raises what torch.compile would for bad ones."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        mode, options, dynamic = (arguments.get(name) for name in ("mode", "options", "dynamic"))
        self._backend = _Backend(mode, copy.copy(options), dynamic, arguments.get("name"))
        self._backend.passes = arguments.get("passes") or ()
        self._context = torch._dynamo.optimize(
            backend=self._backend,
            nopython=arguments.get("fullgraph", False),
            dynamic=dynamic,
            recompile_limit=arguments.get("recompile_limit"),
        )

    def config(self) -> Any:
        return self._context.compiler_config

    def never_traces(self, frame: Frame) -> bool:
        return bool(trace_rules.check(frame.f_code, frame=frame))

    def would_skip(self, frame: Frame, is_top: bool) -> bool:
        return not (is_top or convert_frame.has_tensor_in_frame(frame)) or frame.f_code.co_name == "__setattr__"

    def unrecorded(self, frame: Frame, rest: Sequence[Any], is_top: bool) -> Any:
        """Dynamo's own answer, under whatever stance is set."""
        code = frame.f_code
        if is_top:
            convert_frame.always_optimize_code_objects[code] = True
        if id(code) in bytecode.resumed:
            compat.restore_resume_metadata(*bytecode.resumed[id(code)])
        with contextlib.ExitStack() as stack:
            stack.enter_context(split.taking_whole_graphs(self._backend.build, self._backend.splits))
            for enter in self._context.enter_exit_hooks:
                stack.callback(enter())
            return eval_frame._callback_from_stance(self._context.callback)(frame, *rest)

    def trace(self, moment: Moment, rest: Sequence[Any], is_top: bool, order: Order) -> Traced:
        try:
            return self._trace(moment, rest, is_top, order)
        except Exception:
            if not order.steering.had_effect:
                raise
            # Some code compiles only with static sizes, and a profile must not be what makes a program fail.
            logger.debug("a steered compile failed, and is tried again without the profile", exc_info=True)
        plain = steering.Steering(least_recompile_limit=order.steering.least_recompile_limit)
        return self._trace(moment, rest, is_top, dataclasses.replace(order, steering=plain))

    def _trace(self, moment: Moment, rest: Sequence[Any], is_top: bool, order: Order) -> Traced:
        frame = moment.frame
        containment = Containment()
        builder = GraphBuilder(moment, order, containment)
        with convert_frame.compile_lock:
            with containment.step():
                # Taken before Dynamo changes any setting for the time of its work.
                _ = moment.ambient, moment.options, moment.code
                for body in order.earlier:
                    seen_sizes.seed(frame, body.seen_sizes)
            if order.is_first:
                with containment.step(fatal=False):
                    head_start.begin()
            started = time.perf_counter()
            with steering.applied(order.steering, frame):
                outer, self._backend.builder = self._backend.builder, builder
                try:
                    with trace.watching(frame, containment) as watched:
                        builder.real_calls = watched.real_calls
                        answer = self.unrecorded(frame, rest, is_top)
                finally:
                    self._backend.builder = outer
                result = _summary(answer, builder)
                result.seen_sizes = seen_sizes.read(frame)
                if order.cache is not None and result.outcome is not Outcome.EAGER_FALLBACK:
                    seconds = time.perf_counter() - started + result.saved - builder.waited
                    result.key, result.entry = _store(moment, watched, answer, builder, seconds)
        if watched.sightings is not None:
            watched.sightings.release()
        result.unstored = containment.refusal
        result.errors = [*builder.faults, *containment.errors]
        return result

    def remember_skip(self, moment: Moment, cache: Cache) -> None:
        cache.publish(frames.identify(moment.frame).key, entry.for_untraced(moment), {})


def _summary(answer: Any, builder: GraphBuilder) -> Traced:
    result = Traced(answer, kernels_built=builder.kernels_built)
    if answer.guarded_code is not None:
        outcomes = {built.outcome for built in builder.built}
        worst_first = (Outcome.EAGER_FALLBACK, Outcome.COMPILE, Outcome.GRAPH_HIT)
        result.outcome = next((each for each in worst_first if each in outcomes), Outcome.TRACED)
        result.saved = sum(it.record.seconds for it in builder.built if it.record and it.outcome is Outcome.GRAPH_HIT)
    return result


def _store(
    moment: Moment, watched: trace.Trace, answer: Any, builder: GraphBuilder, seconds: float
) -> tuple[str, Entry | None]:
    containment, cache = builder.containment, builder.order.cache
    assert cache is not None
    lookup = frames.identify(moment.frame).key
    assembled = None
    # Tracing may have changed objects, and only what the guards reach may count as covered.
    earlier, moment.prints = moment.prints, Fingerprinter()
    moment.prints.parts.update(earlier.parts)
    moment.prints.walked.update(earlier.walked)
    with containment.step(), torch._C.DisableTorchFunction():
        if containment.refusal:
            pass
        elif answer.guarded_code is not None:
            assembled = entry.for_compiled(moment, watched, answer.guarded_code.code, builder.built, seconds)
        elif verdict.is_plain_skip(answer) and watched.attempts and not builder.failed:
            action = Action.SKIP_ALL_BELOW if verdict.skips_below(answer) else Action.SKIP
            assembled = entry.for_abandoned(moment, watched, action)
    with containment.step():
        if assembled is not None:
            return cache.publish(lookup, assembled.entry, builder.blobs | assembled.blobs), assembled.entry
    return "", None
