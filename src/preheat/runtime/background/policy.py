"""The policy: the call runs eagerly at once, and a worker is started for it."""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Hashable

import torch

from preheat import notices
from preheat.compat import dynamo_if_loaded, imports
from preheat.compat.evaluator import Frame
from preheat.host import ranks, stores
from preheat.profile import live
from preheat.replay import frames
from preheat.runtime.background import worker
from preheat.runtime.background.child import Child
from preheat.runtime.background.history import Histories, History
from preheat.runtime.background.outcome import Ending, Outcome
from preheat.runtime.background.workers import MOST_PENDING, Job, Workers
from preheat.runtime.observe import outermost
from preheat.runtime.serve import faults
from preheat.runtime.serve.answers import EAGER, EAGER_ONCE, PASS_THROUGH, Answer, Miss
from preheat.runtime.serve.arrival import Arrival
from preheat.runtime.serve.eager import prospects, repeats
from preheat.runtime.serve.policies import RunEagerly, WithoutCompiler, WithoutDynamo
from preheat.runtime.serve.turn import Turn

# Two calls show which sizes vary, and the second one's entry serves most others.
_MOST_PENDING_OF_A_KIND = 2
_DEFAULT_RECOMPILE_LIMIT = 8
_NEEDED_BY_WORKER = sys.stdlib_module_names | {"torch", "preheat", "sympy", "mpmath", "numpy", "triton"}


class CompileInBackground(RunEagerly):
    """``on_miss="background"``."""

    defers = True

    def on_miss(self, arrival: Arrival, miss: Miss) -> Answer:
        if Workers.get().is_in_worker:
            # A compiled function that the worker's frame has called. The program starts a worker of its own for it.
            return EAGER_ONCE
        Workers.get().warn()
        if Turn.get().is_lost:
            return WithoutDynamo().on_miss(arrival, miss)
        if skip := self.left_alone(arrival, miss):
            return skip
        if why := _obstacle(arrival):
            if miss.unconfirmed is None:
                notices.warn_once(f"background: {why}", _stays_eager(arrival.name, why))
            return super().on_miss(arrival, miss)
        if prospects.is_trace_in_vain(arrival, miss):
            return WithoutCompiler().on_miss(arrival, miss)
        if Histories.get().of(arrival.state, arrival.identity.key).is_abandoned:
            return PASS_THROUGH
        return self.decide(arrival, miss) if _is_closed(arrival) else self._with_worker(arrival, miss)

    def _with_worker(self, arrival: Arrival, miss: Miss) -> Answer:
        self.report(arrival, miss)
        live.save_soon()

        def offer() -> Answer:
            if _is_bad_moment(arrival, miss) or not _offer(arrival):
                return _FOR_THIS_CALL
            # A call with other values may need a worker of its own.
            return repeats.for_these_values(EAGER, arrival.frame)

        return faults.or_warn(offer) or EAGER


_FOR_THIS_CALL = dataclasses.replace(EAGER, only_while=lambda frame: False)


def _stays_eager(name: str, why: str) -> str:
    return f"a call of {name} runs eagerly, and was not compiled in the background: {why}"


def _is_bad_moment(arrival: Arrival, miss: Miss) -> bool:
    """Returns whether a worker would fare better at a later call."""
    # A fork beside a trace would inherit its patches and its locks, and one beside an import that import's lock.
    if Turn.get().was_disturbed_since(miss.changes_before) or torch.compiler.is_compiling():
        return True
    if any(name.partition(".")[0] in _NEEDED_BY_WORKER for name in imports.under_way_elsewhere()):
        return True
    # A lazy layer is set up by this call.
    modules = (each for each in frames.inputs(arrival.frame) if issubclass(type(each), torch.nn.Module))
    is_first = Histories.get().of(arrival.state, arrival.identity.key).take_first_offer()
    return is_first and any("_initialize_hook" in vars(layer) for each in modules for layer in each.modules())


def _obstacle(arrival: Arrival) -> str:
    """Returns why this process can have no workers, or "" if it can."""
    cache = arrival.cache
    if sys.platform != "linux":
        return "workers need Linux"
    if ranks.has_peers():
        return "the ranks of a job would change over at different times, and might mispair their collectives"
    if stores.are_replaced():
        return "a worker cannot see a sandbox's store"
    if cache is None or cache.keeps_nothing:
        return "a worker's entry arrives through the store, and there is none that can be written"
    if not cache.trusts_itself:
        return "trusted_keys is set, and this process has no signing_key among them to sign a worker's entry with"
    return ""


def _is_closed(arrival: Arrival) -> bool:
    history, options = Histories.get().of(arrival.state, arrival.identity.key), arrival.options
    limit = options.arguments.get("recompile_limit") or dynamo_if_loaded.setting("recompile_limit")
    most_variants = max(limit or _DEFAULT_RECOMPILE_LIMIT, options.recompile_limit)
    if not history.is_closed and (why := history.exhausted(most_variants)):
        history.is_closed = True
        notices.warn_once("background: limit", _stays_eager(arrival.name, why))
    return history.is_closed


def _keys(frame: Frame) -> tuple[Hashable, Hashable]:
    """Returns a key for the calls that differ from this one in sizes and numbers alone, and a key for this call."""
    with torch._C.DisableTorchFunction():
        key, values = repeats.key_of(frame), repeats.plain_values(frame)
    # Dynamo compiles sizes of 0 and 1 apart.
    sizes = tuple(tuple(min(size, 2) for size in it) if type(it) is torch.Size else it for it in key)
    return (sizes, tuple(it for it in values if type(it) not in (int, float))), (key, values)


def _offer(arrival: Arrival) -> bool:
    """Starts a worker for the call, if it needs one and there is room. Returns False if it should be offered again."""
    workers, history = Workers.get(), Histories.get().of(arrival.state, arrival.identity.key)
    kind, call = ((history, key) for key in _keys(arrival.frame))
    gpu = worker.gpu_in_use()

    def work(channel: int) -> None:
        workers.is_in_worker = True
        worker.work(arrival, channel, gpu)

    starting = workers.starting
    if not starting.acquire(blocking=False):
        return False
    try:
        pending = tuple(workers.jobs)
        alike = [each for each in pending if each.kind == kind and not each.is_cancelled]
        has_room = len(pending) < MOST_PENDING and len(alike) < _MOST_PENDING_OF_A_KIND
        if has_room and history.allows(call) and all(each.call != call for each in alike):
            on_end = functools.partial(_on_end, history, arrival.name, call)
            try:
                workers.add(job := Job(Child(work), kind, call, lambda: history.allows(call), on_end))
                # A bad request must cost no compile, and none of the frame's workers.
                outermost.at_end(lambda has_returned: None if has_returned else job.cancel())
            except (OSError, RuntimeError) as error:
                on_end(Outcome(Ending.FAILED, f"no worker could be started ({error})"))
                workers.warn()
        return True
    finally:
        starting.release()


def _on_end(history: History, name: str, call: Hashable, outcome: Outcome) -> None:
    if why := history.note(call, outcome):
        Workers.get().note_problem(f"background: {outcome.ending}", _stays_eager(name, why))
    elif outcome.ending in (Ending.STORED, Ending.FOUND):
        notices.tell(f"{name} was compiled in the background")
