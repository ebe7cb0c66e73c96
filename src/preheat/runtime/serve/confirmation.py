"""Serves a frame that only an entry of an older recorder fits. It is traced once, and the result replaces the entry.

The trace *confirms* the entry if all the native code that it needs is stored. If not, the frame has missed.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from preheat import notices, process
from preheat.counters import Outcome, Reason
from preheat.entry.digest import ContentDigest, of_inputs
from preheat.entry.records import Entry, Record
from preheat.host import events, stores
from preheat.record import retrace
from preheat.record.compiler import TraceResult
from preheat.record.request import CompileRequest
from preheat.record.trace.steering import Steering
from preheat.replay import verdict
from preheat.replay.lookup import Candidate, Candidates, Explanation
from preheat.runtime.serve import compilation, faults, guidance, misses, variants
from preheat.runtime.serve.answers import Answer, Miss, Skip
from preheat.runtime.serve.arrival import Arrival
from preheat.store.cache import Cache, CacheView

_STALE = "an earlier release stored its entry, and a trace did not confirm it: it needs code that is not stored"
_AT_LIMIT = "an earlier release stored its entry, and Dynamo's recompile limit allows no trace to confirm it"


class _ReplacingCache(CacheView):
    """Marks each entry that it is given as the replacement of an older one."""

    def __init__(self, older: Candidate) -> None:
        super().__init__(older.cache)
        self._older = older

    def publish(self, lookup: str, record: Record, blobs: Mapping[ContentDigest, bytes], share: bool = True) -> str:
        if isinstance(record, Entry):
            # What a hit saves is the first compile, not this trace.
            record = replace(record, replaces=self._older.key, seconds=max(record.seconds, self._older.entry.seconds))
        if self.inner.trusts_itself:
            return self.inner.publish(lookup, record, blobs, share)
        # Otherwise each process would add one more entry that none of them loads.
        return self.hold(lookup, record, blobs)


def _why_not_kept(cache: Cache) -> str:
    if cache.keeps_nothing:
        return "the store is read-only"
    return "" if cache.trusts_itself else "trusted_keys is set, and this process has no signing_key"


@dataclass(frozen=True)
class ConfirmingTrace:
    """The trace that was made for an older entry."""

    arrival: Arrival
    miss: Miss
    older: Candidate
    candidates: Candidates
    traced: TraceResult

    @property
    def is_confirmed(self) -> bool:
        return self.traced.outcome in (Outcome.GRAPH_HIT, Outcome.TRACED)

    def adopt(self) -> None:
        """Makes the traced variant one of this process's, as a loaded one would be."""
        self.arrival.state.has_traced = True
        # A later compile goes on from the sizes that this variant has seen.
        self.arrival.state.note_served(self.traced.key or self.older.key, self.older.body)
        faults.or_warn(self.candidates.refresh)
        if self.traced.outcome is Outcome.EAGER_FALLBACK:
            variants.mark_uncompiled(self.arrival, self.traced.verdict, self.miss.query.code)
        variants.register(self.arrival, self.traced.verdict, self.traced.entry, self.candidates)
        faults.report(self.candidates.take_faults())

    def report_confirmed(self) -> None:
        traced, why_not_kept = self.traced, _why_not_kept(self.older.cache)
        if why_not_kept or not traced.key:
            # The next process needs it again, so it must not be evicted, or left out of a job's bundle.
            process.note_use(self.older.key)
        costs = compilation.costs(self.arrival, traced)
        costs["saved"] = round(max(0, self.older.entry.seconds - costs["seconds"]), 2)
        events.report(events.make(self.arrival.name, traced.outcome, confirmed=True, unstored=traced.unstored, **costs))
        for error in traced.errors:
            stores.report_fault(error)
        if why_not_kept and notices.is_first(why_not_kept):
            # It is no PreheatWarning, since `strict` must not fail a store that was whole when it was built.
            notices.logger.warning(
                "preheat: entries of an earlier release are confirmed by a trace at each start, because %s. "
                "To upgrade them, run `preheat build SCRIPT` where the store is built, and ship it or its bundle again",
                why_not_kept,
            )

    def explain(self) -> Explanation:
        """Returns why the entry was not confirmed."""
        if self.traced.outcome is None:
            return Explanation(Reason.RELEASE, [_AT_LIMIT])
        if self.candidates.is_replaced(self.older):
            # Its replacement checks more, and so can name what has changed since.
            return misses.explain(self.arrival, self.miss)
        return Explanation(Reason.RELEASE, [_STALE])

    def accept_as_miss(self, wanted_compile: bool) -> None:
        """Keeps whatever the trace came to, and reports it as a miss."""
        why = self.explain()
        if self.traced.outcome is None:
            self.traced.outcome = Outcome.EAGER_FALLBACK
        else:
            self.adopt()
        compilation.report(self.arrival, self.traced, why, wanted_compile)


def attempt(arrival: Arrival, miss: Miss, may_build: bool) -> ConfirmingTrace | Answer:
    """Traces the frame that ``miss.unconfirmed`` fits. Of several processes, one does so, and the others get a hit."""
    older, candidates = miss.unconfirmed, miss.candidates
    assert older is not None and candidates is not None
    # With may_build in the key, a process that must not compile never waits for one that does.
    lease_key = None if _why_not_kept(older.cache) else of_inputs(older.key, may_build)
    with compilation.shared(arrival, miss, lease_key) as sharing:
        if not isinstance(found := sharing.found, Miss):
            return found
        request = CompileRequest(
            _ReplacingCache(older),
            steering=_steering(arrival, older, len(candidates.all)),
            reuse=not found.is_quarantined,
            may_build=may_build,
            lease=sharing.lease_graph if may_build else contextlib.nullcontext,
            stop_sharing=sharing.stop,
        )
        with retrace.as_stored(older, found.query, request) as request:
            traced = arrival.options.compiler.trace(found.query, arrival.dynamo_args, arrival.is_top, request)
    if traced.outcome is None and verdict.is_plain_skip(traced.verdict):
        # Dynamo now leaves the frame alone, which is no miss.
        return Skip(traced.verdict)
    return ConfirmingTrace(arrival, found, older, candidates, traced)


def _steering(arrival: Arrival, older: Candidate, entries: int) -> Steering:
    def as_stored() -> Steering:
        return retrace.tuned_as(older, guidance.steering_for(arrival.frame, arrival.calls, chooses_dynamic=False))

    has_dynamic_graph = older.entry.dynamic_dims and older.entry.program
    steering = (faults.or_warn(as_stored) if has_dynamic_graph else None) or Steering()
    # Loading these variants met no limit, so tracing them must not.
    steering.least_recompile_limit = max(arrival.options.recompile_limit, entries + arrival.state.loaded_variants + 1)
    return steering
