"""Builds a static variant for a hot signature, and keeps it only if it is faster than the general one."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

from preheat import settings
from preheat.compat import inductor, version
from preheat.entry import target
from preheat.entry.digest import of_inputs
from preheat.entry.records import Entry
from preheat.errors import StoreError
from preheat.host import stores
from preheat.profile.histogram import Signature
from preheat.profile.storage import Trial
from preheat.runtime.ahead import products
from preheat.runtime.ahead.rehearsal import ExampleCall
from preheat.runtime.ahead.results import Result
from preheat.runtime.ahead.static_only import CompileStatic, ConfirmStatic, Staged, StagingCache, StaticEntries
from preheat.runtime.serve.region import Region
from preheat.store.cache import Cache

LEAST_SPEED_UP = 1.05
# With more than this in matrix products, the rest would have to lose a third of its time.
_MOST_IN_PRODUCTS = 0.85
_ROUNDS = range(9, 2001)
_SECONDS = 1.0


def _speed_up(call: ExampleCall, signature: Signature, static: Region) -> float:
    """Returns how many times as fast the static variant is. The two take turns, since a machine's speed varies."""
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


def _lookup(call: ExampleCall, signature: Signature) -> str:
    identity, machine = call.top.counter.identity, (version.torch_build(), sorted(target.cpu_features()))
    options = sorted((name, it) for name, it in call.region.options.arguments.items() if isinstance(it, str | bool))
    return of_inputs(
        tuple(identity), repr(signature), repr(call.outer.traits), options, machine, settings.current().target
    )


def timed_before(call: ExampleCall, signature: Signature, cache: Cache) -> str:
    """Returns what an earlier build found of a static variant that it dropped, or ""."""
    cache.fetch(Trial, lookup := _lookup(call, signature))
    earlier = cache.find(Trial, lookup).records.values()
    return next((f"{each.speed_up:.2f} x as fast when it was timed before" for each in earlier), "")


def why_hopeless(call: ExampleCall, signature: Signature) -> str:
    """Returns why a static variant is not worth a compile, or "". The general variant must be loaded."""
    arguments = call.region.options.arguments
    # These choose or pack a product's kernel by its sizes.
    if "max-autotune" in arguments.get("mode", "") or arguments.get("options") or inductor.tunes_products():
        return ""
    share = products.share(lambda: call.again(signature))
    return f"not built: matrix products take {share:.0%} of its time" if share >= _MOST_IN_PRODUCTS else ""


def try_static(
    call: ExampleCall, signature: Signature, cache: Cache, staged: Sequence[Staged] = ()
) -> tuple[Result, str]:
    """Builds and times a static variant, and stores it if it is faster. Returns the outcome and a remark on it.

    ``staged`` is what a worker has built of it.
    """
    if why := timed_before(call, signature, cache):
        return Result.DROPPED, why
    if not staged and call.lacks_entry(signature, StaticEntries(cache)) and (why := why_hopeless(call, signature)):
        return Result.DROPPED, why
    staging, policy = StagingCache.holding(cache, staged) if staged else StagingCache(cache), CompileStatic()
    policy.compiled = int(any(isinstance(record, Entry) and record.program for _, record, _ in staging.writes))
    static = Region(call.region.options, lambda: policy, lambda: staging)
    call.again(signature, static)
    if not (policy.loaded or policy.compiled):
        return Result.SKIPPED, "Dynamo compiles nothing for it"
    entries = [record for _, record, _ in staging.writes if isinstance(record, Entry) and record.program]
    if not policy.compiled:
        return Result.LOADED, ""
    if all(entry.dynamic_dims for entry in entries):
        return Result.SKIPPED, "its sizes are marked dynamic" if entries else "it cannot be stored"
    speed_up = round(_speed_up(call, signature, static), 2)
    is_kept = speed_up >= LEAST_SPEED_UP
    try:
        for write in staging.writes if is_kept else [(_lookup(call, signature), Trial(speed_up=speed_up), {})]:
            cache.publish(*write)
    except (OSError, StoreError) as fault:
        stores.report_fault(fault)
        return Result.FAILED, f"it could not be stored: {fault}"
    return Result.COMPILED if is_kept else Result.DROPPED, f"{speed_up:.2f} x as fast as the general variant"


def confirm_static(call: ExampleCall, signature: Signature, cache: Cache) -> None:
    """Confirms the static variant that an older recorder stored for a signature, and compiles nothing."""
    view = StaticEntries(cache)
    call.again(signature, Region(call.region.options, ConfirmStatic, lambda: view))
