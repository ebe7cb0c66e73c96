"""What became of the variants of a plan."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field


class Result(enum.StrEnum):
    LOADED = "loaded"
    CONFIRMED = "confirmed"
    COMPILED = "compiled"
    DROPPED = "dropped"  # A static variant that was no faster.
    SKIPPED = "skipped"
    FAILED = "failed"


@dataclass(frozen=True)
class Prepared:
    """What became of one variant. ``share`` is its share of the profiled calls."""

    frame: str
    inputs: str
    static: bool
    share: float
    # The value of a Result.
    outcome: str
    detail: str = ""


@dataclass(frozen=True)
class BuildReport:
    """What a program tells ``preheat build`` about one compiled function."""

    job: str
    # The key under which the function's missed calls are stored.
    lookup: str
    frame: str
    prepared: list[Prepared] = field(default_factory=list)
    unprofiled: list[str] = field(default_factory=list)
    # What became of missed calls, by their keys.
    missed: dict[str, Prepared] = field(default_factory=dict)


def settled(results: Sequence[Prepared]) -> list[Prepared]:
    """Returns the results without repeats, and without the skips of variants that another call has served."""
    done = {(it.frame, it.inputs, it.static) for it in results if it.outcome != Result.SKIPPED}
    kept = (it for it in results if it.outcome != Result.SKIPPED or (it.frame, it.inputs, it.static) not in done)
    return list(dict.fromkeys(kept))
