"""The part of ``preheat build`` that runs inside the program."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from preheat import wording
from preheat.host import command_log, jobs, ranks, stores
from preheat.profile import live, planner
from preheat.profile.missed import MissedCall, lookup_in
from preheat.profile.planner import Variant
from preheat.runtime.ahead import products, side_by_side, trials
from preheat.runtime.ahead.rehearsal import ExampleCall
from preheat.runtime.ahead.results import BuildReport, Prepared
from preheat.runtime.ahead.static_only import Staged, StaticEntries
from preheat.runtime.ahead.undo import undone
from preheat.runtime.ahead.warm_up import WarmUp, sources
from preheat.runtime.observe.rehearsers import Rehearsers

# Loaded variants count towards Dynamo's limit, and a fleet may have needed more than it allows by default.
_MOST_VARIANTS = 32
# The share of an eager call's time in matrix products. Compiling the rest raises it.
_FEW_PRODUCTS = 0.5


def _lines(title: str, total: int) -> Callable[[Prepared], None]:
    """Prints a heading, and returns a function that prints a line for a variant that is done."""
    started, numbers = time.monotonic(), itertools.count(1)

    def say(text: str) -> None:
        print(wording.printable(f"{title}: {text}", keep=""), file=sys.stderr, flush=True)

    def advance(done: Prepared) -> None:
        inputs = f"{'static ' * done.static}{done.inputs}"
        say(f"{next(numbers)}/{total} after {time.monotonic() - started:.0f} s: {inputs}: {done.outcome}")

    say(wording.counted(total, "variant"))
    return advance


class BuildAhead(WarmUp):
    """A warm-up for all threads, which compiles whatever ``on_miss`` says and reports its results to the command."""

    is_build = True

    def __init__(self, results_file: str) -> None:
        super().__init__()
        self._results_file = results_file

    @contextlib.contextmanager
    def progress(self, name: str, total: int) -> Iterator[Callable[[Prepared], None]]:
        """Yields a function that shows progress: a bar on a terminal, and in a log a line for each variant."""
        title = f"Building {wording.short_name(name)}"
        # The ranks of a job share one terminal or log.
        if ranks.rank() or not total:
            yield lambda done: None
            return
        if not sys.stderr.isatty():
            yield _lines(title, total)
            return
        from rich.console import Console
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
        )
        with Progress(*columns, console=Console(file=sys.stderr), redirect_stdout=False, redirect_stderr=False) as bar:
            task = bar.add_task(title, total=total)
            yield lambda done: bar.advance(task)

    def _prepare(self, call: ExampleCall) -> None:
        prepared, unprofiled = len(self.prepared), len(self.unprofiled)
        live.stored(whole=True)
        super()._prepare(call)
        self._report(call, prepared=self.prepared[prepared:], unprofiled=self.unprofiled[unprofiled:])

    def _built_ahead(
        self, call: ExampleCall, general: Sequence[Variant], static: Sequence[Variant]
    ) -> dict[int, Sequence[Staged]]:
        cache = stores.current()
        if len(general) + len(static) < 2 or cache is None or not side_by_side.is_possible(cache):
            return {}

        def is_wanted(variant: Variant) -> bool:
            signature = variant.typical
            if not variant.static:
                return call.lacks_entry(signature, cache)
            if (
                cache.readonly
                or trials.timed_before(call, signature, cache)
                or not call.lacks_entry(signature, StaticEntries(cache))
            ):
                return False
            # Until the general variant is there to be measured, only one that is far from the limit is begun.
            if general:
                return products.share(lambda: call.eagerly(signature)) < _FEW_PRODUCTS
            return not trials.why_hopeless(call, signature)

        wanted = []
        for variant in (*general, *static):
            # Whatever fails here fails again in its turn, and is reported then.
            with contextlib.suppress(Exception):
                wanted += [variant] * is_wanted(variant)
        done = side_by_side.compile_all(call, wanted, cache)
        has_compiled = {key for key, it in done.items() if any(event.reason for event in it.events)}
        return {key: done[key].staged for key in has_compiled}

    def _report(self, call: ExampleCall, **news: Any) -> None:
        report = BuildReport(jobs.name(), call.outer.lookup, call.top.counter.identity.name, **news)
        # Reported at once, since a server's script may never end by itself.
        command_log.append(self._results_file, msgspec.json.encode(report), "the build was not told of a result")


class BuildMissed(BuildAhead):
    """Builds the calls that other machines have missed, in place of the profile's plan."""

    def __init__(self, results_file: str, calls: Mapping[str, MissedCall]) -> None:
        super().__init__(results_file)
        self._calls = calls

    def _prepare(self, call: ExampleCall) -> None:
        outer, name = call.outer, call.top.counter.identity.name
        wanted = (outer.lookup, outer.manner, sources(outer.signature))
        calls = {
            key: it for key, it in self._calls.items() if (lookup_in(key), it.manner, sources(it.signature)) == wanted
        }
        call.region.options.recompile_limit = max(call.region.options.recompile_limit, _MOST_VARIANTS)
        self._report(call)
        with self.progress(name, len(calls)) as advance, undone(outer.objects()):
            for key, each in calls.items():
                variant = planner.variant_for(name, each.signature)
                outcome, detail = self._contained(variant, lambda it: self._general(call, it))
                advance(done := Prepared(name, variant.inputs, False, 0.0, outcome.value, detail))
                self._report(call, missed={key: done})


def start(results_file: str) -> None:
    rehearsers = Rehearsers.get()
    if rehearsers.of_all_threads is not None:
        return
    if file := os.environ.get(command_log.MISSED_VARIABLE):
        calls = msgspec.json.decode(Path(file).read_bytes(), type=dict[str, MissedCall])
        rehearsers.of_all_threads = BuildMissed(results_file, calls)
    else:
        rehearsers.of_all_threads = BuildAhead(results_file)
