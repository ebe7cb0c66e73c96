"""Between the profile and one compile: what the compile is told, and what it adds to the profile."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping

from preheat import settings
from preheat.notices import tell
from preheat.profile import histogram, lattice, model, planning
from preheat.profile.lattice import Seen
from preheat.record.steering import Steering
from preheat.replay.compat import Frame
from preheat.runtime import profiling, signatures
from preheat.runtime.observers import Watch

_MOST_CAUSES = 8


def steering_for(frame: Frame, watch: Watch, chooses_dynamic: bool) -> Steering:
    identity, signature = watch.observer.identity, watch.signature
    steering = Steering(names=signatures.tensor_sources(frame.f_locals))
    now = model.seen_in([signature])
    profiled, salvaged = profiling.stored().find(identity, now)
    if salvaged is not None and not watch.observer.served:
        tell("{} was edited since it was profiled: {} of {} inputs still fit".format(identity.name, *salvaged))
    if chooses_dynamic:
        steering.inputs = profiled.inputs
    variants = planning.variants_of(identity.name, profiled, settings.current().static_budget)
    steering.least_recompile_limit = planning.room_for(variants)
    inputs = model.joined(profiled.inputs, now)
    pattern = planning.pattern_of(signature, inputs)
    if alike := {it: count for it, count in profiled.rows.items() if planning.pattern_of(it, inputs) == pattern}:
        steering.hints = dict(planning.typical(alike))
    return steering


def _parsed(stored: Mapping[str, str]) -> dict[str, Seen]:
    return {
        name: Seen._make(tuple(part) if isinstance(part, list) else part for part in json.loads(text))
        for name, text in stored.items()
    }


def learn(watch: Watch, steering: Steering, earlier: Iterable[Mapping[str, str]], traced: Mapping[str, str]) -> None:
    """``earlier`` and ``traced`` are Dynamo's records of sizes. They show globals and attributes too."""
    now = model.seen_in([watch.signature])
    beyond = {name: it for name, it in _parsed(traced).items() if steering.aliases.get(name, name) not in now}
    varying = {name: seen for name, seen in beyond.items() if seen.varies and not name.endswith("._base")}
    before = model.seen_in(watch.observer.served)
    for each in map(_parsed, earlier):
        before = model.joined(
            before, {name: it for name, it in each.items() if name in varying or not watch.observer.served}
        )
    current = now | varying
    causes = [it for name in current if name in before for it in lattice.changes(name, before[name], current[name])]
    if not causes and watch.observer.served:
        # A size of 0 or 1 is a constant even in a dynamic dimension.
        old, new = (histogram.numbers(it) for it in (watch.observer.served[-1], watch.signature))
        causes = [
            lattice.Change(axis[0], f"size({axis[1]})", str(old[axis]), str(size))
            for axis, size in new.items()
            if axis[1] is not None and min(old.get(axis, size), 2) != min(size, 2)
        ]
    watch.observer.note_compile(varying, causes[:_MOST_CAUSES])
