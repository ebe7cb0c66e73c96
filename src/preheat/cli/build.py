"""``preheat build``."""

from __future__ import annotations

import argparse
import json
import os
import sys
import tempfile
from typing import Any

from preheat import settings
from preheat.cli import common, profile, run
from preheat.errors import PreheatError


def _print_results(prepared: list[dict[str, Any]]) -> None:
    from preheat.cli.profile_tables import share_text, short_name

    rank = os.environ.get("RANK", "")
    rows = [
        (
            short_name(it["frame"]),
            it["inputs"],
            share_text(it["share"]),
            ("static, " if it["static"] else "") + ": ".join(filter(None, (it["outcome"], it["detail"]))),
        )
        for it in prepared
    ]
    common.print_table(("frame", "inputs", "calls", f"result on rank {rank}" if rank else "result"), rows, right=[2])


def build(args: argparse.Namespace) -> int:
    """Compile ahead of time every variant that the profile calls for

    The script has to call each compiled function once. That call's arguments are resized for the other variants.
    """
    from preheat.host import jobs, stores
    from preheat.launch import supervisor
    from preheat.runtime.ahead.results import Prepared, settled

    command, environment = run.command_line(args), run.environment(args)
    stores.local()  # Raises if the store cannot be trusted.
    cache = stores.current()
    if (
        settings.current().disable
        or cache is None
        or (cache.readonly and (cache.remote is None or cache.remote.readonly))
    ):
        raise PreheatError("nothing that is built could be kept: preheat is disabled, or the store is read-only")
    with tempfile.NamedTemporaryFile("r", prefix="preheat-build-") as results:
        status = supervisor.run(command, environment | {jobs.BUILD_VARIABLE: results.name})
        reports = [json.loads(line) for line in results if line.endswith("\n")]
    prepared = [vars(it) for it in settled([Prepared(**each) for report in reports for each in report["prepared"]])]
    if prepared:
        _print_results(prepared)
    for job, name in dict.fromkeys((it["job"], name) for it in reports for name in it["unprofiled"]):
        others = ", ".join(profile.job_text(*each) for each in profile.stored_jobs() if each[0] != job)
        problem = f"the job {job} has no profile of {name}, so only the script's own calls were compiled"
        hint = f"; --job chooses another: {others}" if others and not prepared else ""
        print(common.printable(f"preheat: {problem}{hint}"), file=sys.stderr)
    if not status and not reports:
        raise PreheatError("the program called nothing that preheat compiles, so nothing was built")
    return supervisor.exit_code(status) or int(any(it["outcome"] == "failed" for it in prepared))


def add_commands(commands: Any) -> None:
    flags = [name for name in settings.FIELDS if name not in ("on_miss", "check", "disable")]
    run.add_program_arguments(common.add_command(commands, "build", build, flags))
