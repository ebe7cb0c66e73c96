"""A report, and its JSON form.

The JSON holds the fields of ``Report``, a format version, and figures that follow from the fields, which are worked
out again on reading. A later release may add keys without raising the version.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from preheat import atomic
from preheat.report import rows, text
from preheat.report.data import Histograms, ReportData
from preheat.report.errors import ReportError

VERSION = 1
MAX_BYTES = 256 * 10**6


class Report(ReportData, kw_only=True):
    """How much of a program ran in compiled graphs. Reports add up with ``+`` and ``sum()``."""

    def __add__(self, other: Report) -> Report:
        return combine([self, other]) if isinstance(other, Report) else NotImplemented

    def __radd__(self, other: int) -> Report:
        return combine([self]) if other == 0 else NotImplemented

    def __str__(self) -> str:
        return text.summary(self)

    def _repr_html_(self) -> str:
        from preheat.report import page

        return page.framed(self)

    def to_json(self) -> str:
        plain, total = msgspec.to_builtins, self.total
        names = ("captured", "in_graphs", "total", "graph_calls", "operators_fused", "compile_seconds", "load_seconds")
        data = {"version": VERSION, **{name: plain(getattr(self, name)) for name in names}}
        data |= {"distinct_graphs": len(self.graphs), **plain(self)}
        for graph, row in zip(self.graphs, data["graphs"], strict=True):
            row |= plain(graph.work) | {"intensity": graph.intensity, "flops_per_second": graph.flops_per_second}
        for eager, row in zip(self.uncaptured, data["uncaptured"], strict=True):
            row["share"] = plain(eager.work.of(total))
        for rank, row in zip(self.ranks, data["ranks"], strict=True):
            row["captured"] = plain(rank.captured)
        return json.dumps(data, indent=2) + "\n"

    def to_csv(self) -> str:
        return text.table(self)

    def to_html(self) -> str:
        from preheat.report import page

        return page.render(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the form that the name ends in: ``.html``, ``.json`` or ``.csv``."""
        forms = {".html": self.to_html, ".htm": self.to_html, ".json": self.to_json, ".csv": self.to_csv}
        if (form := forms.get(Path(path).suffix.lower())) is None:
            raise ReportError(f"cannot tell what to write to {path}: end its name in .html, .json or .csv")
        write(Path(path), form())


def write(path: Path, content: str) -> None:
    """Writes a text file, and makes its folder. A reader, or another rank, never sees half of it."""
    data = content.encode(errors="backslashreplace")
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(data)
            return
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        with atomic.replacing(target) as temporary:
            temporary.write_bytes(data)
    except OSError as error:
        raise ReportError(f"cannot write {path}: {error.strerror}") from None


def load(path: str | os.PathLike[str]) -> Report:
    """Reads a report that was saved as JSON."""
    try:
        with open(path, "rb") as file:
            if len(text := file.read(MAX_BYTES + 1)) > MAX_BYTES:
                raise ReportError(f"{path} is over the limit of {MAX_BYTES // 10**6} MB for a report")
        data = json.loads(text)
        if not (isinstance(data, dict) and isinstance(data.get("version"), int) and "uncaptured" in data):
            raise ValueError("it lacks a version or the list `uncaptured`")
        if data["version"] > VERSION:
            raise ReportError(
                f"{path} has format {data['version']}, and this preheat reads up to {VERSION}; upgrade preheat"
            )
        return msgspec.convert(data, Report)
    except OSError as error:
        raise ReportError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise ReportError(f"{path} is not a report in JSON: {error}") from None


def added_histograms(parts: Iterable[Histograms]) -> Histograms:
    """Returns the sum of histograms, without the values whose calls add up to nothing."""
    counts: dict[str, dict[str, list[dict[int | float, int]]]] = {}
    for part in parts:
        for frame, labels in part.items():
            for label, pairs in labels.items():
                counts.setdefault(frame, {}).setdefault(label, []).append(dict(pairs))
    found: Histograms = {}
    for frame in sorted(counts):
        for label, each in sorted(counts[frame].items()):
            if pairs := sorted(rows.added_counts(*each).items()):
                found.setdefault(frame, {})[label] = pairs
    return found


def varying(histograms: Histograms) -> Histograms:
    """Returns the histograms that have more than one value."""
    kept = {frame: {name: it for name, it in sizes.items() if len(it) > 1} for frame, sizes in histograms.items()}
    return {frame: sizes for frame, sizes in kept.items() if sizes}


def combine(reports: Iterable[Report]) -> Report:
    parts = list(reports)
    listed = ("graphs", "uncaptured", "ranks", "timeline", "uncounted", "notes")
    fields: dict[str, Any] = {name: [row for part in parts for row in getattr(part, name)] for name in listed}
    misses = rows.added_counts(*(part.misses for part in parts))
    return Report(**fields, misses=misses, histograms=added_histograms(part.histograms for part in parts))
