"""How one profile differs from another."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from preheat.profile import histogram
from preheat.profile.model import FrameProfile, Profile
from preheat.profile.names import axis_name, input_name
from preheat.profile.planner import pattern_of, variants_of


@dataclass(frozen=True)
class Drift:
    """How one frame's calls differ between two profiles."""

    frame: str
    # The share of calls that would have to change size, by a power of two or so, to make the two alike.
    distance: float
    # The share of the later calls that no variant of the earlier plan serves.
    uncovered: float
    changes: list[str]


def _shares(frame: FrameProfile) -> dict[Hashable, float]:
    shares: dict[Hashable, float] = collections.defaultdict(float)
    calls = frame.calls
    for signature, count in frame.rows.items():
        shares[histogram.bucket(signature)] += count.calls / calls
    return shares


def _changes(before: FrameProfile, after: FrameProfile) -> Iterator[str]:
    for source in sorted({*before.inputs, *after.inputs}):
        old, new = (str(frame.inputs.get(source, "absent")) for frame in (before, after))
        if old != new:
            yield f"{input_name(source)}: {old} -> {new}"
    spreads = [histogram.marginals(frame.rows) for frame in (before, after)]
    for axis in (it for it in spreads[0] if it in spreads[1]):
        old, new = (" to ".join(map(str, sorted({min(it[axis]), max(it[axis])}))) for it in spreads)
        if old != new and " to " in old + new:
            yield f"{axis_name(axis)}: {old} -> {new}"


def _drift(name: str, before: FrameProfile, after: FrameProfile) -> Drift:
    old, new = _shares(before), _shares(after)
    distance = sum(abs(old.get(it, 0) - new.get(it, 0)) for it in {*old, *new}) / 2
    planned = {variant.pattern for variant in variants_of(name, before, budget=0)}
    missed = sum(count.calls for it, count in after.rows.items() if pattern_of(it, before.inputs) not in planned)
    return Drift(name, round(distance, 4), round(missed / max(1, after.calls), 4), list(_changes(before, after)))


def drift(before: Profile, after: Profile) -> list[Drift]:
    found, later = [], after.latest()
    for identity, frame in later.items():
        earlier = before.find(identity, frame.inputs)
        if identity not in before.frames and earlier.salvaged is None:
            found.append(Drift(identity.name, 1.0, 1.0, ["it is new"]))
            continue
        found.append(_drift(identity.name, earlier.frame, frame))
        if earlier.salvaged:
            found[-1].changes.insert(0, "it was edited; {} of {} inputs still fit".format(*earlier.salvaged))
    still_there = {identity[:2] for identity in later}
    return found + [Drift(it.name, 1.0, 0.0, ["it is gone"]) for it in before.latest() if it[:2] not in still_there]
