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
from torch._dynamo import convert_frame, eval_frame

from preheat.compat import dynamo, dynamo_if_loaded, version
from preheat.compat.evaluator import Frame, Verdict
from preheat.counters import Outcome
from preheat.entry.records import RECORDER, Action, Declined, Entry
from preheat.notices import logger
from preheat.record import entry
from preheat.record.containment import Containment
from preheat.record.cpu import precompiled_header
from preheat.record.graph import split
from preheat.record.graph.builder import GraphBuilder
from preheat.record.request import CompileRequest
from preheat.record.trace import hooks, seen_sizes, steering
from preheat.replay import bytecode, collector, frames, verdict
from preheat.replay.identity.fingerprint import Fingerprinter
from preheat.replay.lookup import Query
from preheat.store.cache import Cache


@dataclass
class TraceResult:
    verdict: Verdict
    outcome: Outcome | None = None
    unstored: str = ""
    # Dynamo gave the frame up because this call raises, which says nothing of other calls.
    is_bad_call: bool = False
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
        return self.build(graph, inputs, compile, storable=not kwargs, may_cut=True)

    def build(
        self, graph: Any, inputs: Sequence[Any], compile: split.Compile, storable: bool = True, may_cut: bool = False
    ) -> Any:
        if self.passes:
            from preheat.fx.passes import run_passes

            with self.builder.untraced.watching(set()) if self.builder else contextlib.nullcontext():
                graph = run_passes(graph, self.passes, inputs)
        if self.builder is None or not storable:
            return compile(graph, inputs)
        self.builder.may_cut = may_cut
        built = self.builder.build(graph, inputs, compile)
        inspect = self.builder.request.inspect
        return built.call if inspect is None else inspect(built)


class Compiler:
    """Dynamo, set up with one set of torch.compile's arguments. Raises what torch.compile would for bad ones."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        mode, options, dynamic = (arguments.get(name) for name in ("mode", "options", "dynamic"))
        self._backend = _Backend(*dynamo.back_end_arguments(mode, copy.copy(options), dynamic, arguments.get("name")))
        self._backend.passes = arguments.get("passes") or ()
        self._context = dynamo.optimize(
            self._backend, arguments.get("fullgraph", False), dynamic, arguments.get("recompile_limit")
        )
        dynamo.add_missing_settings()
        # With dynamic=True each layer's epsilon would be a dynamic float, and no graph with one can be cut.
        self._settings = {"specialize_float": True} if dynamic and arguments.get("regions") else {}

    def config(self) -> Any:
        return self._context.compiler_config

    def unrecorded(self, frame: Frame, dynamo_args: Sequence[Any], is_top: bool) -> Verdict:
        """Returns Dynamo's own answer, under whatever stance is set."""
        code = frame.f_code
        if is_top:
            convert_frame.always_optimize_code_objects[code] = True
        if (resumed := bytecode.as_resumed(code)) is not None:
            dynamo.restore_resume_metadata(*resumed)
        with convert_frame.compile_lock, contextlib.ExitStack() as stack:
            stack.enter_context(split.taking_whole_graphs(self._backend.build, self._backend.splits))
            stack.enter_context(torch._dynamo.config.patch(self._settings))
            with dynamo_if_loaded.within_step():
                for enter in self._context.enter_exit_hooks:
                    stack.callback(enter())
            answer: Verdict = eval_frame._callback_from_stance(self._context.callback)(frame, *dynamo_args)
            return answer

    def trace(self, query: Query, dynamo_args: Sequence[Any], is_top: bool, request: CompileRequest) -> TraceResult:
        """Traces the frame. If that fails with sizes that other processes saw, traces it again without those."""
        # A graph that is inspected must have the inputs of the earlier variant.
        earlier = request.earlier if request.inspect else ()
        try:
            with seen_sizes.restored_on_error(query.frame) if request.earlier else contextlib.nullcontext():
                return self._trace(query, dynamo_args, is_top, request)
        except Exception:
            if not request.steering.had_effect and len(earlier) == len(request.earlier):
                raise
            # Some code compiles only with static sizes, and the store must not be what makes a program fail.
            logger.debug("a compile failed, and is tried again without the sizes that are stored", exc_info=True)
        plain = steering.Steering(least_recompile_limit=request.steering.least_recompile_limit)
        return self._trace(query, dynamo_args, is_top, dataclasses.replace(request, earlier=earlier, steering=plain))

    def _trace(self, query: Query, dynamo_args: Sequence[Any], is_top: bool, request: CompileRequest) -> TraceResult:
        frame = query.frame
        containment = Containment()
        builder = GraphBuilder(query, request, containment)
        with convert_frame.compile_lock, collector.relaxed():
            with containment.step():
                # Taken before Dynamo changes any setting for the time of its work.
                _ = query.ambient, query.options, query.code
                for body in request.earlier:
                    seen_sizes.seed(frame, body.seen_sizes)
            if request.is_first:
                with containment.step(required=False):
                    precompiled_header.begin()
            started = time.perf_counter()
            with steering.applied(request.steering, frame):
                outer, self._backend.builder = self._backend.builder, builder
                try:
                    with hooks.watching(frame, containment) as watched:
                        builder.real_calls = watched.real_calls
                        answer = self.unrecorded(frame, dynamo_args, is_top)
                finally:
                    self._backend.builder = outer
                result = _summary(answer, builder)
                result.seen_sizes = seen_sizes.read(frame)
                # A function further down may raise as a matter of course, as a __getattr__ does.
                is_entry = is_top or bytecode.original_of(frame.f_code) is not frame.f_code
                result.is_bad_call = is_entry and answer.guarded_code is None and _has_raised(watched)
                if (
                    request.cache is not None
                    and result.outcome is not Outcome.EAGER_FALLBACK
                    and not result.is_bad_call
                ):
                    seconds = time.perf_counter() - started + result.saved - builder.waited
                    result.key, result.entry = _store(query, watched, answer, builder, seconds)
        if watched.sightings is not None:
            watched.sightings.release()
        result.unstored = containment.refusal
        result.errors = [*builder.faults, *containment.errors]
        return result


