"""``preheat export``, ``import`` and ``inspect``."""

from __future__ import annotations

import argparse
import collections
import dataclasses
import os
from collections.abc import Mapping, Sized
from typing import TYPE_CHECKING, Any

from preheat import wording
from preheat.cli import common

if TYPE_CHECKING:
    from preheat.bundle import Build

_NOUNS = {
    "entries": ("entry", "entries"),
    "graphs": ("graph",),
    "kernels": ("kernel",),
    "autotune": ("autotuning result",),
    "profiles": ("profile record",),
    "trials": ("timing record",),
    "quarantine": ("quarantine mark",),
    "declined": ("note of a frame that cannot be stored", "notes of frames that cannot be stored"),
}
_MAX_FRAMES_SHOWN = 8


def _contents(keys: Mapping[str, Sized]) -> str:
    kinds = [kind for kind in dict.fromkeys([*_NOUNS, *keys]) if kind in keys]
    counts = (wording.counted(len(keys[kind]), *_NOUNS.get(kind, (f"{kind} artifact",))) for kind in kinds)
    return wording.printable(", ".join(counts)) or "nothing"


def _require_usable_settings() -> None:
    """Raises if the store or the keys cannot be used. A program would only get a warning for these."""
    from preheat.bundle import exporter
    from preheat.host import stores

    stores.local()
    exporter.configured_signer()
    exporter.verifier()


def export(args: argparse.Namespace) -> None:
    """Write the store, or what some jobs used of it, to one file, which keeps what it holds already"""
    from preheat.bundle import exporter

    _require_usable_settings()
    keys = exporter.export(args.file, jobs=args.jobs, targets=args.targets, kinds=args.kinds, replace=args.replace)
    if args.json:
        common.print_json(keys)
    else:
        print(f"{args.file} holds {_contents(keys)} ({common.size_text(os.path.getsize(args.file))})")


def import_(args: argparse.Namespace) -> None:
    """Add bundles to the store: all of them, or nothing"""
    from preheat.bundle import importer

    _require_usable_settings()
    keys = importer.load_all(args.files, args.mega_cache, for_this_process=False)
    if args.json:
        common.print_json(keys)
    else:
        print(f"Imported {_contents(keys)}")
        if any(kind.startswith("torch.") for kind in keys):
            print("torch's artifacts are in its own cache folder. Their graphs serve plain torch.compile, not preheat.")


def _row(build: Build) -> tuple[str, ...]:
    variants = collections.Counter(build.frames)
    frames = [
        wording.short_name(name, unless_within=wording.WIDEST_NAME) + f" ({count} variants)" * (count > 1)
        for name, count in variants.items()
    ]
    if len(frames) > _MAX_FRAMES_SHOWN:
        frames[_MAX_FRAMES_SHOWN - 1 :] = [f"and {len(frames) - _MAX_FRAMES_SHOWN + 1} more"]
    threads = "any number of threads" if build.threads is None else wording.counted(build.threads, "thread")
    needs = [f"{build.gpu or build.target}, {threads}", f"torch {build.torch}", build.python, build.system]
    return "\n".join(needs), "\n".join(frames), "no" if build.problems else "yes"


def inspect(args: argparse.Namespace) -> int:
    """Check a bundle without running it, and say what it holds and whether it will run here"""
    from preheat.bundle import inspection

    summary = inspection.inspect(args.file)
    if args.json:
        common.print_json(dataclasses.asdict(summary))
    else:
        sizes = f"{common.size_text(summary.size)}, {common.size_text(summary.unpacked_size)} unpacked"
        facts = [("holds", _contents(summary.keys)), ("size", sizes), ("jobs", ", ".join(summary.jobs) or "none")]
        common.print_table(("", ""), [*facts, ("signed", f"by {summary.signed_by}" if summary.signed_by else "no")])
        if summary.builds:
            print()
            common.print_table(("built for", "frames", "runs here"), map(_row, summary.builds))
        verdict = "It will run on this machine." if summary.runs_here else "It will not run on this machine:"
        print(wording.printable("\n  ".join([f"\n{verdict}", *summary.problems])))
        if summary.frozen:
            entries = wording.counted(summary.frozen, "entry is", "entries are")
            print(f"{entries} frozen: only the same weights will hit, and the code may hold some of their numbers.")
        if summary.unconfirmed:
            print(f"{common.unconfirmed_text(summary.unconfirmed)}.")
    return int(args.require_runnable and not summary.runs_here)


def add_commands(commands: Any) -> None:
    parser = common.add_command(commands, "export", export, (*common.STORE_SETTINGS, "signing_key", "trusted_keys"))
    parser.add_argument("file", metavar="FILE")
    for flag, about in {
        "job": "only what this job has used, and its profiles",
        "target": "only code for this target, such as x86-64-v3",
        "kind": "only this kind of artifact, such as profiles",
    }.items():
        options: dict[str, Any] = {"dest": f"{flag}s", "metavar": "NAME", "action": "append", "default": []}
        parser.add_argument(f"--{flag}", help=f"{about}; may be repeated", **options)
    parser.add_argument("--replace", action="store_true", help="drop what FILE holds")
    common.add_json_flag(parser)

    parser = common.add_command(commands, "import", import_, (*common.STORE_SETTINGS, "trusted_keys", "max_size"))
    parser.add_argument("files", metavar="FILE", nargs="+")
    about = "also accept torch's Mega-Cache files, which are pickles: loading one runs whatever it holds"
    parser.add_argument("--mega-cache", action="store_true", help=about)
    common.add_json_flag(parser)

    parser = common.add_command(commands, "inspect", inspect, ("trusted_keys", "max_size"))
    parser.add_argument("file", metavar="FILE")
    parser.add_argument("--require-runnable", action="store_true", help="exit with 1 if it will not run here")
    common.add_json_flag(parser)
