"""Profiles, plans and drift as tables."""

from __future__ import annotations

import collections
import sys
from collections.abc import Iterator, Mapping, Sequence

from preheat import wording
from preheat.cli import common
from preheat.profile import histogram, planner
from preheat.profile.drift import Drift
from preheat.profile.model import FrameProfile, Profile
from preheat.profile.names import axis_name, input_name

_BINS = 8
_BAR_WIDTH = 24
_MOST_ROWS = 6


def share_text(share: float) -> str:
    return "<1%" if 0 < share < 0.01 else ">99%" if 0.99 < share < 1 else f"{share:.0%}"


def _bins(spread: Mapping[float, int]) -> Iterator[tuple[str, int]]:
    values = sorted(spread)
    width = (values[-1] - values[0]) / _BINS
    groups: dict[float, list[float]] = collections.defaultdict(list)
    for value in values:
        groups[value if len(values) <= _BINS else min((value - values[0]) // width, _BINS - 1)].append(value)
    for group in groups.values():
        ends = (f"{it:g}" if isinstance(it, float) else str(it) for it in sorted({group[0], group[-1]}))
        yield " to ".join(ends), sum(spread[value] for value in group)


def _histogram_rows(frame: FrameProfile) -> Iterator[tuple[str, ...]]:
    spreads = histogram.marginals(frame.rows)
    block = "█" if (sys.stdout.encoding or "").lower().startswith("utf") else "#"
    for axes in planner.moving_together(frame.rows)[:_MOST_ROWS]:
        names = [axis_name(axes[0]), *(f"= {axis_name(axis)}" for axis in axes[1:3])]
        names += [f"and {len(axes) - 3} more"] if len(axes) > 3 else []
        bins = list(_bins(spreads[axes[0]]))
        tallest = max(calls for _, calls in bins)
        for line in range(max(len(names), len(bins))):
            name = f"  {names[line]}" if line < len(names) else ""
            if line < len(bins):
                label, calls = bins[line]
                yield name, label, share_text(calls / frame.calls), block * -(-_BAR_WIDTH * calls // tallest)
            else:
                yield name, "", "", ""


def _print_frame(name: str, frame: FrameProfile) -> None:
    ranks = sorted({run.rank for run in frame.runs.values() if run.rank is not None})
    on_ranks = f" on {wording.counted(len(ranks), 'rank')}" if ranks else ""
    print(f"\n{wording.printable(name)}: {wording.counted(frame.calls, 'call')}{on_ranks}")
    inputs = sorted(frame.inputs.items(), key=lambda item: (not item[1].varies, item[0]))
    if inputs:
        rest = [(f"  and {len(inputs) - 2 * _MOST_ROWS} more", "")] if len(inputs) > 2 * _MOST_ROWS else []
        shown = [(f"  {input_name(source)}", str(seen)) for source, seen in inputs[: 2 * _MOST_ROWS]]
        common.print_table(("  input", "size or value"), shown + rest)
    if rows := list(_histogram_rows(frame)):
        print()
        common.print_table(("  varies", "values", "calls", ""), rows, right=[1, 2])
    causes = collections.Counter(
        ", ".join(f"{input_name(it.source)} {it.what} {it.before} -> {it.after}" for it in each.changes)
        for each in frame.recompiles
    )
    if causes:
        print("\n  recompiled for")
    for text, times in causes.items():
        print(wording.printable(f"  {text}") + (f" ({times} times)" if times > 1 else ""))


def _numbered(names: Sequence[str]) -> Iterator[str]:
    """Yields the names, with a number after each that repeats, as those of closures and resumed functions do."""
    met: collections.Counter[str] = collections.Counter()
    times = collections.Counter(names)
    for name in names:
        met[name] += 1
        yield f"{name} #{met[name]}" if times[name] > 1 else name


def print_frames(profile: Profile) -> None:
    frames = profile.latest()
    for name, (identity, frame) in zip(_numbered([it.name for it in frames]), frames.items(), strict=True):
        _print_frame(name, frame)
        own = profile.frames[identity]
        if frame.calls > own.calls:
            print(f"\n  {frame.calls - own.calls} of these calls are from before it was edited")


def print_plan(variants: Sequence[planner.Variant]) -> None:
    def kind(variant: planner.Variant) -> str:
        return "static, if faster" if variant.static else "general" if variant.calls else "not seen, but likely"

    rows = [(wording.short_name(it.frame), it.inputs, share_text(it.share), kind(it)) for it in variants]
    common.print_table(("frame", "inputs", "calls", "variant"), rows, right=[2])


def print_drift(found: Sequence[Drift]) -> None:
    rows = [
        (
            wording.short_name(it.frame),
            share_text(it.distance),
            share_text(it.uncovered),
            "\n".join(it.changes) or "none",
        )
        for it in found
    ]
    common.print_table(("frame", "drift", "outside the old plan", "changes"), rows, right=[1, 2])
