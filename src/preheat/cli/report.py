"""``preheat report``."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from preheat import settings
from preheat.cli.common import add_command
from preheat.cli.run import add_program_arguments, command_line, environment
from preheat.errors import SettingsError

if TYPE_CHECKING:
    from preheat.report import Report

_MEASURES = {"flops": "FLOPs", "time": "time", "operators": "operators"}


class Gate(NamedTuple):
    measure: str
    share: float


def _gate(text: str) -> Gate:
    measure, _, amount = text.lower().rpartition("=")
    with contextlib.suppress(ValueError):
        number = float(amount.removesuffix("%"))
        share = number / 100 if amount.endswith("%") or number > 1 else number
        if measure in ("", *_MEASURES) and 0 <= share <= 1:
            return Gate(measure, share)
    raise argparse.ArgumentTypeError(f"expected a share such as 0.9, 90% or time=0.8, got {text!r}")


def _passes(report: Report, gate: Gate) -> bool:
    from preheat.report.text import percent

    measure = gate.measure or ("flops" if report.total.flops else "operators")
    share = getattr(report.captured, measure)
    if share < gate.share:
        captured = f"{percent(share)} of the {_MEASURES[measure]}"
        print(f"preheat: graphs captured {captured}, and --fail-under asks for {gate.share * 100:g}%", file=sys.stderr)
    elif gate.share and report.is_partial:
        print("preheat: part of the run was not measured, so --fail-under cannot tell the share", file=sys.stderr)
        return False
    return bool(share >= gate.share)


def _check_outputs(args: argparse.Namespace, outputs: list[Path]) -> None:
    """Raises if an output cannot be written. It is called before the run, which may be long."""
    for path in outputs:
        nearest = next(each for each in (path, *path.absolute().parents) if each.exists())
        if path.is_dir() or not os.access(nearest, os.W_OK) or (nearest != path and not nearest.is_dir()):
            raise SettingsError(
                f"cannot write {path}: {'it is a folder' if path.is_dir() else 'no folder to write in'}"
            )
        if path.suffix.lower() == ".py":
            raise SettingsError(f"will not write a report to {path}: put the name of the output before the script")
    if len({path.resolve() for path in outputs}) < len(outputs):
        raise SettingsError("-o, --json and --csv each need a file of their own")


def _write(report: Report, args: argparse.Namespace) -> None:
    from preheat.report.result import write

    suffix = args.output.suffix.lower() if args.output else ""
    page = {".json": report.to_json, ".csv": report.to_csv}.get(suffix, report.to_html)
    for path, form in ((args.json, report.to_json), (args.csv, report.to_csv), (args.output, page)):
        if path is not None:
            write(path, form())


def _conclude(report: Report, args: argparse.Namespace) -> int:
    print(str(report).encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding), flush=True)
    verdicts = [_passes(report, gate) for gate in args.fail_under]
    return 0 if all(verdicts) else 1


def report(args: argparse.Namespace) -> int:
    """Run a program, and show how much of it was compiled and what to fix first"""
    from preheat.report import program, ranks, result

    outputs = [path for path in (args.output, args.json, args.csv) if path is not None]
    _check_outputs(args, outputs)
    if args.combine:
        if args.program or args.module:
            raise SettingsError("--combine reads saved reports, and runs no program")
        whole = result.combine(map(result.load, args.combine))
        _write(whole, args)
        return _conclude(whole, args)
    command = command_line(args)
    meeting = ranks.Meeting.of_this_job(next((path for path in outputs if path.is_file() or not path.exists()), None))
    if meeting is not None:
        meeting.arrive()
    status, measured = program.run(command, environment(args))
    if measured is None:
        print("preheat: there is no report: the program did not import torch, or was killed", file=sys.stderr)
        return status or 1
    with meeting.joining(measured) if meeting else contextlib.nullcontext((measured, True)) as (whole, is_last):
        _write(whole, args)
    verdict = _conclude(whole, args) if is_last else 0
    return status or verdict


def add_commands(commands: Any) -> None:
    parser = add_command(commands, "report", report, settings.FIELDS)
    parser.add_argument("-o", "--output", type=Path, metavar="FILE.html", help="write a self-contained page")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write JSON, which --combine reads")
    parser.add_argument("--csv", type=Path, metavar="FILE", help="write CSV")
    parser.add_argument(
        "--fail-under",
        type=_gate,
        action="append",
        default=[],
        metavar="SHARE",
        help="exit with 1 if less of the FLOPs was captured (0.9 or 90%%); also time=SHARE and operators=SHARE",
    )
    parser.add_argument("--combine", type=Path, nargs="+", metavar="FILE", help="add up saved JSON files instead")
    add_program_arguments(parser)
    parser.usage = "%(prog)s [options] (COMMAND [ARGS ...] | -m MODULE [ARGS ...] | --combine FILE ...)"
