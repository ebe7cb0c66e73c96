"""``preheat run --require-hits``: runs a program as a child, and fails if any of its processes has a miss."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence

from preheat import wording
from preheat.counters import Outcome
from preheat.host import command_log
from preheat.launch import gate_log, supervisor
from preheat.store import journal

_MAX_DESCRIBED = 10


def _judge(events: Sequence[journal.Event | None], program_failed: bool) -> tuple[bool, str]:
    """Returns whether the run passes, and the message to print."""
    hits = sum(event is not None and event.outcome == Outcome.DIRECT_HIT for event in events)
    misses = [
        journal.describe(event) if event else "a report was cut short" for event in events if not event or event.reason
    ]
    confirmed = [event for event in events if event and event.confirmed]
    graphs = sum(event.outcome == Outcome.GRAPH_HIT for event in confirmed)
    counted = wording.counted(hits, "direct hit")
    if confirmed:
        entries = wording.counted(graphs or len(confirmed), "entry", "entries")
        counted += f", {entries} of an earlier release confirmed by a trace"
    if misses:
        distinct = list(dict.fromkeys(misses))
        more = [f"and {len(distinct) - _MAX_DESCRIBED} more"] * (len(distinct) > _MAX_DESCRIBED)
        heading = f"--require-hits failed: {wording.counted(len(misses), 'miss', 'misses')} and {counted}"
        return False, "\n".join([heading, *distinct[:_MAX_DESCRIBED], *more]).replace("\n", "\n  ")
    if program_failed:
        return False, ""
    if not (hits or graphs):
        return False, "--require-hits failed: no frame was served; nothing compiled was called, or preheat is disabled"
    unstored = list(dict.fromkeys(journal.describe(event) for event in confirmed if event.unstored))
    lines = [f"--require-hits passed: {counted} and no miss", *unstored[:_MAX_DESCRIBED]]
    return True, "\n".join(lines).replace("\n", "\n  ")


def run(command: Sequence[str], environment: Mapping[str, str]) -> int:
    with command_log.created() as file:
        files = os.pathsep.join(filter(None, (environment.get(gate_log.VARIABLE), file)))
        status = supervisor.run(command, {**environment, gate_log.VARIABLE: files})
        passed, message = _judge(gate_log.read(file), program_failed=status != 0)
    if message:
        print(f"preheat: {message}", file=sys.stderr, flush=True)
    return supervisor.exit_code(status) or int(not passed)
