"""The ``preheat`` command."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence

import preheat
from preheat import notices, settings
from preheat.cli import build, bundle, common, doctor, history, profile, remote, report, run, store
from preheat.errors import PreheatError, SettingsError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="preheat", description="A portable compile cache for torch.compile.")
    parser.add_argument("--version", action="version", version=f"preheat {preheat.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for group in (run, history, store, doctor, profile, build, bundle, remote, report):
        group.add_commands(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    if not hasattr(args, "command"):
        parser.print_help()
        return 2
    flags = {name: value for name in settings.FIELDS if (value := getattr(args, name, None)) is not None}
    try:
        args.flags = {name: settings.parse(name, value, f"--{name.replace('_', '-')}") for name, value in flags.items()}
        settings.configure(**args.flags)
        # doctor lists them itself, and a program warns when it opens the store.
        if args.command not in (doctor.doctor, run.run, build.build, report.report):
            notices.is_first("variables")  # So that opening the store does not say it again.
            for problem in settings.stray_variables():
                print(f"preheat: {problem}", file=sys.stderr)
        status = int(args.command(args) or 0)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (PreheatError, OSError) as error:
        print(f"preheat: {error}", file=sys.stderr)
        return 2 if isinstance(error, SettingsError) else 1
    except MemoryError:
        print(f"preheat: {common.out_of_memory_text()}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
