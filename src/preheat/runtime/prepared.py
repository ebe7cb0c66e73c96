"""What became of the variants of a plan."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Prepared:
    frame: str
    inputs: str
    static: bool
    share: float
    # loaded, confirmed, compiled, dropped (a static variant that was no faster), skipped or failed.
    outcome: str
    detail: str = ""


def settled(results: Sequence[Prepared]) -> list[Prepared]:
    """A variant that one call could not be resized for may have been served by another."""
    done = {(it.frame, it.inputs, it.static) for it in results if it.outcome != "skipped"}
    kept = (it for it in results if it.outcome != "skipped" or (it.frame, it.inputs, it.static) not in done)
    return list(dict.fromkeys(kept))
