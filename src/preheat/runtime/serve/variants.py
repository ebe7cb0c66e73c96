"""Registers and counts the variants that this process has loaded or traced."""

from __future__ import annotations

import weakref

from preheat.compat.evaluator import Verdict
from preheat.counters import Counters, Outcome
from preheat.entry.records import Entry
from preheat.host import events
from preheat.replay.lookup import Candidate, Candidates
from preheat.runtime.observe import outermost
from preheat.runtime.serve import faults
from preheat.runtime.serve.arrival import Arrival
from preheat.runtime.serve.eager.follower import Follower
from preheat.runtime.serve.static_first import DynamicVariant


def register(arrival: Arrival, verdict: Verdict, entry: Entry | None, candidates: Candidates | None) -> None:
    """Has the variant count its calls for the profile, and turn down the sizes that a static variant is stored for."""
    guards = verdict.guarded_code.guard_manager

    def add_guards() -> None:
        arrival.calls.count_through(lambda it: guards.root.add_epilogue_lambda_guard(it, ["preheat's recording"], None))
        if entry is not None and entry.dynamic_dims and candidates is not None:
            arrival.state.note_dynamic(variant := DynamicVariant(guards, entry))
            variant.exclude_sizes_of(candidates.all, but=arrival.calls.signature)

    faults.or_warn(add_guards)


def mark_uncompiled(arrival: Arrival, verdict: Verdict, code: str) -> None:
    """Has a variant whose graph runs eagerly count its calls as eager, and stand down when a new entry is stored."""
    state, changed_at = weakref.ref(arrival.state), arrival.state.changed_at

    def is_still_needed(_: object) -> bool:
        if is_needed := getattr(state(), "changed_at", changed_at) == changed_at:
            outermost.note_eager()
        return is_needed

    def mark() -> None:
        guards = verdict.guarded_code.guard_manager
        guards.root.add_epilogue_lambda_guard(is_still_needed, ["an entry has been stored since"], None)
        Follower.get().watch(arrival, code, has_missed=True)
        Follower.get().send_call(arrival.cache)

    outermost.note_eager()
    faults.or_warn(mark)


def count_hit(arrival: Arrival, candidate: Candidate) -> None:
    """Reports a direct hit, unless the entry has served this frame before or has no graph."""
    is_new = arrival.state.note_served(candidate.key, candidate.body)
    if is_new and candidate.entry.program and candidate.key not in Counters.get().counted_entries:
        seconds = round(arrival.seconds(), 3)
        saved = round(max(0, candidate.entry.seconds - seconds), 2)
        events.report(events.make(arrival.name, Outcome.DIRECT_HIT, seconds=seconds, saved=saved))
