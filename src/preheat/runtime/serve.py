"""One visit of a frame that no loaded variant fits: the search for a direct hit."""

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
from preheat.counters import Outcome
from preheat.entry.guards import Hold
from preheat.entry.records import Action, Body, Entry, GraphGlobal
from preheat.errors import PreheatWarning, StoreError, Untrusted
from preheat.notices import logger
from preheat.replay import bytecode, frames, lookup, programs, verdict
from preheat.replay.compat import Frame
from preheat.replay.lookup import Candidate, Candidates, Hit, Miss, Moment
from preheat.runtime import events, stores
from preheat.runtime.observers import Watch
from preheat.runtime.preference import DynamicVariant
from preheat.store import activity

if TYPE_CHECKING:
    from preheat.runtime.region import Region

# Like Dynamo's own overall limit: a frame whose guards keep failing must not collect variants for ever.
_MAX_BINDINGS = 256
_SECONDS_BETWEEN_LISTINGS = 5.0


@dataclass(eq=False)
class History:
    """What this process has done with one code object. torch.compiler.reset() discards it."""

    candidates: dict[str, Candidates] = field(default_factory=dict)
    listed_at: float = 0.0
    served: dict[str, Body | None] = field(default_factory=dict)
    bindings: int = 0
    missed: set[Any] = field(default_factory=set)
    dynamic: list[DynamicVariant] = field(default_factory=list)
    # Calls that were refused after a trace, each with the key of the older entry that it did not confirm.
    refused: dict[Any, Miss] = field(default_factory=dict)

    def notice_new_entries(self) -> None:
        for candidates in self.candidates.values():
            candidates.refresh()
            for variant in self.dynamic:
                variant.give_way_to(candidates.all)


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Binding makes many small objects at once. They would set off a full collection, which takes longer than it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            # Left to itself, the collector might take this as its moment for the older generations too.
            gc.collect(0)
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
        self.is_trial = region.trial_cache is not None
        self.cache = region.trial_cache or stores.current()
        self.started = time.perf_counter()
        self.moment = Moment(frame, region.arguments)
        self.name, self.key = frames.identify(frame)
        self.candidates: Candidates | None = None
        self.faults: list[Exception] = []
        self.reported = 0
        self.quarantined = False
        # An entry of an older recorder that fits, where none of this recorder's does.
        self.unconfirmed: Candidate | None = None

    @functools.cached_property
    def watch(self) -> Watch:
        return Watch(self.frame)

    def stored_answer(self, only_if_new: bool = False) -> Any:
        with _collector_paused():
            answer = self.contained(self._from_new_entries if only_if_new else self._from_store)
        self.report_faults()
        return self._checked(answer) if isinstance(answer, Hit) else answer

    def report_faults(self) -> None:
        if self.candidates is not None:
            self.faults += self.candidates.faults
            self.candidates.faults = []
        fresh, self.reported = self.faults[self.reported :], len(self.faults)
        for fault in fresh:
            # An unsigned entry beside the one that is hit is no cause for a warning.
            if not isinstance(fault, Untrusted):
                stores.report_fault(fault)

    def contained(self, step: Any, quietly: bool = False) -> Any:
        """The one boundary of the warm path: whatever goes wrong there is a miss."""
        try:
            return step()
        except PreheatWarning:
            raise
        except Exception as error:
            logger.debug("looking up %s failed", self.name, exc_info=True)
            self.faults += [] if quietly else [error]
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
        listed_at = self.history.listed_at
        self.candidates = self._list()
        answer = self._from_candidates() or self._taken_back()
        # The remote store is asked only after a local miss, and no more often than the local one.
        if not answer and self.candidates and self.history.listed_at != listed_at and self.candidates.fetch():
            return self._from_candidates()
        return answer

    def _from_new_entries(self) -> Any:
        if self.candidates is None:
            return None
        known = {candidate.key for candidate in self.candidates.all}
        if not self.candidates.fetch():
            self.candidates.refresh()
        return self._from_candidates() if any(it.key not in known for it in self.candidates.all) else None

    def _taken_back(self) -> Any:
        return next(filter(None, (variant.take_back(self.frame, self.name) for variant in self.history.dynamic)), None)

    def _from_candidates(self) -> Any:
        self.unconfirmed = None
        for hit in self.candidates.hits(self.moment) if self.candidates else ():
            assert self.candidates is not None
            entry = hit.candidate.entry
            if entry.dynamic_dims and self.is_trial:
                continue
            if entry.dynamic_dims and (answer := self._taken_back()):
                return answer
            needs_trace = hit.candidate.is_older and entry.action is Action.RUN
            if not needs_trace:
                activity.note(hit.candidate.key)
            # An older recorder's decision to skip holds too: a frame that runs as it is cannot give a wrong answer.
            if entry.action is not Action.RUN:
                return verdict.skip(always=True, below=entry.action is Action.SKIP_ALL_BELOW)
            if entry.program and lookup.is_quarantined(hit.candidate.cache, entry.program):
                self.quarantined = True
                continue
            if needs_trace:
                self.unconfirmed = hit.candidate
                return None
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
        guards = verdict.ReplayedGuards(bound.check, self.frame, modules)
        self.history.bindings += 1
        if not self.is_trial:
            self.settle(guards, hit.candidate.entry)
            self._count_hit(hit)
        return verdict.run(code, guards, self.name)

    def settle(self, guards: Any, entry: Entry | None) -> None:
        """Makes a new variant record its calls, and give way to static ones."""
        self.watch.served_by(lambda guard: guards.root.add_epilogue_lambda_guard(guard, ["preheat's recording"], None))
        if entry is not None and entry.dynamic_dims and self.candidates is not None:
            self.history.dynamic.append(DynamicVariant(guards, entry))
            self.history.dynamic[-1].give_way_to(self.candidates.all, but=self.watch.signature)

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
        from preheat.runtime import checking

        self._count_hit(hit)
        order = checking.order_for(hit, self.name)
        return self.region.compiler().trace(self.moment, self.rest, self.is_top, order).verdict
