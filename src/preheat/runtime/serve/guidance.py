"""Steers a compile by the profile, and adds to the profile what the compile has found."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping

from preheat import settings
from preheat.compat.evaluator import Frame
from preheat.notices import tell
from preheat.profile import histogram, lattice, live, model, planner
from preheat.profile.lattice import Seen
from preheat.record.trace.steering import Steering
from preheat.runtime.observe import signatures
from preheat.runtime.observe.calls import FrameCalls

_MOST_CAUSES = 8


def steering_for(frame: Frame, calls: FrameCalls, chooses_dynamic: bool) -> Steering:
    identity, signature = calls.counts.identity, calls.signature
    steering = Steering(names=signatures.tensor_sources(frame.f_locals))
    now = model.seen_in([signature])
    profiled, salvaged = live.stored().find(identity, now)
    if salvaged is not None and not calls.counts.served:
        tell("{} was edited since it was profiled: {} of {} inputs still fit".format(identity.name, *salvaged))
    if chooses_dynamic:
        steering.inputs = profiled.inputs
    variants = planner.variants_of(identity.name, profiled, settings.current().static_budget)
    steering.least_recompile_limit = planner.recompile_limit_for(variants)
    inputs = model.joined(profiled.inputs, now)
    pattern = planner.pattern_of(signature, inputs)
    if alike := {it: count for it, count in profiled.rows.items() if planner.pattern_of(it, inputs) == pattern}:
        steering.hints = dict(planner.typical(alike))
    return steering


def _parsed(stored: Mapping[str, str]) -> dict[str, Seen]:
    return {
        name: Seen._make(tuple(part) if isinstance(part, list) else part for part in json.loads(text))
        for name, text in stored.items()
    }


def learn(
    calls: FrameCalls, steering: Steering, earlier: Iterable[Mapping[str, str]], traced: Mapping[str, str]
) -> None:
    """Adds to the profile which inputs varied in a compile, and what caused it.

    ``earlier`` and ``traced`` are Dynamo's records of sizes. They show globals and attributes too.
    """
    if not settings.current().record:
        return
    now = model.seen_in([calls.signature])
    beyond = {name: it for name, it in _parsed(traced).items() if steering.aliases.get(name, name) not in now}
    varying = {name: seen for name, seen in beyond.items() if seen.varies and not name.endswith("._base")}
    before = model.seen_in(calls.counts.served)
    for each in map(_parsed, earlier):
        before = model.joined(
            before, {name: it for name, it in each.items() if name in varying or not calls.counts.served}
        )
    current = now | varying
    causes = [it for name in current if name in before for it in lattice.changes(name, before[name], current[name])]
    if not causes and calls.counts.served:
        # A size of 0 or 1 is a constant even in a dynamic dimension.
        old, new = (histogram.numbers(it) for it in (calls.counts.served[-1], calls.signature))
        causes = [
            lattice.Change(axis[0], f"size({axis[1]})", str(old[axis]), str(size))
            for axis, size in new.items()
            if axis[1] is not None and min(old.get(axis, size), 2) != min(size, 2)
        ]
    calls.counts.note_compile(varying, causes[:_MOST_CAUSES])
    live.LiveProfile.get().note_change()
