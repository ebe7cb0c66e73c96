"""What is done with a frame that no loaded variant fits: a direct hit, or else whatever ``on_miss`` says."""

from __future__ import annotations

import contextlib
import functools
import gc
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from preheat import settings
from preheat.counters import Outcome, Reason
from preheat.entry.guards import Hold
from preheat.entry.records import Action, Body, GraphGlobal, Quarantine
from preheat.errors import CacheMiss, Damaged, PreheatError, PreheatWarning, StoreError
from preheat.notices import logger, tell, warn_once
from preheat.replay import bytecode, frames, lookup, programs, verdict
from preheat.replay.compat import Frame
from preheat.replay.lookup import Candidates, Hit, Miss, Moment
from preheat.runtime import events, stores
from preheat.store import activity, journal

if TYPE_CHECKING:
    from preheat.record.backend import Built
    from preheat.runtime.region import Region

# Like Dynamo's own overall limit: a frame whose guards keep failing must not collect variants for ever.
_MAX_BINDINGS = 256
_MAX_REMEMBERED_MISSES = 1024
_SECONDS_BETWEEN_LISTINGS = 5.0


@dataclass
class History:
    """What this process has done with one code object. torch.compiler.reset() discards it."""

    candidates: dict[str, Candidates] = field(default_factory=dict)
    listed_at: float = 0.0
    served: dict[str, Body | None] = field(default_factory=dict)
    bindings: int = 0
    missed: set[Any] = field(default_factory=set)


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Binding makes many small objects at once. They would set off a full collection, which takes longer than it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _load_graph(hit: Hit, stored: GraphGlobal) -> Any:
    assert hit.bound is not None
    lifted = [hit.bound.values[path] for path in stored.lifted]
    return programs.load(hit.candidate.cache, stored.program, lifted, stored.without_modes)


