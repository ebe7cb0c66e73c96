"""Compiles the variants of a build side by side, each in a fork, before the build goes through them in turn.

A worker compiles a variant's first graph, and runs none of it. What it fails at is left to the build, which reports it.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import msgspec
import torch

from preheat import process
from preheat.compat import dynamo_if_loaded
from preheat.counters import Counters
from preheat.host import capacity, events, ranks, stores, toolchain
from preheat.notices import logger
from preheat.profile.planner import Variant
from preheat.runtime.ahead.rehearsal import ExampleCall
from preheat.runtime.ahead.static_only import CompileStatic, Staged, StagingCache
from preheat.runtime.background import workers
from preheat.runtime.background.child import Child
from preheat.runtime.serve.region import Region
from preheat.store.cache import Cache
from preheat.store.journal import Event


class Done(msgspec.Struct):
    """What a worker has made of a variant."""

    events: list[Event]
    # The keys of the records that it used or stored.
    used: list[str]
    # For a static variant: the records that are to be stored only if it proves faster.
    staged: list[Staged]


class _Used(process.State):
    def __init__(self) -> None:
        self.keys: list[str] = []

    def on_use(self, key: str) -> None:
        self.keys.append(key)


def is_possible(cache: Cache | None) -> bool:
    if sys.platform != "linux" or cache is None or cache.keeps_nothing or not cache.trusts_itself:
        return False
    # A fork cannot use CUDA, and the ranks of a job share the variants out among themselves.
    if torch.cuda.is_initialized() or ranks.has_peers() or stores.are_replaced() or not toolchain.has_compiler():
        return False
    return capacity.compiles_at_once() > 1


def _work(call: ExampleCall, variant: Variant, cache: Cache, channel: int) -> None:
    warnings.simplefilter("ignore")
    dynamo_if_loaded.compile_on_one_thread()
    reported: list[Event] = []
    events.subscribe(reported.append)
    used, staging = _Used.get(), StagingCache(cache)
    region = Region(call.region.options, CompileStatic, lambda: staging) if variant.static else None
    try:
        call.compile_only(variant.typical, region)
    finally:
        process.flush()
    with open(channel, "wb") as file:
        file.write(msgspec.msgpack.encode(Done(reported, used.keys, staging.staged())))


def _see_through(child: Child) -> Done | None:
    try:
        told, why_not = workers.run_to_end(child)
    finally:
        child.end()
    with contextlib.suppress(msgspec.DecodeError):
        return msgspec.msgpack.decode(told, type=Done)
    logger.info("a variant is left to the build itself: %s", why_not)
    return None


def compile_all(call: ExampleCall, variants: Sequence[Variant], cache: Cache) -> dict[int, Done]:
    """Returns what the workers have done, by the id of each variant. Their compiles count as this process's."""
    if len(variants) < 2:
        return {}
    count = min(len(variants), capacity.compiles_at_once())
    # Imported once here, and not in every worker.
    _ = call.region.options.compiler
    children: list[Child] = []
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            for variant in variants:
                children.append(Child(functools.partial(_work, call, variant, cache)))
        pool = stack.enter_context(ThreadPoolExecutor(count, "preheat-build"))
        # After Ctrl-C, the pool would wait for every compile.
        for child in children:
            stack.callback(child.interrupt)
        results = list(pool.map(_see_through, children))
    done = {id(variant): each for variant, each in zip(variants, results, strict=False) if each is not None}
    counters = Counters.get()
    for each in done.values():
        for event in each.events:
            counters.add(event.outcome, event.reason, event.saved, event.kernels_built, event.confirmed)
        counters.counted_entries.update(each.used)
    return done
