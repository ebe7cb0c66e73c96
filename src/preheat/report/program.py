"""Measures a whole program from outside. Each of its Python processes leaves a report in a folder."""

from __future__ import annotations

import os
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from preheat.compat.imports import after_import
from preheat.launch import supervisor
from preheat.notices import warn_once
from preheat.process import SharedState
from preheat.report.errors import ReportError
from preheat.report.result import Report, combine, load, write
from preheat.report.session import Session

# Holds the process id of the command and the folder. sitecustomize.py knows this name too.
_VARIABLE = "_PREHEAT_REPORT"


def run(command: Sequence[str], environment: Mapping[str, str]) -> tuple[int, Report | None]:
    """Runs the program. Returns its exit status, as a shell gives it, and the report if the program left one."""
    with tempfile.TemporaryDirectory(prefix="preheat-report-", ignore_cleanup_errors=True) as folder:
        variables = {**environment, _VARIABLE: f"{os.getpid()}:{folder}"}
        status = supervisor.run(command, variables)
        supervisor.stop_forwarding()
        parts = [load(file) for file in sorted(Path(folder).glob("*.json"))]
    return 128 - status if status < 0 else status, combine(parts) if parts else None


class _WholeProgram(SharedState):
    """Ends the report at exit, after the program's own exit hooks, which were registered later and so run first."""

    def __init__(self) -> None:
        self.finish: Callable[[], None] = lambda: None

    def at_exit(self) -> None:
        self.finish()


def begin(is_outermost: bool) -> None:
    """Arranges for this process to be measured from when it imports torch. Each process of the program calls it.

    ``is_outermost`` says that no Python stands between the command and this process, though a shell may.
    """
    command, _, folder = os.environ.get(_VARIABLE, "").partition(":")
    if not folder or any("compile_worker" in argument for argument in sys.orig_argv[:2]):
        return
    session = Session(time.time())
    first = os.getpid() if is_outermost or str(os.getppid()) == command else None
    # By the process that imported torch, which may be a fork of this one, as a server's worker is.
    reports: dict[int, Report] = {}

    def start() -> None:
        try:
            reports[os.getpid()] = session.__enter__()
        except ReportError as error:
            warn_once("report", str(error))

    def finish() -> None:
        if (report := reports.get(process := os.getpid())) is not None:
            session.__exit__(None, None, None)
            # A child that compiles nothing, such as a loader of data, is no part of the model's work.
            if (process == first or report.graphs or report.timeline) and os.path.isdir(folder):
                write(Path(folder, f"{process}.json"), report.to_json())

    _WholeProgram.get().finish = finish
    after_import("torch", start)
