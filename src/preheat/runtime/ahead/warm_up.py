"""Loads or builds the variants that the profile calls for, before any request needs them."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from preheat import counters, settings
from preheat.compat import evaluator
from preheat.errors import CacheMiss, PreheatWarning
from preheat.host import jobs, ranks, stores, toolchain
from preheat.notices import logger, tell, warn_once
from preheat.profile import histogram, live, model, planner
from preheat.profile.histogram import Signature
from preheat.profile.planner import Variant
from preheat.replay.report_hooks import ReportHooks
from preheat.runtime.ahead import trials
from preheat.runtime.ahead.rehearsal import ExampleCall
from preheat.runtime.ahead.results import Prepared, Result, settled
from preheat.runtime.ahead.static_only import Staged
from preheat.runtime.ahead.undo import undone
from preheat.runtime.observe.rehearsers import Rehearsers

# With dynamic=False each signature is a variant. This is as many as Dynamo allows a frame by default.
_MOST_STATIC = 8


def _traces() -> int:
    now = counters.stats()
    return now.compiles + now.graph_hits


def _outcome_since(before: counters.Stats) -> Result:
    """Returns whether anything was compiled or confirmed since ``before``. If not, the outcome is "loaded"."""
    now = counters.stats()
    if _traces() - now.confirmed > before.compiles + before.graph_hits - before.confirmed:
        return Result.COMPILED
    return Result.CONFIRMED if now.confirmed > before.confirmed else Result.LOADED


def sources(signature: Signature) -> set[tuple[str, bool]]:
    return {(source, isinstance(value, histogram.Shape)) for source, value in signature}


def _plan(call: ExampleCall) -> list[Variant]:
    identity, now = call.top.counter.identity, call.outer.signature
    frame = live.stored().find(identity, model.seen_in([now])).frame
    dynamic = call.region.options.arguments.get("dynamic")
    if dynamic is False:
        return planner.variants_of(identity.name, dataclasses.replace(frame, inputs={}), 0)[:_MOST_STATIC]
    return planner.variants_of(identity.name, frame, 0 if dynamic else settings.current().static_budget)


def _has_static_variant(call: ExampleCall, signature: Signature) -> bool:
    return any(state.has_static_variant(signature) for state in call.region.frame_states())


def _load_new_variant(call: ExampleCall, signature: Signature) -> None:
    for state in call.region.frame_states():
        state.notice_new_entries()
    call.again(signature)


class WarmUp:
    """Prepares a function's planned variants before the first call of each kind that its thread makes to it."""

    # Whether to compile whatever on_miss says, and to try every signature of the histogram.
    is_build = False

    def __init__(self) -> None:
        self.prepared: list[Prepared] = []
        self.unprofiled: list[str] = []
        self._busy = threading.Lock()
        self._met: set[object] = set()

    @contextlib.contextmanager
    def progress(self, name: str, total: int) -> Iterator[Callable[[Prepared], None]]:
        yield lambda done: tell(f"{done.frame} ({done.inputs}): {done.outcome} {done.detail}".rstrip())

    def arrive(self, *call_parts: Any) -> None:
        call = ExampleCall(*call_parts)
        # A call that comes meanwhile is one that the made-up calls make, perhaps on another thread.
        if not self._busy.acquire(blocking=False):
            return
        try:
            kind = (call.top, call.outer.manner, frozenset(sources(call.outer.signature)))
            if kind not in self._met:
                self._met.add(kind)
                with ReportHooks.get().own_work():
                    self._prepare(call)
        finally:
            self._busy.release()

    def _prepare(self, call: ExampleCall) -> None:
        name, plan = call.top.counter.identity.name, _plan(call)
        given = sources(call.outer.signature)
        # If no variant has this call's arguments, those from before the function gained an argument will do.
        fitting = [it for it in plan if sources(it.typical) == given] or [
            it for it in plan if sources(it.typical) < given
        ]
        if not plan:
            self.unprofiled.append(name)
            return
        call.region.options.recompile_limit = max(
            call.region.options.recompile_limit, planner.recompile_limit_for(plan)
        )
        with self.progress(name, len(fitting)) as advance, undone(call.outer.objects()):
            for variant, (outcome, detail) in self._outcomes(call, fitting):
                self.prepared.append(
                    Prepared(name, variant.inputs, variant.static, variant.share, outcome.value, detail)
                )
                advance(self.prepared[-1])
        reason = "no call had these arguments, so there was none to resize"
        self.prepared += [
            Prepared(name, it.inputs, it.static, it.share, Result.SKIPPED.value, reason)
            for it in plan
            if it not in fitting
        ]

    def _outcomes(self, call: ExampleCall, plan: Sequence[Variant]) -> Iterator[tuple[Variant, tuple[Result, str]]]:
        general, static = ([it for it in plan if it.static is kind] for kind in (False, True))
        if ranks.has_peers() and not (self.is_build or live.is_agreed()):
            yield from ((it, self._contained(it, lambda variant: self._without_running(call, variant))) for it in plan)
            return
        collectives = ranks.collectives_so_far()
        built = self._built_ahead(call, general, static)
        mine = self._compile_own_share(call, general) if self.is_build else {}
        mine |= {it.typical: Result.COMPILED for it in general if id(it) in built}
        for variant in general:
            outcome, detail = self._contained(variant, lambda it: self._general(call, it))
            yield variant, (mine.get(variant.typical, outcome) if outcome == Result.LOADED else outcome, detail)
        built |= self._built_ahead(call, [], [it for it in static if id(it) not in built])
        own_static = ranks.own_share(static) if self.is_build else static
        for variant in static:
            if ranks.collectives_so_far() != collectives:
                yield variant, (Result.SKIPPED, "it holds a collective, so one rank cannot time it alone")
            elif variant in own_static:
                yield variant, self._contained(variant, lambda it: self._static(call, it, built.get(id(it), ())))
            else:
                yield variant, (Result.SKIPPED, "another rank times it")

    def _built_ahead(
        self, call: ExampleCall, general: Sequence[Variant], static: Sequence[Variant]
    ) -> dict[int, Sequence[Staged]]:
        """Compiles some of the variants at once. Returns, by the id of each, those of its records that must wait."""
        return {}

    def _without_running(self, call: ExampleCall, variant: Variant) -> tuple[Result, str]:
        """Prepares a variant's first graph, and runs nothing. Ranks whose plans differ would mispair collectives."""
        # DistributedDataParallel sends its buffers before any graph is reached.
        if variant.static or any(hasattr(type(each), "_sync_buffers") for each in call.outer.objects()):
            return Result.SKIPPED, "call preheat.profile.exchange() first, so that every rank makes the same calls"
        before = counters.stats()
        call.compile_only(variant.typical)
        return _outcome_since(before), "its first graph; preheat.profile.exchange() allows more"

    def _compile_own_share(self, call: ExampleCall, general: Sequence[Variant]) -> dict[Signature, Result]:
        """Compiles this rank's share of the variants. It runs none, since one could hold a collective."""
        share = ranks.own_share(general)
        outcomes: dict[Signature, Result] = {}
        # What runs before the first frame may hold one too, so every rank makes as many calls.
        for turn in range(ranks.turns(len(general))):
            variant, before = (share or general)[min(turn, max(len(share) - 1, 0))], counters.stats()
            # Whatever fails here fails again when the variant is run, and is reported then.
            with contextlib.suppress(Exception):
                call.compile_only(variant.typical)
            if (outcome := _outcome_since(before)) != Result.LOADED:
                outcomes[variant.typical] = outcome
        return outcomes

    def _contained(self, variant: Variant, step: Callable[[Variant], tuple[Result, str]]) -> tuple[Result, str]:
        """Returns the step's outcome, or its failure: the function may refuse made-up arguments."""
        try:
            return step(variant)
        except PreheatWarning:
            raise
        except Exception as error:
            if isinstance(error, CacheMiss) and variant.calls:
                raise
            logger.debug("%s failed for %s", variant.frame, variant.inputs, exc_info=True)
            problem = f"{type(error).__name__}: {next(iter(str(error).splitlines()), '')}"
            return (
                (Result.FAILED, problem) if variant.calls else (Result.SKIPPED, f"never seen, and it raised {problem}")
            )

    def _general(self, call: ExampleCall, variant: Variant) -> tuple[Result, str]:
        """Loads or compiles a general variant by calling it. Returns the outcome and a remark on it."""
        before, counted = _traces(), counters.stats()
        call.again(variant.typical)
        # Guards may split a variant. Its edges show most such splits, and its other signatures the rest.
        room = _traces() + call.region.options.recompile_limit
        tried = {variant.typical}
        for signature in variant.edges():
            if signature not in tried:
                tried.add(signature)
                with contextlib.suppress(*() if signature in variant.rows else (Exception,)):
                    call.again(signature)
        # Ranks must make the same calls, whichever of them compiled.
        in_step = ranks.has_peers()
        for signature in variant.rows if self.is_build or in_step or _traces() > before else ():
            if _traces() >= room and not in_step:
                return Result.FAILED, "each of its signatures needs a graph of its own"
            if signature not in tried:
                call.again(signature)
        if counters.stats().eager_fallbacks > counted.eager_fallbacks:
            if call.region.policy().defers:
                return Result.SKIPPED, "it is not stored, and is left to the background"
            return Result.FAILED if variant.calls else Result.SKIPPED, "it is not stored, and cannot be compiled here"
        return _outcome_since(counted), ""

    def _static(self, call: ExampleCall, variant: Variant, staged: Sequence[Staged]) -> tuple[Result, str]:
        """Loads a static variant, or builds and times it. Returns the outcome and a remark on it."""
        call.again(variant.typical)
        if _has_static_variant(call, variant.typical):
            return Result.LOADED, ""
        cache = stores.current()
        if cache is not None and any(it.has_unconfirmed_static(variant.typical) for it in call.region.frame_states()):
            # The general variant serves these sizes, so no ordinary call would ever reach the older entry.
            trials.confirm_static(call, variant.typical, cache)
            _load_new_variant(call, variant.typical)
            if _has_static_variant(call, variant.typical):
                return Result.CONFIRMED, ""
        if cache is None or cache.readonly or not toolchain.has_compiler() or not call.region.policy().may_build:
            return Result.SKIPPED, "it is not stored, and cannot be built here"
        outcome = trials.try_static(call, variant.typical, cache, staged)
        _load_new_variant(call, variant.typical)
        return outcome


def warm_up(compiled: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Prepared]:
    """Loads or builds every variant that the job's profile calls for, and then calls ``compiled(*args, **kwargs)``.

    The function is run on resized copies of the arguments for each variant.
    Call it under the grad mode and autocast that requests will have.
    ``compiled`` may be any function that calls compiled ones. Returns what became of each variant.
    """
    rehearsers = Rehearsers.get()
    outer, before = rehearsers.current(), rehearsers.of_thread.rehearser
    warming = outer if isinstance(outer, WarmUp) else WarmUp()
    already = len(warming.prepared)
    with evaluator.frames_unwatched():
        live.adopt_recorded()
    rehearsers.of_thread.rehearser = warming
    try:
        compiled(*args, **kwargs)
    finally:
        rehearsers.of_thread.rehearser = before
    if outer is not None:
        return warming.prepared[already:]
    for name in warming.unprofiled:
        tell(f"the job {jobs.name()} has no profile of {name}, so only the given call was warmed up")
    for each in settled(warming.prepared):
        if each.outcome == Result.FAILED:
            warn_once("warm up", f"{each.frame} is not ready for {each.inputs}: {each.detail}")
    return settled(warming.prepared)
