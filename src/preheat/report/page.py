"""A report as one HTML page, which has no script and loads nothing."""

from __future__ import annotations

import collections
import functools
import html
import math
from importlib import resources
from typing import Any, NamedTuple

import jinja2

from preheat.counters import Outcome
from preheat.report import text
from preheat.report.data import ReportData
from preheat.report.rows import Kind, Served, fitted_name, share

_MAX_BARS = 24
_LANES = 40
_KINDS = {
    Kind.BREAK: "graph break",
    Kind.SKIPPED: "function skipped",
    Kind.DISABLED: "disabled",
    Kind.MISS: "cache miss",
    Kind.OUTSIDE: "not compiled",
}
_OUTCOMES = {
    Outcome.DIRECT_HIT: "direct hit",
    Outcome.GRAPH_HIT: "graph hit",
    Outcome.COMPILE: "compile",
    Outcome.TRACED: "traced, no graph",
    Outcome.EAGER_FALLBACK: "left to eager",
    "left_to_torch": "left to torch.compile",
    Outcome.ERROR: "refused",
}


class Coverage(NamedTuple):
    name: str
    part: str
    whole: str
    captured: float
    # Eager work under torch.compile, and not under it.
    inside: float
    outside: float


class Bar(NamedTuple):
    label: str
    calls: int


def _coverage(report: ReportData) -> list[Coverage]:
    forms: dict[str, tuple[str, Any]] = {
        "FLOPs": ("flops", functools.partial(text.scaled, unit="FLOP")),
        "Time": ("seconds", text.duration),
        "Operators": ("operators", "{:,}".format),
    }
    cards = []
    for name, (field, form) in forms.items():
        part, outside, whole = (getattr(work, field) for work in (report.in_graphs, report.outside, report.total))
        shares = (share(each, whole) for each in (part, max(0, whole - part - outside), outside))
        cards.append(Coverage(name, form(part), form(whole), *shares))
    return cards


def _bars(pairs: list[tuple[int | float, int]]) -> list[Bar]:
    """Returns a bar for each value or, if there are many values, for each of some equal ranges."""
    pairs = [pair for pair in pairs if math.isfinite(pair[0])]
    if len(pairs) <= _MAX_BARS:
        return [Bar(f"{value:g}", calls) for value, calls in pairs]
    low, high = min(pairs)[0], max(pairs)[0]
    are_whole = all(value == int(value) for value, _ in pairs)
    width = math.ceil((high - low + 1) / _MAX_BARS) if are_whole else (high - low) / (_MAX_BARS - 1) or 1
    counts: collections.Counter[int] = collections.Counter()
    for value, calls in pairs:
        counts[int((value - low) // width)] += calls
    return [Bar(f"{low + index * width:.6g}+", counts[index]) for index in range(max(counts) + 1)]


def _plots(report: ReportData) -> list[tuple[str, str, list[Bar], list[str]]]:
    """Returns the histograms to draw.

    One size passes through many frames. It is drawn once, under its plainest name, with its other names listed.
    """
    sizes = [(frame, label, pairs) for frame, labels in report.histograms.items() for label, pairs in labels.items()]
    plots: dict[Any, tuple[str, str, list[Bar], list[str]]] = {}
    for frame, label, pairs in sorted(sizes, key=lambda it: ("(resumed)" in it[0], it[0].count("."), it[0], it[1])):
        common = math.gcd(*(calls for _, calls in pairs)) or 1
        shape = tuple((value, calls // common) for value, calls in pairs)
        if shape in plots:
            plots[shape][3].append(f"{label} in {fitted_name(frame)}")
        elif bars := _bars(pairs):
            plots[shape] = (frame, label, bars, [])
    return list(plots.values())


def _lanes(report: ReportData) -> list[tuple[str, list[Served]]]:
    """Returns the rows of the timeline: one for each frame, or for each rank of a job."""
    by_rank = len({each.rank for each in report.timeline}) > 1
    lanes: dict[str, list[Served]] = {}
    for each in sorted(report.timeline, key=lambda each: each.rank or 0) if by_rank else report.timeline:
        name = f"rank {each.rank}" if by_rank else fitted_name(each.frame)
        lanes.setdefault(name if name in lanes or len(lanes) < _LANES else "all others", []).append(each)
    return list(lanes.items())


def _ticks(end: float) -> list[float]:
    """Returns round numbers from 0, the last of which is past the end."""
    power = 10.0 ** math.floor(math.log10(end / 7))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * 7 >= end)
    return [step * index for index in range(math.ceil(end / step) + 1)]


def _misses(report: ReportData) -> list[tuple[str, int, list[tuple[str, ...]]]]:
    examples: dict[str | None, dict[tuple[str, ...], None]] = collections.defaultdict(dict)
    for each in report.timeline:
        examples[each.reason][each.frame, *each.causes] = None
    return [(reason, count, list(examples[reason])) for reason, count in report.misses.items()]


def _gist(causes: tuple[str, ...]) -> str:
    """Returns the one cause to show for a miss: why it was not stored, or else the first difference."""
    telling = [each for each in causes if each.startswith("it was not stored")] or causes
    first = next((each for each in telling if not each.endswith(":")), "")
    return first.removeprefix("- ").removeprefix("the nearest stored entry differs in one thing: ")


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters.update(percent=text.percent, scaled=text.scaled, duration=text.duration, counted=text.counted)
    environment.filters.update(short=fitted_name, gist=_gist)
    environment.filters["width"] = lambda part, whole=1: f"{100 * share(part, whole):.2f}%"
    files = resources.files(__package__)
    environment.globals["style"] = files.joinpath("page.css").read_text(encoding="utf-8")
    return environment.from_string(files.joinpath("page.html").read_text(encoding="utf-8"))


def render(report: ReportData) -> str:
    return _template().render(
        report=report,
        total=report.total,
        title=", ".join(dict.fromkeys(rank.job for rank in report.ranks)) or "report",
        coverage=_coverage(report),
        fixes=[row for row in report.uncaptured if row.kind is not Kind.OUTSIDE],
        outside=[row for row in report.uncaptured if row.kind is Kind.OUTSIDE],
        sizes=text.variant_sizes(report.graphs),
        lanes=_lanes(report),
        ticks=_ticks(max([0.01, *(each.start + each.seconds for each in report.timeline)])),
        misses=_misses(report),
        histograms=_plots(report),
        remarks=text.remarks(report),
        kinds=_KINDS,
        outcomes=_OUTCOMES,
    )


def framed(report: ReportData) -> str:
    """Returns the page inside an iframe, so that its styles do not touch a notebook's."""
    style = "width: 100%; height: 48rem; border: 0"
    return f'<iframe sandbox style="{style}" srcdoc="{html.escape(render(report))}"></iframe>'
