"""``--check``: a frame that would be a direct hit is compiled afresh as well, and the two graphs are compared."""

from __future__ import annotations

import functools
from typing import Any

from preheat.compat.evaluator import Frame, Verdict
from preheat.counters import Outcome, Reason
from preheat.entry.records import GraphGlobal, Quarantine
from preheat.errors import Damaged, StoreError
from preheat.host import events, stores
from preheat.notices import tell, warn_once
from preheat.record import check
from preheat.record.graph.builder import BuiltGraph
from preheat.record.request import CompileRequest
from preheat.replay.guards.paths import Values
from preheat.replay.lookup import Candidate
from preheat.replay.program import programs
from preheat.runtime.serve.arrival import Arrival
from preheat.runtime.serve.turn import Turn
from preheat.store.cache import Cache


def compile_beside(arrival: Arrival, candidate: Candidate) -> Verdict:
    """Returns a fresh compile of the frame, which compares its graph with the stored one at its first call.

    The program runs on the fresh compile, so its side effects happen once and its answer is right either way.
    """
    compiler, request = arrival.options.compiler, _request(candidate, arrival.name, arrival.frame)
    with Turn.get().taken():
        return compiler.trace(arrival.query(), arrival.dynamo_args, arrival.is_top, request).verdict


def _request(candidate: Candidate, name: str, frame: Frame) -> CompileRequest:
    body, cache = candidate.body, candidate.cache
    assert body is not None
    stored = next(each for each in body.globals.values() if isinstance(each, GraphGlobal))

    def inspect(built: BuiltGraph) -> Any:
        if built.facts is None or built.facts.has_side_effects or (built.lifted and built.may_change_lifted):
            warn_once("check", f"{name} was not checked: its graph cannot be run twice without harm")
            return built.call
        values = Values(body.guards.paths, frame, body.guards.imports)
        try:
            call = programs.load(cache, stored.program, [values[path] for path in stored.lifted], stored.without_modes)
        except Damaged as fault:
            stores.report_fault(fault)
            return built.call
        return check.comparing(built, call, stored.inputs, functools.partial(_conclude, cache, name, stored.program))

    return CompileRequest(earlier=[body], reuse=False, inspect=inspect)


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
