"""``preheat doctor``."""

from __future__ import annotations

import argparse
import os
import platform
import shutil
import sysconfig
from collections.abc import Iterator
from typing import Any, NamedTuple

import preheat
from preheat import settings
from preheat.cli import common
from preheat.errors import StoreError


class Finding(NamedTuple):
    state: str  # ok, note or problem
    subject: str
    text: str


def _torch() -> Finding:
    try:
        from preheat.replay import compat
    except ImportError as error:
        return Finding("problem", "torch", f"cannot be imported: {error}")
    if compat.is_tested():
        return Finding("ok", "torch", compat.torch_build())
    first, last = (".".join(map(str, compat.TESTED[index])) for index in (0, -1))
    return Finding(
        "problem", "torch", f"{compat.torch_build()} is untested, so nothing is cached; use {first} to {last}"
    )


def _compiler() -> Finding:
    name = os.environ.get("CXX", "g++")
    if (path := shutil.which(name)) is None:
        return Finding("note", "compiler", f"{name} is not here: stored entries run, and anything else runs eagerly")
    if not os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h")):
        return Finding("problem", "compiler", f"{path} cannot build kernels without Python.h; install python3-dev")
    return Finding("ok", "compiler", path)


def _store(has_torch: bool) -> Iterator[Finding]:
    from preheat.entry.records import Entry
    from preheat.runtime import stores
    from preheat.store.cache import Cache

    folder = stores.folder()
    try:
        if folder.exists() and not folder.is_dir():
            raise StoreError(f"{folder} is not a folder")
        entries = [entry for _, entry in Cache(stores.local()).every(Entry) if entry.program]
    except (OSError, StoreError) as error:
        yield Finding("problem", "store", str(error))
        return
    if stores.is_writable(folder) and not settings.current().readonly:
        yield Finding("ok", "store", str(folder))
    else:
        yield Finding("note" if folder.exists() else "problem", "store", f"{folder} is read-only: nothing new is kept")
    if has_torch:
        from preheat.replay.lookup import shortfalls

        unusable = [found[0] for entry in entries if (found := shortfalls(entry.target))]
        text = f"{len(entries) - len(unusable)} of {len(entries)} can run here" if entries else "none yet"
        yield Finding("note" if unusable else "ok", "entries", "; ".join([text, *dict.fromkeys(unusable)]))


def doctor(args: argparse.Namespace) -> int:
    """Check the set-up: torch, the compiler, the store and the settings"""
    torch = _torch()
    findings = [
        Finding("ok", "preheat", f"{preheat.__version__} on Python {platform.python_version()}"),
        torch,
        _compiler(),
    ]
    findings += _store(has_torch="cannot be imported" not in torch.text)
    chosen = {name: (value, source) for source, layer in settings.layers().items() for name, value in layer.items()}
    findings += [Finding("ok", "setting", f"{name} = {value} ({source})") for name, (value, source) in chosen.items()]
    known = set(map(settings.variable, settings.FIELDS))
    strays = [name for name in os.environ if name.startswith("PREHEAT_") and name not in known]
    findings += [Finding("note", "setting", f"{name} is set, but is no setting") for name in strays]
    if args.json:
        common.print_json([finding._asdict() for finding in findings])
    else:
        common.print_table(("", "", ""), findings)
    return int(any(finding.state == "problem" for finding in findings))


def add_commands(commands: Any) -> None:
    common.add_json_flag(common.add_command(commands, "doctor", doctor))
