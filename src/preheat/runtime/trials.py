"""Builds a static variant for a hot signature, and keeps it only if it is faster than the general one."""

from __future__ import annotations

import statistics
from collections.abc import Mapping
from typing import Any, cast

from preheat import settings
from preheat.entry import target
from preheat.entry.digest import ContentDigest, of_inputs
from preheat.entry.records import Entry, Record
from preheat.errors import StoreError
from preheat.profile.histogram import Signature
from preheat.profile.storage import Trial
from preheat.replay import compat
from preheat.runtime import stores
from preheat.runtime.region import Region
from preheat.runtime.rehearsal import Call
from preheat.store.cache import Cache

LEAST_SPEED_UP = 1.05
_ROUNDS = range(9, 2001)
_SECONDS = 1.0


class _Withheld:
    """A cache whose writes wait for a decision."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self.writes: list[tuple[str, Record, dict[ContentDigest, bytes]]] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)

    def publish(self, lookup: str, record: Record, blobs: Mapping[ContentDigest, bytes], share: bool = True) -> str:
        self.writes.append((lookup, record, dict(blobs)))
        return ""


def _speed_up(call: Call, signature: Signature, static: Region) -> float:
    """The two take turns, so that a change in the machine's speed falls on both."""
    ratios: list[float] = []
    spent = 0.0
    while len(ratios) < _ROUNDS.start or (spent < _SECONDS and len(ratios) + 1 in _ROUNDS):
        order = (call.region, static) if len(ratios) % 2 else (static, call.region)
        times = {region: call.again(signature, region) for region in order}
        ratios.append(times[call.region] / times[static])
        spent += sum(times.values())
    # A gain that a quarter of the rounds do not show is noise.
    lowest, median, _ = statistics.quantiles(ratios, n=4)
    return median if lowest > 1 else min(median, 1.0)


def try_static(call: Call, signature: Signature, cache: Cache) -> tuple[str, str]:
    """The outcome, and a word on it."""
    identity, machine = call.top.recorder.observer.identity, (compat.torch_build(), sorted(target.cpu_features()))
    options = sorted((name, it) for name, it in call.region.arguments.items() if isinstance(it, str | bool))
    lookup = of_inputs(tuple(identity), repr(signature), call.kind, options, machine, settings.current().target)
    cache.fetch(Trial, lookup)
    if earlier := cache.find(Trial, lookup).records:
        return "dropped", f"{next(iter(earlier.values())).speed_up:.2f} x as fast when it was timed before"
    withheld = _Withheld(cache)
    static = call.region.for_trial(cast(Cache, withheld))
    call.again(signature, static)
    if not static.variants_served:
        return "skipped", "Dynamo compiles nothing for it"
    entries = [record for _, record, _ in withheld.writes if isinstance(record, Entry) and record.program]
    if not static.compiled:
        return "loaded", ""
    if all(entry.dynamic_dims for entry in entries):
        return "skipped", "its sizes are marked dynamic" if entries else "it cannot be stored"
    speed_up = round(_speed_up(call, signature, static), 2)
    is_kept = speed_up >= LEAST_SPEED_UP
    try:
        for write in withheld.writes if is_kept else [(lookup, Trial(speed_up=speed_up), {})]:
            cache.publish(*write)
    except (OSError, StoreError) as fault:
        stores.report_fault(fault)
        return "failed", f"it could not be stored: {fault}"
    return "compiled" if is_kept else "dropped", f"{speed_up:.2f} x as fast as the general variant"
