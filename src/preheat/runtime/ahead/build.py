"""The part of ``preheat build`` that runs inside the program."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import sys
from collections.abc import Callable, Iterator

from preheat import wording
from preheat.host import command_log, jobs, ranks
from preheat.runtime.ahead.rehearsal import ExampleCall
from preheat.runtime.ahead.results import Prepared
from preheat.runtime.ahead.warm_up import WarmUp
from preheat.runtime.observe.rehearsers import Rehearsers


class BuildAhead(WarmUp):
    """A warm-up for all threads, which compiles whatever ``on_miss`` says and reports its results to the command."""

    is_build = True

    def __init__(self, results_file: str) -> None:
        super().__init__()
        self._results_file = results_file

    @contextlib.contextmanager
    def progress(self, name: str, total: int) -> Iterator[Callable[[Prepared], None]]:
        from rich.console import Console
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
        )
        # The ranks of a job share one terminal.
        quiet = bool(ranks.rank())
        console = Console(file=sys.stderr)
        with Progress(*columns, console=console, disable=quiet, redirect_stdout=False, redirect_stderr=False) as bar:
            task = bar.add_task(f"Building {wording.short_name(name)}", total=total)
            yield lambda done: bar.advance(task)

    def _prepare(self, call: ExampleCall) -> None:
        prepared, unprofiled = len(self.prepared), len(self.unprofiled)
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
