"""Compiles a frame that has missed, unless another process is doing so."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import time
from typing import Any

from preheat import settings
from preheat.counters import Outcome, Reason
from preheat.entry.digest import of_inputs
from preheat.errors import NewerFormat
from preheat.notices import warn_once
from preheat.record import kernels
from preheat.record.dynamo import Traced
from preheat.record.order import Order
from preheat.record.steering import Steering
from preheat.replay import compat
from preheat.replay.lookup import Miss
from preheat.runtime import events, guidance, ranks, stores
from preheat.runtime.missing import event_for, explained, is_damage, passed_over
from preheat.runtime.serve import Visit


def awaited_or_compiled(visit: Visit) -> Any:
    """Of the processes that miss on the same thing, one compiles it, and the others load the result."""
    key = None if visit.is_trial or visit.cache is None else visit.contained(lambda: _lease_key(visit), quietly=True)
    if key is None:
        return _compile(visit)
    with contextlib.ExitStack() as held:
        turn = held.enter_context(stores.lease(key, ranks.longest_wait()))
        # Even without a wait: the holder may have finished since the first look.
        if answer := visit.stored_answer(only_if_new=True):
            return answer
        # Frames that differ may yet have one graph. A holder that was too slow once is not waited for again.
        for_graph = functools.partial(stores.lease, wait=ranks.longest_wait())
        return _compile(visit, lease=contextlib.nullcontext if turn.timed_out else for_graph, stop_sharing=held.close)


def _lease_key(visit: Visit) -> str:
    state = sorted((visit.moment.options | visit.moment.ambient).items())
    machine = (compat.torch_build(), settings.current().target)
    return of_inputs(visit.key, visit.moment.code, repr(visit.watch.signature), state, machine)


def _order(visit: Visit, miss: Miss) -> Order:
    earlier = [*filter(None, visit.history.served.values()), *miss.siblings]
    if visit.is_trial:
        earlier, steering = [], Steering(static=True)
    elif miss.fitting is not None and not kernels.has_compiler():
        # Only the graph that is stored will do, so this is traced as that was, whatever the profile says by now.
        earlier, steering = [*earlier, miss.fitting], Steering()
    else:
        is_ours = visit.region.arguments.get("dynamic") is None
        steering = visit.contained(lambda: guidance.steering_for(visit.frame, visit.watch, is_ours)) or Steering()
    steering.least_recompile_limit = max(steering.least_recompile_limit, visit.region.room)
    return Order(visit.cache, earlier, steering, miss.reason is Reason.NEW, reuse=not visit.quarantined)


def _compile(visit: Visit, **sharing: Any) -> Any:
    miss = explained(visit)
    order = dataclasses.replace(_order(visit, miss), **sharing)
    traced = visit.region.compiler().trace(visit.moment, visit.rest, visit.is_top, order)
    if traced.verdict.guarded_code is not None:
        visit.region.compiled += 1
        if not visit.is_trial:
            earlier = [body.seen_sizes for body in order.earlier]
            visit.contained(lambda: guidance.learn(visit.watch, order.steering, earlier, traced.seen_sizes))
            guards = traced.verdict.guarded_code.guard_manager
            visit.contained(lambda: visit.settle(guards, traced.entry))
        visit.report_faults()
    if traced.key:
        # Should this process bind the entry later, for other objects, that is no further variant.
        visit.history.served[traced.key] = None
    report(visit, traced, miss)
    return traced.verdict


def costs(visit: Visit, traced: Traced) -> dict[str, Any]:
    """Returns the fields that the event of any trace has."""
    seconds = round(time.perf_counter() - visit.started, 2)
    return {"seconds": seconds, "saved": traced.saved, "kernels_built": traced.kernels_built}


def report(visit: Visit, traced: Traced, miss: Miss) -> None:
    """Reports a miss that has cost a trace, and the faults that the trace met."""
    if traced.outcome is not None:
        if traced.unstored and all(isinstance(error, NewerFormat) for error in traced.errors):
            miss.reason = Reason.UNSUPPORTED
        elif traced.outcome is not Outcome.GRAPH_HIT and (later := passed_over(traced.errors)):
            # A graph or a kernel that is stored could not be used, which cost more than the entry's difference.
            miss = Miss(Reason.RELEASE, list(dict.fromkeys([*miss.differences, *later])))
        if any(map(is_damage, traced.errors)):
            miss.reason = Reason.DAMAGED
        events.report(event_for(visit, traced.outcome, miss, unstored=traced.unstored, **costs(visit, traced)))
    for error in traced.errors:
        stores.report_fault(error)
    if traced.outcome is Outcome.EAGER_FALLBACK and visit.on_miss == "compile":
        warn_once(
            "compiler",
            f"{visit.name} runs eagerly: no stored entry fits it, and there is no C++ compiler here. "
            "`preheat why` says what differs",
        )
