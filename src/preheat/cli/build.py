"""``preheat build``."""

from __future__ import annotations

import argparse
import sys
from typing import TYPE_CHECKING, Any

from preheat import settings, wording
from preheat.cli import common, profile, run
from preheat.errors import PreheatError

if TYPE_CHECKING:
    from preheat.runtime.ahead.results import Prepared


def _print_results(prepared: list[Prepared]) -> None:
    from preheat.cli.profile_tables import share_text
    from preheat.host import ranks

    def result(it: Prepared) -> str:
        return ("static, " if it.static else "") + ": ".join(filter(None, (it.outcome, it.detail)))

    rows = [(wording.short_name(it.frame), it.inputs, share_text(it.share), result(it)) for it in prepared]
    heading = "result" if (rank := ranks.rank()) is None else f"result on rank {rank}"
    common.print_table(("frame", "inputs", "calls", heading), rows, right=[2])


def build(args: argparse.Namespace) -> int:
    """Compile ahead of time every variant that the profile calls for

    The program has to call each compiled function once. That call's arguments are resized for the other variants.
    """
    from preheat.host import stores
    from preheat.launch import building, supervisor
    from preheat.runtime.ahead.results import Result, settled

    command, environment = run.command_line(args), run.environment(args)
    stores.local()  # Raises if the store cannot be trusted.
    cache = stores.current()
    if settings.current().disable or cache is None or cache.keeps_nothing:
        raise PreheatError("nothing that is built could be kept: preheat is disabled, or the store is read-only")
    status, reports = building.run(command, environment)
    prepared = settled([each for report in reports for each in report.prepared])
    if prepared:
        _print_results(prepared)
    if not status and not reports:
        raise PreheatError("the program called nothing that preheat compiles, so nothing was built")
    if args.watch and not status:
        from preheat.cli.watch import Watcher

        return Watcher(command, environment, cache, reports).run()
    for job, name in dict.fromkeys((it.job, name) for it in reports for name in it.unprofiled):
        others = ", ".join(profile.job_text(*each) for each in profile.stored_jobs() if each[0] != job)
        problem = f"the job {job} has no profile of {name}, so only the script's own calls were compiled"
        hint = f"; --job chooses another: {others}" if others and not prepared else ""
        print(wording.printable(f"preheat: {problem}{hint}"), file=sys.stderr)
    return supervisor.exit_code(status) or int(any(it.outcome == Result.FAILED for it in prepared))


def add_commands(commands: Any) -> None:
    flags = [name for name in settings.FIELDS if name not in ("on_miss", "check", "disable")]
    parser = common.add_command(commands, "build", build, flags)
    about = "then stay up, and run the program again to build the calls that machines sharing the store have missed"
    parser.add_argument("--watch", action="store_true", help=about)
    run.add_program_arguments(parser)
