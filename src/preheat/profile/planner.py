"""The variants that a profile calls for.

Dynamo compiles sizes 0 and 1 as constants even in a dynamic dimension, so one dynamic graph serves the signatures that
agree on their inputs, ranks, layouts and static sizes, and on where a dynamic size is 0 or 1.
"""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from preheat.profile import histogram
from preheat.profile.histogram import Axis, Count, Histogram, Shape, Signature, Value
from preheat.profile.lattice import DYNAMIC, Atom, Seen, dims_text, relative_strides
from preheat.profile.model import FrameProfile, Profile
from preheat.profile.names import input_name

STATIC_BUDGET = 3
# A signature is hot if it has this share of the calls or of the work, and this many calls.
_HOT_SHARE = 0.1
_HOT_CALLS = 3
# Below this chance, a mix of ones and larger sizes that was never seen is not planned for.
_LEAST_CHANCE = 1e-4
_MOST_FREE_SIZES = 4
# Beside the plan: variants that guards split off, and those that another grad mode or dtype calls for.
_SPARE_VARIANTS = 4
_UNSEEN = Seen()

# For each input: its source, its sizes or value, and its strides if it is not contiguous.
Pattern = tuple[tuple[str, tuple[Atom, ...] | Atom, tuple[Atom, ...]], ...]


@dataclass(frozen=True)
class Variant:
    frame: str
    # True for a hot signature, which gets a graph of its own if timing shows a gain.
    static: bool
    calls: int
    share: float
    pattern: Pattern
    rows: Histogram

    @property
    def inputs(self) -> str:
        shown = [
            f"{input_name(source)}={dims_text(it) if isinstance(it, tuple) else it}"
            + (f" strides {dims_text(strides)}" if strides else "")
            for source, it, strides in self.pattern
        ]
        return ", ".join(shown) or "no sizes"

    @functools.cached_property
    def typical(self) -> Signature:
        return typical(self.rows)

    def edges(self) -> list[Signature]:
        """Returns the signatures most likely to fall outside the guards of a graph compiled for the typical one."""
        ranked = sorted(self.rows, key=histogram.work)
        found = [ranked[0], ranked[-1], *histogram.extremes(ranked)]
        ranges = {axis: (min(it), max(it)) for axis, it in histogram.marginals(self.rows).items()}
        for end in (0, 1):
            corner = resized(ranked[-1], {axis: int(it[end]) for axis, it in ranges.items() if axis[1] is not None})
            # Sizes that are never large together may not fit in memory together.
            if histogram.work(corner) <= 2 * histogram.work(ranked[-1]):
                found.append(corner)
        return list(dict.fromkeys(found))


def typical(rows: Histogram) -> Signature:
    """Returns the signature to tune for: the median, when each signature is weighted by its total work."""
    ranked = sorted(rows, key=histogram.work)
    sums = list(itertools.accumulate(histogram.work(it) * rows[it].calls for it in ranked))
    return next(it for it, done in zip(ranked, sums, strict=True) if 2 * done >= sums[-1])


def resized(signature: Signature, sizes: Mapping[Axis, int]) -> Signature:
    def value(source: str, old: Value) -> Value:
        if not isinstance(old, Shape):
            return old
        new = tuple(sizes.get((source, dim), size) for dim, size in enumerate(old.sizes))
        return old if new == old.sizes else Shape(new)

    return tuple((source, value(source, old)) for source, old in signature)


def _pattern_of_input(source: str, value: Value, seen: Seen) -> tuple[str, tuple[Atom, ...] | Atom, tuple[Atom, ...]]:
    if not isinstance(value, Shape):
        return source, DYNAMIC if seen.scalar == DYNAMIC else value, ()
    sizes = tuple([DYNAMIC if size > 1 and seen.is_dynamic(dim) else size for dim, size in enumerate(value.sizes)])
    if not value.strides:
        return source, sizes, ()
    strides = relative_strides(value.sizes, value.strides)
    return source, sizes, tuple(DYNAMIC if seen.varies and isinstance(it, int) and it > 1 else it for it in strides)


def pattern_of(signature: Signature, inputs: Mapping[str, Seen]) -> Pattern:
    return tuple([_pattern_of_input(source, value, inputs.get(source, _UNSEEN)) for source, value in signature])


