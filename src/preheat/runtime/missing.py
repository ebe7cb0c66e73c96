"""A frame that has no direct hit: why not, and whatever ``on_miss`` says."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any, NoReturn

from preheat.counters import Outcome, Reason
from preheat.errors import CacheMiss, Damaged, Gone, NewerFormat, PreheatError, Untrusted
from preheat.replay import frames, verdict
from preheat.replay.lookup import Miss
from preheat.runtime import events, stores
from preheat.runtime.serve import Visit
from preheat.store import journal

_MAX_REMEMBERED_MISSES = 1024


def is_damage(fault: Exception) -> bool:
    return isinstance(fault, Damaged) and not isinstance(fault, Gone)


def passed_over(faults: Iterable[Exception]) -> list[str]:
    """Returns a line for each kind of record that only a later release can use."""
    lines = (f"a record of a later release was passed over: {it}" for it in faults if isinstance(it, NewerFormat))
    return list(dict.fromkeys(lines))


def explained(visit: Visit) -> Miss:
    if visit.is_trial:
        return Miss(Reason.SHAPE, ["it is dynamic, and a static variant was wanted for a hot shape"])
    miss = Miss(Reason.NEW)
    if visit.candidates is not None:
        miss = visit.contained(functools.partial(visit.candidates.explain, visit.moment)) or miss
        visit.report_faults()
    if visit.quarantined:
        return Miss(Reason.QUARANTINED, ["--check found it wrong, and quarantined it"])
    if untrusted := [fault for fault in visit.faults if isinstance(fault, Untrusted)]:
        stores.report_fault(untrusted[0])
        if miss.reason is Reason.NEW:
            return Miss(Reason.UNTRUSTED, ["its stored entry is not signed by a trusted key"])
    if miss.reason is Reason.NEW and (later := passed_over(visit.faults)):
        return Miss(Reason.RELEASE, later)
    if miss.reason is Reason.NEW and visit.cache is not None and visit.cache.outage is not None:
        return Miss(Reason.REMOTE, [f"the local store had no entry, and the remote one {visit.cache.outage}"])
    if damage := [str(fault) for fault in visit.faults if is_damage(fault)]:
        return Miss(Reason.DAMAGED, [f"it is damaged: {damage[0]}"], miss.siblings, miss.fitting)
    return miss


def event_for(visit: Visit, outcome: Outcome, miss: Miss, **details: Any) -> journal.Event:
    return events.make(visit.name, outcome, miss.reason, differences=miss.differences, **details)


def refuse(visit: Visit, miss: Miss) -> NoReturn:
    event = event_for(visit, Outcome.ERROR, miss)
    events.report(event)
    raise CacheMiss("\n  ".join([f"no stored entry fits {visit.name}, and on_miss is 'error'", *journal.causes(event)]))


def answer(visit: Visit) -> Any:
    if visit.unconfirmed is not None and visit.region.only_confirms == visit.is_trial:
        from preheat.runtime import confirming

        return confirming.answer(visit)
    if visit.region.only_confirms:
        return verdict.skip(always=False, below=True)
    signature = frames.call_signature(visit.frame) if visit.on_miss == "eager" else None
    if signature in visit.history.missed:
        return verdict.skip(always=False, below=True)
    compiler = visit.region.compiler()
    if compiler.never_traces(visit.frame):
        if visit.cache is not None:
            try:
                compiler.remember_skip(visit.moment, visit.cache)
            except (OSError, PreheatError) as fault:
                stores.report_fault(fault)
        return verdict.skip(always=True)
    if compiler.would_skip(visit.frame, visit.is_top):
        return verdict.skip(always=True)
    if visit.on_miss == "compile":
        from preheat.runtime import compiling

        return compiling.awaited_or_compiled(visit)
    if visit.on_miss == "stance":
        return compiler.unrecorded(visit.frame, visit.rest, visit.is_top)
    if visit.on_miss == "error":
        refuse(visit, explained(visit))
    if len(visit.history.missed) < _MAX_REMEMBERED_MISSES:
        visit.history.missed.add(signature)
        events.report(event_for(visit, Outcome.EAGER_FALLBACK, explained(visit)))
    return verdict.skip(always=False, below=True)
