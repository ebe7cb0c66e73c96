"""``preheat run --require-hits``: runs a program as a child, and judges what it and its own children were served."""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence

from preheat.counters import Outcome
from preheat.launch import gate_log, supervisor
from preheat.store import journal

_MAX_DESCRIBED = 10


@contextlib.contextmanager
def _tally_file() -> Iterator[str]:
    with contextlib.ExitStack() as stack:
        try:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="preheat-"))
            file = os.path.join(folder, os.urandom(16).hex())
            os.close(os.open(file, os.O_CREAT | os.O_EXCL))
            # Workers may become another user. Only those who are told the name can find the file.
            os.chmod(file, 0o622)
            os.chmod(folder, 0o711)
        except OSError:
            # An image may have no folder that can be written.
            descriptor = os.memfd_create("preheat-tally")
            stack.callback(os.close, descriptor)
            file = f"/proc/{os.getpid()}/fd/{descriptor}"
        yield file


def _judge(events: Sequence[journal.Event | None], program_failed: bool) -> tuple[bool, str]:
    hits = sum(event is not None and event.outcome == Outcome.DIRECT_HIT for event in events)
    misses = [
        journal.describe(event) if event else "a report was cut short" for event in events if not event or event.reason
    ]
    confirmed = [event for event in events if event and event.confirmed]
    graphs = sum(event.outcome == Outcome.GRAPH_HIT for event in confirmed)
    counted = f"{hits} direct hit{'s' * (hits != 1)}"
    if confirmed:
        count = graphs or len(confirmed)
        counted += f", {count} entr{'y' if count == 1 else 'ies'} of an earlier release confirmed by a trace"
    if misses:
        distinct = list(dict.fromkeys(misses))
        more = [f"and {len(distinct) - _MAX_DESCRIBED} more"] * (len(distinct) > _MAX_DESCRIBED)
        heading = f"--require-hits failed: {len(misses)} miss{'es' * (len(misses) != 1)} and {counted}"
        return False, "\n".join([heading, *distinct[:_MAX_DESCRIBED], *more]).replace("\n", "\n  ")
    if program_failed:
        return False, ""
    if not (hits or graphs):
        return False, "--require-hits failed: no frame was served; nothing compiled was called, or preheat is disabled"
    unstored = list(dict.fromkeys(journal.describe(event) for event in confirmed if event.unstored))
    lines = [f"--require-hits passed: {counted} and no miss", *unstored[:_MAX_DESCRIBED]]
    return True, "\n".join(lines).replace("\n", "\n  ")


def run(command: Sequence[str], environment: Mapping[str, str]) -> int:
    with _tally_file() as file:
        files = os.pathsep.join(filter(None, (environment.get(gate_log.VARIABLE), file)))
        status = supervisor.run(command, {**environment, gate_log.VARIABLE: files})
        passed, message = _judge(gate_log.read(file), program_failed=status != 0)
    if message:
        print(f"preheat: {message}", file=sys.stderr, flush=True)
    return supervisor.exit_code(status) or int(not passed)
