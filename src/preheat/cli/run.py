"""``preheat run``."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path
from typing import Any

from preheat import launch, settings
from preheat.cli.common import add_command
from preheat.errors import SettingsError


def add_program_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [settings] (SCRIPT | -m MODULE) [ARGS ...]"
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    parser.add_argument("program", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS ...]", help="the program to run")


def command_line(args: argparse.Namespace) -> list[str]:
    if args.module:
        return [sys.executable, "-m", *args.module, *args.program]
    program = args.program[1:] if args.program[:1] == ["--"] else args.program
    if not program:
        raise SettingsError("nothing to run: give a script, or -m and a module")
    if not os.path.exists(program[0]):
        hint = "; leave out `python`" if os.path.basename(program[0]).startswith("python") else ""
        raise SettingsError(f"cannot run {program[0]}: no such file{hint}")
    return [sys.executable, *program]


def environment(args: argparse.Namespace) -> dict[str, str]:
    """Returns the variables that start preheat in the program and its Python children, with the settings in force."""
    # Every setting is passed on, with paths made absolute, since the program may change its working folder.
    chosen = {name: value for layer in settings.layers().values() for name, value in layer.items()}
    variables = {settings.variable(name): settings.as_text(value) for name, value in chosen.items()}
    start_up = str(Path(launch.__file__).with_name("_site"))
    search_path = os.environ.get("PYTHONPATH", "")
    inherited = [entry for entry in search_path.split(os.pathsep) if search_path and entry != start_up]
    return {**os.environ, **variables, "PYTHONPATH": os.pathsep.join([start_up, *inherited])}


def run(args: argparse.Namespace) -> int:
    """Run an unmodified program, with torch.compile served from the store"""
    command = command_line(args)
    if not args.require_hits:
        # The program takes over this process, so its arguments, exit code and signals are simply its own.
        os.execve(command[0], command, environment(args))
    from preheat.launch import gate

    return gate.run(command, environment(args))


def add_commands(commands: Any) -> None:
    parser = add_command(commands, "run", run, settings.FIELDS)
    about = "exit with 1 if any frame misses, in the program or its children, or if none is served"
    parser.add_argument("--require-hits", action="store_true", help=about)
    add_program_arguments(parser)
