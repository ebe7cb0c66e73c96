"""``preheat run``."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path
from typing import Any

from preheat import launch, settings, wording
from preheat.cli.common import add_command
from preheat.errors import SettingsError
from preheat.launch import command


def add_program_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [settings] (COMMAND | -m MODULE) [ARGS ...]"
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    about = "a Python script, a program on PATH, or any other file that can be run"
    parser.add_argument("program", nargs=argparse.REMAINDER, metavar="COMMAND [ARGS ...]", help=about)


def command_line(args: argparse.Namespace) -> list[str]:
    if args.module:
        return [sys.executable, "-m", *args.module, *args.program]
    program = args.program[1:] if args.program[:1] == ["--"] else args.program
    if not program:
        raise SettingsError("nothing to run: give a script or a command, or -m and a module")
    line = command.resolved(program)
    if option := command.isolating_option(line):
        problem = f"{program[0]} runs without preheat, since Python's option {option} keeps it out"
        print(wording.printable(f"preheat: {problem}"), file=sys.stderr, flush=True)
    return line


def environment(args: argparse.Namespace) -> dict[str, str]:
    """Returns the variables that start preheat in the program and its Python children, with the settings in force."""
    # Every setting is passed on, with paths made absolute, since the program may change its working folder.
    chosen = {name: value for layer in settings.layers().values() for name, value in layer.items()}
    variables = {settings.variable(name): settings.as_text(value) for name, value in chosen.items()}
    start_up = str(Path(launch.__file__).with_name("_site"))
    search_path = os.environ.get("PYTHONPATH", "")
    inherited = [entry for entry in search_path.split(os.pathsep) if search_path and entry != start_up]
    variables |= {"PYTHONPATH": os.pathsep.join([start_up, *inherited]), "_PREHEAT_START": start_up}
    return {**os.environ, **variables}


def run(args: argparse.Namespace) -> int:
    """Run an unmodified program, with torch.compile served from the store"""
    line = command_line(args)
    if not args.require_hits:
        # The program takes over this process, so its arguments, exit code and signals are simply its own.
        command.become(line, environment(args))
    from preheat.launch import gate

    return gate.run(line, environment(args))


def add_commands(commands: Any) -> None:
    parser = add_command(commands, "run", run, settings.FIELDS)
    about = "exit with 1 if any frame misses, in the program or its children, or if none is served"
    parser.add_argument("--require-hits", action="store_true", help=about)
    add_program_arguments(parser)
