"""Runs a program so that it builds ahead, and collects what it reports."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from preheat.host import command_log
from preheat.launch import supervisor
from preheat.profile.missed import MissedCall
from preheat.runtime.ahead.results import BuildReport


def run(
    command: Sequence[str], environment: Mapping[str, str], missed: Mapping[str, MissedCall] | None = None
) -> tuple[int, list[BuildReport]]:
    """Returns the program's status and its reports. It builds the ``missed`` calls if given, and else the plan."""
    with contextlib.ExitStack() as stack:
        files = {command_log.BUILD_VARIABLE: stack.enter_context(command_log.created())}
        if missed is not None:
            file = files[command_log.MISSED_VARIABLE] = stack.enter_context(command_log.created())
            Path(file).write_bytes(msgspec.json.encode(missed))
        results = stack.enter_context(open(files[command_log.BUILD_VARIABLE], "rb"))
        status = supervisor.run(command, {**environment, **files})
        return status, [msgspec.json.decode(line, type=BuildReport) for line in results if line.endswith(b"\n")]
