"""Flags and output that the commands share. rich is imported only by those that print a table."""

from __future__ import annotations

import argparse
import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from preheat import settings, wording

STORE_SETTINGS = ("dir", "trust_dir")


def add_command(
    commands: Any, name: str, action: Callable[[argparse.Namespace], int | None], flags: Iterable[str] = STORE_SETTINGS
) -> argparse.ArgumentParser:
    about = action.__doc__ or ""
    parser: argparse.ArgumentParser = commands.add_parser(
        name, help=about.splitlines()[0], description=about, allow_abbrev=False
    )
    parser.set_defaults(command=action)
    group = parser.add_argument_group("settings")
    for setting in flags:
        field = settings.FIELDS[setting]
        names = [f"--{setting.replace('_', '-')}", *(["-v"] if setting == "verbose" else [])]
        kind: dict[str, Any] = {"action": argparse.BooleanOptionalAction} if isinstance(field.default, bool) else {}
        group.add_argument(*names, dest=setting, help=field.metadata["about"], **kind)
    return parser


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, got {text!r}")
    return int(text)


def time_span(text: str) -> float:
    try:
        return settings.parse_seconds(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a time such as 12h or 30d, got {text!r}") from None


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], right: Sequence[int] = ()) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, show_header=any(headings))
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="right" if index in right else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(wording.printable(str(cell))) for cell in row))
    console = Console()
    (console if console.is_terminal else Console(width=1000)).print(table)


def size_text(size: float) -> str:
    for unit in ("B", "kB", "MB"):
        if size < 1000:
            return f"{size:.{int(unit == 'MB')}f} {unit}"
        size /= 1000
    return f"{size:.1f} GB"


def duration_text(seconds: float) -> str:
    return (
        f"{seconds:.1f} s"
        if seconds < 120
        else f"{seconds / 60:.0f} min"
        if seconds < 7200
        else f"{seconds / 3600:.1f} h"
    )


def age_text(moment: float) -> str:
    seconds = max(0.0, time.time() - moment)
    for length, unit in ((86400, "d"), (3600, "h"), (60, "min")):
        if seconds >= length:
            return f"{seconds // length:.0f} {unit} ago"
    return "just now"


def out_of_memory_text() -> str:
    import resource

    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    limit = min((it for it in limits if it != resource.RLIM_INFINITY), default=None)
    room = "this machine has" if limit is None else f"this process's limit of {size_text(limit)}"
    return f"out of memory: a file or a stored object needs more than {room}"


def absent_store_text() -> str:
    """Says that the settings name no store, and what may have been meant. Empty if they name one."""
    from preheat.host import stores
    from preheat.store.directory import LAYOUT

    folder = stores.folder()
    if os.path.isdir(folder / LAYOUT):
        return ""
    sources = [source for source, layer in settings.layers().items() if "dir" in layer]
    origin = "the default; --dir or PREHEAT_DIR names another"
    if sources:
        origin = "set by " + {"environment": "PREHEAT_DIR", "flag or code": "--dir"}.get(sources[-1], sources[-1])
    if os.path.isfile(folder):
        origin = "it is a file; `preheat import` reads a bundle"
    elif folder.name == LAYOUT and os.path.isdir(folder):
        origin = f"did you mean {folder.parent}?"
    return wording.printable(f"there is no store at {folder} ({origin})", keep="")


def note_absent_store() -> None:
    """Says on standard error that there is no store, for a command whose output would not show it."""
    if absent := absent_store_text():
        print(f"preheat: {absent}", file=sys.stderr)


def unconfirmed_text(count: int) -> str:
    entries = wording.counted(count, "entry", "entries")
    return (
        f"{entries} of an earlier release must be confirmed by a trace, which needs no compiler; "
        "`preheat build SCRIPT` does that ahead of time"
    )
