"""A bounded histogram of whole call signatures, so that ranges, frequencies and sizes that move together are known."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import NamedTuple

from preheat.profile.lattice import Seen

MAX_ROWS = 256


class Shape(NamedTuple):
    sizes: tuple[int, ...]
    strides: tuple[int, ...] = ()  # Empty if contiguous.


Value = Shape | int | float
# Inputs in order of their sources, which are spelt as Dynamo spells them: L['x'], L['kwargs']['mask'].
Signature = tuple[tuple[str, Value], ...]
# One number of a signature: a source, and a dimension unless the input is a scalar.
Axis = tuple[str, int | None]


class Count(NamedTuple):
    exact: int = 0
    # Calls of similar signatures that were folded into this row.
    nearby: int = 0

    @property
    def calls(self) -> int:
        return self.exact + self.nearby


Histogram = Mapping[Signature, Count]


def seen_of(value: Value) -> Seen:
    return Seen.tensor(*value) if isinstance(value, Shape) else Seen.number(value)


def numbers(signature: Signature) -> dict[Axis, float]:
    found: dict[Axis, float] = {}
    for source, value in signature:
        if isinstance(value, Shape):
            for dim, size in enumerate(value.sizes):
                found[source, dim] = size
        else:
            found[source, None] = value
    return found


def layout(signature: Signature) -> tuple[tuple[str, int | str], ...]:
    """Returns which inputs there are, with the rank or type of each."""
    return tuple((name, len(it.sizes) if isinstance(it, Shape) else type(it).__name__) for name, it in signature)


def work(signature: Signature) -> int:
    """Returns the number of elements in a call's tensors, plus one. It stands for the time that the call takes."""
    return 1 + sum(math.prod(value.sizes) for _, value in signature if isinstance(value, Shape))


def added(histograms: Iterable[Histogram]) -> dict[Signature, Count]:
    total: dict[Signature, Count] = {}
    for histogram in histograms:
        for signature, count in histogram.items():
            known = total.get(signature)
            total[signature] = Count(known.exact + count.exact, known.nearby + count.nearby) if known else count
    return total


def marginals(histogram: Histogram) -> dict[Axis, collections.Counter[float]]:
    found: dict[Axis, collections.Counter[float]] = collections.defaultdict(collections.Counter)
    for signature, count in histogram.items():
        for axis, number in numbers(signature).items():
            found[axis][number] += count.calls
    return dict(found)


def extremes(signatures: Iterable[Signature]) -> list[Signature]:
    """Returns signatures that between them hold the least and the greatest value of every axis."""
    least: dict[Axis, tuple[float, Signature]] = {}
    most: dict[Axis, tuple[float, Signature]] = {}
    for signature in signatures:
        for axis, number in numbers(signature).items():
            if axis not in least:
                least[axis] = most[axis] = (number, signature)
            elif number < least[axis][0]:
                least[axis] = (number, signature)
            elif number > most[axis][0]:
                most[axis] = (number, signature)
    return list(dict.fromkeys(it[axis][1] for axis in least if least[axis] != most[axis] for it in (least, most)))


def _coarse(signature: Signature, scale: Callable[[int], int]) -> Hashable:
    return tuple(
        (name, bool(it.strides), *map(scale, it.sizes))
        if isinstance(it, Shape)
        else (name, scale(abs(it)) if isinstance(it, int) else None)
        for name, it in signature
    )


def bucket(signature: Signature) -> Hashable:
    """Returns a key that is equal for signatures whose sizes lie between the same powers of two."""
    return _coarse(signature, int.bit_length)


def _zero_one_many(signature: Signature) -> Hashable:
    return _coarse(signature, lambda number: min(number, 2))


def bounded(histogram: Histogram, limit: int = MAX_ROWS) -> tuple[Histogram, int]:
    """Returns at most ``limit`` rows, and the number of calls that found no place in them.

    The most frequent and the extreme signatures stay as they are. Each other one is added to the most frequent row with
    similar sizes.
    """
    if len(histogram) <= limit:
        return histogram, 0
    ranked = sorted(histogram, key=histogram.__getitem__, reverse=True)
    kept = {it: histogram[it] for it in [*extremes(ranked)[: limit // 8], *ranked[: limit // 4]]}
    rest = {it: histogram[it] for it in ranked if it not in kept}
    for likeness in (bucket, _zero_one_many):
        if len(kept) + len(rest) > limit:
            groups: dict[Hashable, list[Signature]] = collections.defaultdict(list)
            for signature in rest:
                groups[likeness(signature)].append(signature)
            rest = {
                first: Count(rest[first].exact, rest[first].nearby + sum(rest[it].calls for it in others))
                for first, *others in groups.values()
            }
    heaviest = sorted(rest, key=lambda it: -rest[it].calls)
    room = limit - len(kept)
    return kept | {it: rest[it] for it in heaviest[:room]}, sum(rest[it].calls for it in heaviest[room:])
