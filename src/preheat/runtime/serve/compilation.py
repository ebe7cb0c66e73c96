"""Compiles a frame that has missed, unless another process is doing so. The caller has the turn to trace."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from preheat import settings
from preheat.compat import version
from preheat.counters import Outcome, Reason
from preheat.entry.digest import of_inputs
from preheat.errors import NewerFormat
from preheat.host import ranks, stores, toolchain
from preheat.record.compiler import TraceResult
from preheat.record.request import CompileRequest
from preheat.record.trace.steering import Steering
from preheat.replay import verdict
from preheat.replay.devices import cuda, machine
from preheat.replay.lookup import Explanation, Query
from preheat.runtime.serve import faults, guidance, misses, search, variants
from preheat.runtime.serve.answers import Answer, Eager, Found, Miss, Ready
from preheat.runtime.serve.arrival import Arrival
from preheat.runtime.serve.eager import repeats


class Sharing(NamedTuple):
    """The result of a lookup under the lease, and the functions by which a trace shares its work with others."""

    found: Found
    lease_graph: Callable[[str], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    stop: Callable[[], None] = lambda: None


@contextlib.contextmanager
def shared(arrival: Arrival, miss: Miss, lease_key: str | None) -> Iterator[Sharing]:
    """Waits for any process that holds the lease, and holds it for the block. With no key, nothing is shared."""
    if lease_key is None:
        yield Sharing(miss)
        return
    with contextlib.ExitStack() as held:
        lease = held.enter_context(stores.lease(lease_key, ranks.longest_wait()))
        # Graphs have leases too, since two frames may have one graph. After one timeout, nothing is waited for.
        for_graph = functools.partial(stores.lease, wait=ranks.longest_wait())
        # Look again even if there was no wait, since a holder may have finished after the first lookup.
        yield Sharing(
            search.find_new(arrival, miss), contextlib.nullcontext if lease.timed_out else for_graph, held.close
        )


def compile_or_await(arrival: Arrival, miss: Miss) -> Answer:
    """Compiles the frame. Of the processes that miss on the same thing, one does so, and the others load the result."""
    key = None if arrival.cache is None else faults.caught(lambda: _lease_key(arrival, miss.query), [])
    with shared(arrival, miss, key) as sharing:
        if not isinstance(found := sharing.found, Miss):
            return found
        if found.candidates and any(cuda.is_tied_to_another(it.entry.target) for it in found.candidates.all):
            # Each GPU needs a trace of its own, so the ranks must not take turns.
            sharing.stop()
        why = misses.explain(arrival, found)
        request = _request(arrival, found, why)
        request = dataclasses.replace(request, lease=sharing.lease_graph, stop_sharing=sharing.stop)
        traced = arrival.options.compiler.trace(found.query, arrival.dynamo_args, arrival.is_top, request)
        _adopt(arrival, found, request, traced)
        report(arrival, traced, why, wanted_compile=True)
    if traced.is_bad_call:
        # Dynamo would skip the frame for good.
        return repeats.for_these_values(Eager(verdict.once(traced.verdict), is_miss=False), arrival.frame)
    if not verdict.is_at_limit(traced.verdict):
        return Ready(traced.verdict)
    # Dynamo would keep the frame from the callback for good. Its calls could then neither hit nor be counted.
    arrival.state.at_limit = Eager(verdict.once(traced.verdict))
    return arrival.state.at_limit


def _lease_key(arrival: Arrival, query: Query) -> str:
    state = sorted((query.options | query.ambient).items())
    build = (version.torch_build(), settings.current().target, machine.accelerators_in_use() and machine.accelerators())
    return of_inputs(arrival.identity.key, query.code, repr(arrival.calls.signature), state, build)


def _request(arrival: Arrival, miss: Miss, why: Explanation) -> CompileRequest:
    earlier = [*arrival.state.served_bodies(), *why.other_shapes]
    if why.same_shapes is not None and not toolchain.has_compiler():
        # Only the graph that is stored will do, so this is traced as that was, whatever the profile says by now.
        earlier, steering = [*earlier, why.same_shapes], Steering()
    else:
        chooses_dynamic = arrival.options.arguments.get("dynamic") is None
        profiled = faults.or_warn(lambda: guidance.steering_for(arrival.frame, arrival.calls, chooses_dynamic))
        steering = profiled or Steering()
    steering.least_recompile_limit = max(steering.least_recompile_limit, arrival.options.recompile_limit)
    return CompileRequest(arrival.cache, earlier, steering, why.reason is Reason.NEW, reuse=not miss.is_quarantined)


def _adopt(arrival: Arrival, miss: Miss, request: CompileRequest, traced: TraceResult) -> None:
    if traced.verdict.guarded_code is not None:
        arrival.state.has_traced = True
        earlier = [body.seen_sizes for body in request.earlier]
        faults.or_warn(lambda: guidance.learn(arrival.calls, request.steering, earlier, traced.seen_sizes))
        if traced.outcome is Outcome.EAGER_FALLBACK:
            variants.mark_uncompiled(arrival, traced.verdict, miss.query.code)
        variants.register(arrival, traced.verdict, traced.entry, miss.candidates)
    if traced.key:
        # If this process binds the entry later for other objects, that must not count as a hit.
        arrival.state.note_served(traced.key, None)


def costs(arrival: Arrival, traced: TraceResult) -> dict[str, Any]:
    """Returns the fields that the event of any trace has."""
    return {"seconds": round(arrival.seconds(), 2), "saved": traced.saved, "kernels_built": traced.kernels_built}


def report(arrival: Arrival, traced: TraceResult, why: Explanation, wanted_compile: bool) -> None:
    """Reports a miss that has cost a trace, and the faults that the trace met."""
    if traced.outcome is not None:
        if traced.unstored and all(isinstance(error, NewerFormat) for error in traced.errors):
            why.reason = Reason.UNSUPPORTED
        elif traced.outcome is not Outcome.GRAPH_HIT and (later := faults.passed_over(traced.errors)):
            # A graph or a kernel that is stored could not be used, which cost more than the entry's difference.
            why = Explanation(Reason.RELEASE, list(dict.fromkeys([*why.differences, *later])))
        if any(map(faults.is_damage, traced.errors)):
            why.reason = Reason.DAMAGED
        misses.report(arrival, traced.outcome, why, unstored=traced.unstored, **costs(arrival, traced))
    for error in traced.errors:
        stores.report_fault(error)
    if traced.outcome is Outcome.EAGER_FALLBACK and wanted_compile:
        misses.warn_of_no_compiler(arrival)
