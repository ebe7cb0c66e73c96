"""``--check``: a frame that would be a direct hit is compiled afresh as well, and the two graphs are compared."""

from __future__ import annotations

import functools
from typing import Any

from preheat.counters import Outcome, Reason
from preheat.entry.records import GraphGlobal, Quarantine
from preheat.errors import Damaged, StoreError
from preheat.notices import tell, warn_once
from preheat.record import check
from preheat.record.backend import Built
from preheat.record.order import Order
from preheat.replay import programs
from preheat.replay.lookup import Hit
from preheat.runtime import events, stores
from preheat.store.cache import Cache


def order_for(hit: Hit, name: str) -> Order:
    """The program runs on the fresh compile, so its side effects happen once and its answer is right either way."""
    body, cache = hit.candidate.body, hit.candidate.cache
    assert body is not None
    stored = next(each for each in body.globals.values() if isinstance(each, GraphGlobal))

    def inspect(built: Built) -> Any:
        if built.facts is None or built.facts.has_side_effects or built.lifted:
            warn_once("check", f"{name} was not checked: its graph cannot be run twice without harm")
            return built.call
        try:
            call = programs.load(cache, stored.program, (), stored.without_modes)
        except Damaged as fault:
            stores.report_fault(fault)
            return built.call
        return check.comparing(built, call, stored.inputs, functools.partial(_conclude, cache, name, stored.program))

    return Order(earlier=[body], reuse=False, inspect=inspect)


def _conclude(cache: Cache, name: str, program: str, finding: str) -> None:
    if not finding:
        tell(f"{name} was checked, and agrees with a fresh compile")
        return
    done = "The store is read-only, so remove the entry where it was built" if cache.readonly else "It is quarantined"
    try:
        cache.publish(program, Quarantine(name=name, finding=finding), {})
    except (OSError, StoreError) as fault:
        done = f"It could not be quarantined: {fault}"
    events.report(events.make(name, Outcome.COMPILE, Reason.QUARANTINED, differences=[finding]))
    warn_once(f"check {program}", f"the stored graph of {name} disagrees with a fresh compile: {finding}. {done}")
