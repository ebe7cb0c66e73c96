"""Measures a whole program from outside. Each of its Python processes leaves a report in a folder."""

from __future__ import annotations

import atexit
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from preheat.notices import warn_once
from preheat.report.errors import ReportError
from preheat.report.result import Report, combine, load, write
from preheat.report.session import Session
from preheat.runtime.after_import import after_import

# Holds the process id of the command and the folder. It is no setting, and so has no setting's name.
_VARIABLE = "_PREHEAT_REPORT"
_FORWARDED = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def _is_in_foreground() -> bool:
    """There Ctrl-C reaches the program by itself."""
    try:
        with open("/dev/tty") as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def _wait(program: subprocess.Popen[bytes]) -> int:
    def forward(number: int, _: object) -> None:
        if number != signal.SIGINT or not _is_in_foreground():
            program.send_signal(number)

    earlier = {number: signal.signal(number, forward) for number in (*_FORWARDED, signal.SIGINT)}
    try:
        return program.wait()
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def run(command: Sequence[str], environment: Mapping[str, str]) -> tuple[int, Report | None]:
    """The exit status, as a shell gives it, and the report if the program left one."""
    search_path = os.pathsep.join([str(Path(__file__).with_name("_site")), environment["PYTHONPATH"]])
    with tempfile.TemporaryDirectory(prefix="preheat-report-", ignore_cleanup_errors=True) as folder:
        variables = {**environment, "PYTHONPATH": search_path, _VARIABLE: f"{os.getpid()}:{folder}"}
        status = _wait(subprocess.Popen(command, env=variables))
        parts = [load(file) for file in sorted(Path(folder).glob("*.json"))]
    return 128 - status if status < 0 else status, combine(parts) if parts else None


def begin() -> None:
    """Called as each Python process of the program starts. Measuring begins once it has imported torch."""
    command, _, folder = os.environ.get(_VARIABLE, "").partition(":")
    if not folder or any("compile_worker" in argument for argument in sys.orig_argv[:2]):
        return
    session, process, is_first = Session(time.time()), os.getpid(), str(os.getppid()) == command
    reports: list[Report] = []

    def start() -> None:
        try:
            reports.append(session.__enter__())
        except ReportError as error:
            warn_once("report", str(error))

    def finish() -> None:
        if reports and os.getpid() == process:
            session.__exit__(None, None, None)
            # A child that compiles nothing, such as a loader of data, is no part of the model's work.
            if (is_first or reports[0].graphs or reports[0].timeline) and os.path.isdir(folder):
                write(Path(folder, f"{process}.json"), reports[0].to_json())

    # Registered first, so that it runs after the program's own exit handlers.
    atexit.register(finish)
    after_import("torch", start)