def would_skip(frame: Frame, is_top: bool) -> bool:
    return not (is_top or convert_frame.has_tensor_in_frame(frame)) or frame.f_code.co_name == "__setattr__"


def remember_skip(query: Query, cache: Cache) -> None:
    cache.publish(frames.identify(query.frame).key, entry.for_untraced(query), {})


def _has_raised(watched: hooks.Trace) -> bool:
    return any(each.reason.startswith(dynamo.PROGRAM_RAISED) for each in watched.notes.breaks)


def _summary(answer: Verdict, builder: GraphBuilder) -> TraceResult:
    result = TraceResult(answer, kernels_built=builder.kernels_built)
    if answer.guarded_code is not None:
        outcomes = {built.outcome for built in builder.built}
        worst_first = (Outcome.EAGER_FALLBACK, Outcome.COMPILE, Outcome.GRAPH_HIT)
        result.outcome = next((each for each in worst_first if each in outcomes), Outcome.TRACED)
        result.saved = sum(it.record.seconds for it in builder.built if it.record and it.outcome is Outcome.GRAPH_HIT)
    return result


def _store(
    query: Query, watched: hooks.Trace, answer: Verdict, builder: GraphBuilder, seconds: float
) -> tuple[str, Entry | None]:
    containment, cache = builder.containment, builder.request.cache
    assert cache is not None
    lookup = frames.identify(query.frame).key
    assembled = None
    # Tracing may have changed objects, and only what the guards reach may count as covered.
    earlier, query.fingerprints = query.fingerprints, Fingerprinter()
    query.fingerprints.parts.update(earlier.parts)
    query.fingerprints.walked.update(earlier.walked)
    with containment.step(), torch._C.DisableTorchFunction():
        if containment.refusal:
            pass
        elif answer.guarded_code is not None:
            assembled = entry.for_compiled(query, watched, answer.guarded_code.code, builder.built, seconds)
        elif verdict.is_plain_skip(answer) and watched.attempts and not builder.failed:
            action = Action.SKIP_ALL_BELOW if verdict.skips_below(answer) else Action.SKIP
            assembled = entry.for_abandoned(query, watched, action)
    with containment.step():
        if assembled is not None:
            return cache.publish(lookup, assembled.entry, builder.blobs | assembled.blobs), assembled.entry
        if containment.refusal and not containment.errors:
            note = Declined(code=query.code, torch=version.torch_build(), why=containment.refusal, recorder=RECORDER)
            cache.publish(lookup, note, {})
    return "", None
