"""What a bundle holds, and whether it will run here."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from preheat.bundle.schema import Keys, Outline
from preheat.bundle.unpacker import Checked
from preheat.entry.records import Entry
from preheat.store.base import store_kind


@dataclass(frozen=True)
class Build:
    """Entries that need the same of a machine. ``problems`` says why they will not run on this one."""

    target: str
    torch: str
    python: str
    system: str
    gpu: str
    # None for code that runs with any number.
    threads: int | None
    # The frame of each entry, so a name comes once for each of its variants.
    frames: list[str]
    problems: list[str]


@dataclass(frozen=True)
class Summary:
    """What a bundle holds.

    ``runs_here`` means that it can be imported, and each frame has an entry for this machine.
    """

    keys: Keys
    jobs: list[str]
    builds: list[Build]
    size: int
    unpacked_size: int
    signed_by: str | None
    runs_here: bool
    problems: list[str]
    # Entries of an earlier release. They run here, but each process traces them until they are stored anew.
    unconfirmed: int = 0
    # Entries that were compiled with `freezing`. They fit one set of weights, and may hold a little of it.
    frozen: int = 0


def builds_in(
    bundle: Checked, threads_of: Callable[[Outline], int | None], problems_of: Callable[[Outline], list[str]]
) -> list[Build]:
    builds: dict[object, Build] = {}
    for key, outline in bundle.records.items():
        if store_kind(key) == Entry.kind and outline.program and (needs := outline.target):
            facts = (needs.label, needs.torch, needs.python, needs.system, needs.gpu, threads_of(outline))
            problems = problems_of(outline)
            builds.setdefault((facts, *problems), Build(*facts, [], problems)).frames.append(outline.name)
    for build in builds.values():
        build.frames.sort()
    return sorted(builds.values(), key=lambda build: (bool(build.problems), build.target, build.torch))


def why_not(builds: list[Build]) -> list[str]:
    if not builds:
        return ["it holds no compiled frame"]
    served = {frame for build in builds if not build.problems for frame in build.frames}
    unserved = [build for build in builds if not served.issuperset(build.frames)]
    return list(dict.fromkeys(problem for build in unserved for problem in build.problems))