def moving_together(rows: Histogram) -> list[list[Axis]]:
    """Returns the axes that vary, in groups that are equal in every call."""
    columns: dict[Axis, dict[int, float]] = collections.defaultdict(dict)
    for row, signature in enumerate(rows):
        for axis, number in histogram.numbers(signature).items():
            columns[axis][row] = number
    groups: dict[object, list[Axis]] = {}
    for axis, column in columns.items():
        if len(set(column.values())) > 1:
            groups.setdefault((tuple(column), tuple(column.values())), []).append(axis)
    return list(groups.values())


def _unseen_mixes(rows: Histogram) -> Iterator[Signature]:
    """Yields signatures that mix sizes of 1 with larger ones in ways that are likely, if not yet seen.

    If batches of 1 and lengths of 1 both occur, so will a batch of 1 with a length of 1.
    """
    spread, calls = histogram.marginals(rows), sum(count.calls for count in rows.values())
    groups = [
        it for it in moving_together(rows) if it[0][1] is not None and spread[it[0]][1] and max(spread[it[0]]) > 1
    ]
    choices = [
        [(1, sizes[1] / calls), (int(max((it for it in sizes if it > 1), key=sizes.__getitem__)), 1 - sizes[1] / calls)]
        for sizes in (spread[group[0]] for group in groups)
    ]
    for mix in itertools.product(*choices) if 1 < len(groups) <= _MOST_FREE_SIZES else ():
        if math.prod(chance for _, chance in mix) >= _LEAST_CHANCE:
            yield resized(
                next(iter(rows)), {axis: it[0] for group, it in zip(groups, mix, strict=True) for axis in group}
            )


def variants_of(name: str, frame: FrameProfile, budget: int = STATIC_BUDGET) -> list[Variant]:
    """Returns the general variants, the busiest first, and then up to ``budget`` static ones."""
    classes: dict[Pattern, dict[Signature, Count]] = {}
    layouts: dict[object, dict[Signature, Count]] = {}
    for signature, count in frame.rows.items():
        classes.setdefault(pattern_of(signature, frame.inputs), {})[signature] = count
    # A mix takes two sizes that have each been 1 and more, and those make for two classes or more.
    for rows in classes.values() if len(classes) > 1 else ():
        layouts.setdefault(histogram.layout(next(iter(rows))), {}).update(rows)
    for signature in (it for rows in layouts.values() for it in _unseen_mixes(rows)):
        classes.setdefault(pattern_of(signature, frame.inputs), {signature: Count()})

    def variant(pattern: Pattern, rows: Histogram, static: bool = False) -> Variant:
        calls = sum(count.exact if static else count.calls for count in rows.values())
        return Variant(name, static, calls, calls / max(1, frame.calls), pattern, rows)

    general = sorted(itertools.starmap(variant, classes.items()), key=lambda it: -it.calls)
    work = {it: histogram.work(it) for it in frame.rows}
    all_work = sum(work[it] * count.calls for it, count in frame.rows.items())
    heat = {
        it: max(count.exact / frame.calls, count.exact * work[it] / all_work)
        for it, count in frame.rows.items()
        if count.exact >= _HOT_CALLS
    }
    hot = [it for it in heat if heat[it] >= _HOT_SHARE and pattern_of(it, {}) not in classes]
    hot = sorted(hot, key=lambda it: -heat[it])[:budget]
    return general + [variant(pattern_of(it, {}), {it: frame.rows[it]}, static=True) for it in hot]


def variant_for(name: str, signature: Signature) -> Variant:
    """Returns the variant for one call of which no profile knows."""
    return Variant(name, False, 1, 0.0, pattern_of(signature, {}), {signature: Count(1)})


def recompile_limit_for(variants: Iterable[Variant]) -> int:
    """Returns the recompile limit that a plan needs. A static variant is loaded twice: to be timed, and to serve."""
    return _SPARE_VARIANTS + sum(1 + variant.static for variant in variants)


def plan(profile: Profile, budget: int = STATIC_BUDGET) -> list[Variant]:
    """Returns the variants that a profile calls for.

    Each has ``frame``, ``inputs``, ``static``, ``calls`` and ``share``.
    """
    return [it for identity, frame in profile.latest().items() for it in variants_of(identity.name, frame, budget)]
