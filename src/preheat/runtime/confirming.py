"""Serves a frame that only an entry of an older recorder fits: by one trace, whose result is stored in its place.

The trace *confirms* the entry if all the native code that it needs is stored. If not, the frame has missed.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, cast

from msgspec.structs import replace

from preheat.counters import Outcome, Reason
from preheat.entry.digest import ContentDigest, of_inputs
from preheat.entry.records import Entry, Record
from preheat.notices import logger
from preheat.record.dynamo import Traced
from preheat.record.order import Order
from preheat.replay import frames, verdict
from preheat.replay.lookup import Candidate, Miss
from preheat.runtime import compiling, events, missing, ranks, retracing, stores
from preheat.runtime.serve import Visit
from preheat.store import activity
from preheat.store.cache import Cache

_REFUSING = ("error", "stance")
_STALE = "an earlier release stored its entry, and a trace did not confirm it: it needs code that is not stored"
_AT_LIMIT = "an earlier release stored its entry, and Dynamo's recompile limit allows no trace to confirm it"


class _Replacing:
    """A cache that marks each entry that it is given as the replacement of an older one."""

    def __init__(self, older: Candidate) -> None:
        self._older = older

    def __getattr__(self, name: str) -> Any:
        return getattr(self._older.cache, name)

    def publish(self, lookup: str, record: Record, blobs: Mapping[ContentDigest, bytes], share: bool = True) -> str:
        cache = self._older.cache
        if isinstance(record, Entry):
            # What a hit saves is the first compile, not this trace.
            record = replace(record, replaces=self._older.key, seconds=max(record.seconds, self._older.entry.seconds))
        # Otherwise each process would add one more entry that none of them loads.
        return (
            cache.publish(lookup, record, blobs, share) if _trusts_itself(cache) else cache.hold(lookup, record, blobs)
        )


def _trusts_itself(cache: Cache) -> bool:
    return cache.verifier is None or (
        cache.signer is not None and cache.signer.public_key in cache.verifier.public_keys
    )


def _why_not_kept(cache: Cache) -> str:
    if cache.readonly and (cache.remote is None or cache.remote.readonly):
        return "the store is read-only"
    return "" if _trusts_itself(cache) else "trusted_keys is set, and this process has no signing_key"


@functools.cache
def _give_notice(why: str) -> None:
    """Logs once. It is no PreheatWarning, since `strict` must not fail a store that was whole when it was built."""
    logger.warning(
        "preheat: entries of an earlier release are confirmed by a trace at each start, because %s. "
        "To upgrade them, run `preheat build SCRIPT` where the store is built, and ship it or its bundle again",
        why,
    )


def _may_build(visit: Visit) -> bool:
    # A static variant that has to be compiled anew is kept only if a trial shows that it is still faster.
    return visit.on_miss == "compile" and not visit.is_trial


def answer(visit: Visit) -> Any:
    """Returns the verdict for a frame that ``visit.unconfirmed`` fits. Of several processes, one makes the trace."""
    older = visit.unconfirmed
    assert older is not None
    miss = visit.history.refused.get((older.key, frames.call_signature(visit.frame)))
    if miss is not None and visit.on_miss in _REFUSING:
        return _refused(visit, miss)
    may_build = _may_build(visit)
    order = Order(cast(Cache, _Replacing(older)), may_build=may_build, reuse=not visit.quarantined)
    with contextlib.ExitStack() as held:
        if not _why_not_kept(older.cache):
            # With may_build in the key, a process that must not compile never waits for one that does.
            turn = held.enter_context(stores.lease(of_inputs(older.key, may_build), ranks.longest_wait()))
            if found := visit.stored_answer(only_if_new=True):
                return found
            order = dataclasses.replace(order, stop_sharing=held.close)
            if may_build and not turn.timed_out:
                order = dataclasses.replace(order, lease=functools.partial(stores.lease, wait=ranks.longest_wait()))
        traced = retracing.trace(visit, older, order)
    if traced.outcome in (Outcome.GRAPH_HIT, Outcome.TRACED):
        return _confirmed(visit, older, traced)
    if traced.outcome is None and verdict.is_plain_skip(traced.verdict):
        # Dynamo now leaves the frame alone, which is no miss.
        return traced.verdict
    return traced.verdict if visit.is_trial else _missed(visit, older, traced)


def _adopt(visit: Visit, older: Candidate, traced: Traced) -> None:
    """Makes the traced variant one of this process's, as a loaded one would be."""
    assert visit.candidates is not None
    # A later compile goes on from the sizes that this variant has seen.
    visit.history.served[traced.key or older.key] = older.body
    visit.contained(visit.candidates.refresh)
    if not visit.is_trial:
        visit.contained(lambda: visit.settle(traced.verdict.guarded_code.guard_manager, traced.entry))
    visit.report_faults()


def _confirmed(visit: Visit, older: Candidate, traced: Traced) -> Any:
    _adopt(visit, older, traced)
    why_not_kept = _why_not_kept(older.cache)
    if why_not_kept or not traced.key:
        # The next process needs it again, so it must not be evicted, or left out of a job's bundle.
        activity.note(older.key)
    costs = compiling.costs(visit, traced)
    costs["saved"] = round(max(0, older.entry.seconds - costs["seconds"]), 2)
    events.report(events.make(visit.name, traced.outcome, confirmed=True, unstored=traced.unstored, **costs))
    for error in traced.errors:
        stores.report_fault(error)
    if why_not_kept:
        _give_notice(why_not_kept)
    return traced.verdict


def _missed(visit: Visit, older: Candidate, traced: Traced) -> Any:
    assert visit.candidates is not None
    miss = Miss(Reason.RELEASE, [_AT_LIMIT if traced.outcome is None else _STALE])
    if traced.outcome is not None and visit.candidates.is_replaced(older):
        # Its replacement checks more, and so can name what has changed since.
        miss = missing.explained(visit)
    if visit.on_miss in _REFUSING:
        for error in traced.errors:
            stores.report_fault(error)
        miss.differences += missing.passed_over(traced.errors)
        visit.history.refused[older.key, frames.call_signature(visit.frame)] = miss
        return _refused(visit, miss)
    if traced.outcome is None:
        traced.outcome = Outcome.EAGER_FALLBACK
    else:
        _adopt(visit, older, traced)
    compiling.report(visit, traced, miss)
    return traced.verdict


def _refused(visit: Visit, miss: Miss) -> Any:
    if visit.on_miss == "error":
        missing.refuse(visit, miss)
    # The stance raises torch's own error, which cannot hold our reason.
    events.report(missing.event_for(visit, Outcome.ERROR, miss))
    return visit.region.compiler().unrecorded(visit.frame, visit.rest, visit.is_top)
