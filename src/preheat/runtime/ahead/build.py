"""The part of ``preheat build`` that runs inside the program."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import sys
import time
from collections.abc import Callable, Iterator

from preheat import wording
from preheat.host import command_log, jobs, ranks
from preheat.profile import live
from preheat.runtime.ahead.rehearsal import ExampleCall
from preheat.runtime.ahead.results import Prepared
from preheat.runtime.ahead.warm_up import WarmUp
from preheat.runtime.observe.rehearsers import Rehearsers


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
        news = {
            "job": jobs.name(),
            "prepared": [dataclasses.asdict(each) for each in self.prepared[prepared:]],
            "unprofiled": self.unprofiled[unprofiled:],
        }
        # Reported at once, since a server's script may never end by itself.
        command_log.append(self._results_file, json.dumps(news).encode(), "the build was not told of a result")


def start(results_file: str) -> None:
    rehearsers = Rehearsers.get()
    if rehearsers.of_all_threads is None:
        rehearsers.of_all_threads = BuildAhead(results_file)
