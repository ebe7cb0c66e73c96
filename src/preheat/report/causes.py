"""Says why a site ran eagerly, from the graph breaks that were noted in its functions."""

from __future__ import annotations

import collections
import linecache
import re
from collections.abc import Iterable
from typing import Any

import msgspec

from preheat.compat import dynamo_if_loaded
from preheat.entry.figures import Break, line_checksum
from preheat.replay.identity.fingerprint import is_torch_name
from preheat.report.lines import Place, Site
from preheat.report.rows import Kind, Line
from preheat.wording import short_path

_RESUMED = re.compile(r"torch_dynamo_resume_in_(.*?)(?:_at_\d+)+")
_LONGEST_SOURCE = 240


def _function(place: Place) -> str:
    return _RESUMED.sub(r"\1", place.function)


def _line_of(place: Place | None) -> Line:
    if place is None:
        return Line()
    source = linecache.getline(place.file, place.line).strip()[:_LONGEST_SOURCE]
    return Line(short_path(place.file), place.line, _function(place), source)


def _located(found: Break, file: str) -> int:
    """Returns the line that a break is at now, since lines above it may have been added or removed."""
    lines = sorted(range(1, len(linecache.getlines(file)) + 1), key=lambda line: abs(line - found.line))
    return next((line for line in lines if line_checksum(file, line) == found.checksum), found.line)


def _earlier_breaks() -> dict[tuple[str, int], str]:
    """Returns Dynamo's own reasons by file and line. They cover what was traced before preheat took notes."""
    listed = dynamo_if_loaded.graph_breaks()
    return {(it.user_stack[0].filename, it.user_stack[0].lineno): it.reason for it in listed if it.user_stack}


class Causes:
    def __init__(self, breaks: Iterable[Break], has_unseen_misses: bool) -> None:
        """``has_unseen_misses`` says that a frame whose lines are not followed, such as one of torch's, has missed."""
        self._breaks: dict[tuple[str, str], list[Break]] = collections.defaultdict(list)
        for found in dict.fromkeys(breaks):
            self._breaks[found.module, found.function].append(found)
        self._has_unseen_misses = has_unseen_misses
        self._earlier = _earlier_breaks()
        self._lines: dict[tuple[Break, str], int] = {}

    def _placed(self, place: Place) -> list[tuple[Break, int]]:
        """Returns the breaks in a place's function, the latest first, each with its line."""
        noted = self._breaks.get((place.module, _function(place).rpartition(".")[2]), [])
        noted = [found for found in noted if found.qualname in ("", _function(place))]
        for found in noted:
            if (found, place.file) not in self._lines:
                self._lines[found, place.file] = _located(found, place.file)
        return [(found, self._lines[found, place.file]) for found in reversed(noted)]

    def _as_it_is_now(self, place: Place) -> Place:
        """Returns a place in stored code with the line number that it has in the file now."""
        lines = [line for found, line in self._placed(place) if found.offset == place.offset]
        line = min(lines, key=lambda line: abs(line - place.line), default=place.line)
        return place._replace(line=line, offset=None)

    def _break_at(self, place: Place) -> tuple[Break, int] | None:
        placed = self._placed(place)
        if placed:
            # One on this very line, else one that left the function to eager, else the nearest.
            return min(placed, key=lambda it: (it[1] != place.line, not it[0].skips, abs(it[1] - place.line)))
        if message := self._earlier.get((place.file, place.line)):
            from preheat.record.trace.graph_notes import describe

            return Break(place.module, place.function, place.line, 0, *describe(message)), place.line
        return None

    def explain(self, site: Site) -> dict[str, Any]:
        """Returns the fields of a row that say where and why."""
        chain = tuple(map(self._as_it_is_now, site.chain))
        own = self._as_it_is_now(site.own) if site.own else chain[-1] if chain else None
        return msgspec.structs.asdict(_line_of(own)) | self._why(site._replace(own=own, chain=chain))

    def _why(self, site: Site) -> dict[str, Any]:
        if site.disabled:
            reason = f"{site.disabled} is under torch.compiler.disable"
            return {"kind": Kind.DISABLED, "reason": reason, "hint": "Remove that, or move work out of the function."}
        if not site.compiled:
            return {"kind": Kind.OUTSIDE, "reason": "Not under torch.compile"}
        if site.missed:
            return self._miss()
        for place in reversed(site.chain):
            if at := self._break_at(place):
                found, cause = at[0], place._replace(line=at[1])
                is_shown = cause != site.own and not (
                    is_torch_name(place.module) or place.module.startswith("preheat.")
                )
                return {
                    "kind": Kind.SKIPPED if found.skips else Kind.BREAK,
                    "reason": found.reason,
                    "detail": found.detail,
                    "hint": found.hint,
                    "cause": _line_of(cause) if is_shown else None,
                }
        if self._has_unseen_misses:
            return self._miss()
        return {
            "kind": Kind.SKIPPED,
            "reason": "Left to eager without a graph break",
            "detail": "Dynamo does not trace this code, or a setting or a stance has turned it off.",
        }

    def _miss(self) -> dict[str, Any]:
        hint = "`preheat why` says how the nearest entry differs."
        return {"kind": Kind.MISS, "reason": "No stored entry fits, and it was not compiled", "hint": hint}