class Visit:
    """One arrival of a frame at the callback."""

    def __init__(self, region: Region, frame: Frame, rest: Sequence[Any], history: History, is_top: bool) -> None:
        self.region = region
        self.frame = frame
        self.rest = rest
        self.history = history
        self.is_top = is_top
        self.on_miss = region.on_miss()
        self.cache = stores.current()
        self.started = time.perf_counter()
        self.moment = Moment(frame, region.arguments)
        self.name, self.key = frames.identify(frame)
        self.candidates: Candidates | None = None
        self.faults: list[Exception] = []
        self.quarantined = False

    def serve(self) -> Any:
        with _collector_paused():
            answer = self._contained(self._from_store)
        self._report_faults()
        if isinstance(answer, Hit):
            return self._checked(answer)
        return answer or self._missed()

    def _report_faults(self) -> None:
        if self.candidates is not None:
            self.faults += self.candidates.faults
            self.candidates.faults = []
        for fault in self.faults:
            stores.report_fault(fault)

    def _contained(self, step: Any) -> Any:
        """The one boundary of the warm path: whatever goes wrong there is a miss."""
        try:
            return step()
        except PreheatWarning:
            raise
        except Exception as error:
            logger.debug("looking up %s failed", self.name, exc_info=True)
            self.faults.append(error)
            return None

    def _list(self) -> Candidates | None:
        history, now = self.history, time.monotonic()
        known = history.candidates.get(self.key)
        if self.cache is None or history.bindings >= _MAX_BINDINGS:
            return None
        if known is None or known.cache is not self.cache:
            known = history.candidates[self.key] = Candidates(self.cache, self.key)
        elif self.on_miss != "eager" or now - history.listed_at > _SECONDS_BETWEEN_LISTINGS:
            known.refresh()
        else:
            return known
        history.listed_at = now
        return known

    def _from_store(self) -> Any:
        self.candidates = self._list()
        for hit in self.candidates.hits(self.moment) if self.candidates else ():
            assert self.candidates is not None
            entry = hit.candidate.entry
            activity.note(hit.candidate.key)
            if entry.action is not Action.RUN:
                return verdict.skip(always=True, below=entry.action is Action.SKIP_ALL_BELOW)
            if entry.program and lookup.is_quarantined(hit.candidate.cache, entry.program):
                self.quarantined = True
                continue
            if entry.program and settings.current().check:
                return hit
            try:
                return self._replay(hit)
            except StoreError as fault:
                self.candidates.reject(hit.candidate, fault)
        return None

    def _replay(self, hit: Hit) -> Any:
        body, bound = hit.candidate.body, hit.bound
        assert body is not None and bound is not None
        code = bytecode.install(body, self.frame, bound.values, functools.partial(_load_graph, hit))
        pinned = {id(bound.values[pin.path]) for pin in body.guards.pins if pin.hold is Hold.WEAK}
        modules = {
            name: it for name, it in self.frame.f_locals.items() if id(it) in pinned and isinstance(it, torch.nn.Module)
        }
        answer = verdict.run(code, verdict.ReplayedGuards(bound.check, self.frame, modules), self.name)
        self.history.bindings += 1
        self._count_hit(hit)
        return answer

    def _count_hit(self, hit: Hit) -> None:
        key, entry = hit.candidate.key, hit.candidate.entry
        if key not in self.history.served and entry.program:
            seconds = round(time.perf_counter() - self.started, 3)
            events.report(
                events.make(
                    self.name, Outcome.DIRECT_HIT, seconds=seconds, saved=round(max(0, entry.seconds - seconds), 2)
                )
            )
        self.history.served[key] = hit.candidate.body

    def _checked(self, hit: Hit) -> Any:
        """The program runs on a fresh compile, so its side effects happen once and its answer is right either way."""
        from preheat.record import check

        body, cache = hit.candidate.body, hit.candidate.cache
        assert body is not None
        stored = next(each for each in body.globals.values() if isinstance(each, GraphGlobal))

        def inspect(built: Built) -> Any:
            if built.facts is None or built.facts.has_side_effects or built.lifted:
                warn_once("check", f"{self.name} was not checked: its graph cannot be run twice without harm")
                return built.call
            try:
                call = programs.load(cache, stored.program, (), stored.without_modes)
            except Damaged as fault:
                stores.report_fault(fault)
                return built.call
            return check.comparing(built, call, stored.inputs, functools.partial(self._conclude_check, stored))

        self._count_hit(hit)
        compiler = self.region.compiler()
        return compiler.trace(self.moment, self.rest, self.is_top, None, [body], reuse=False, inspect=inspect).verdict

    def _conclude_check(self, stored: GraphGlobal, finding: str) -> None:
        if not finding:
            tell(f"{self.name} was checked, and agrees with a fresh compile")
            return
        assert self.cache is not None
        cache = self.cache
        self._contained(lambda: cache.publish(stored.program, Quarantine(name=self.name, finding=finding), {}))
        events.report(events.make(self.name, Outcome.COMPILE, Reason.QUARANTINED, differences=[finding]))
        done = (
            "The store is read-only, so remove the entry where it was built" if cache.readonly else "It is quarantined"
        )
        warn_once(
            f"check {stored.program}",
            f"the stored graph of {self.name} disagrees with a fresh compile: {finding}. {done}",
        )

    def _explain(self) -> Miss:
        miss = Miss(Reason.NEW)
        if self.candidates is not None:
            miss = self._contained(functools.partial(self.candidates.explain, self.moment)) or miss
            self._report_faults()
        if self.quarantined:
            return Miss(Reason.QUARANTINED, ["--check found it wrong, and quarantined it"])
        if damage := [str(fault) for fault in self.faults if isinstance(fault, Damaged)]:
            return Miss(Reason.DAMAGED, [f"it is damaged: {damage[0]}"], miss.siblings)
        return miss

    def _missed(self) -> Any:
        signature = frames.call_signature(self.frame) if self.on_miss == "eager" else None
        if signature in self.history.missed:
            return verdict.skip(always=False, below=True)
        compiler = self.region.compiler()
        if compiler.never_traces(self.frame):
            if self.cache is not None:
                self._publishing(functools.partial(compiler.remember_skip, self.moment, self.cache))
            return verdict.skip(always=True)
        if compiler.would_skip(self.frame, self.is_top):
            return verdict.skip(always=True)
        if self.on_miss == "compile":
            return self._compile(self._explain())
        if self.on_miss == "stance":
            return compiler.unrecorded(self.frame, self.rest, self.is_top)
        if self.on_miss == "error":
            event = self._event(Outcome.ERROR, self._explain())
            events.report(event)
            raise CacheMiss(
                "\n  ".join([f"no stored entry fits {self.name}, and on_miss is 'error'", *journal.causes(event)])
            )
        if len(self.history.missed) < _MAX_REMEMBERED_MISSES:
            self.history.missed.add(signature)
            events.report(self._event(Outcome.EAGER_FALLBACK, self._explain()))
        return verdict.skip(always=False, below=True)

    def _publishing(self, write: Any) -> None:
        try:
            write()
        except (OSError, PreheatError) as fault:
            stores.report_fault(fault)

    def _event(self, outcome: Outcome, miss: Miss, **details: Any) -> journal.Event:
        return events.make(self.name, outcome, miss.reason, differences=miss.differences, **details)

    def _compile(self, miss: Miss) -> Any:
        earlier = [*filter(None, self.history.served.values()), *miss.siblings]
        traced = self.region.compiler().trace(
            self.moment, self.rest, self.is_top, self.cache, earlier, not self.quarantined
        )
        if traced.key:
            # Should this process bind the entry later, for other objects, that is no further variant.
            self.history.served[traced.key] = None
        if traced.outcome is not None:
            if traced.unstored and not traced.errors:
                miss.reason = Reason.UNSUPPORTED
            if any(isinstance(error, Damaged) for error in traced.errors):
                miss.reason = Reason.DAMAGED
            seconds = round(time.perf_counter() - self.started, 2)
            details = {"unstored": traced.unstored, "saved": traced.saved, "kernels_built": traced.kernels_built}
            events.report(self._event(traced.outcome, miss, seconds=seconds, **details))
        for error in traced.errors:
            stores.report_fault(error)
        if traced.outcome is Outcome.EAGER_FALLBACK:
            warn_once(
                "compiler",
                f"{self.name} runs eagerly: no stored entry fits it, and there is no C++ compiler here. "
                "`preheat why` says what differs",
            )
        return traced.verdict
