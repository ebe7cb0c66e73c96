"""A histogram of whole call signatures, so that ranges, frequencies and sizes that move together are known."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Hashable, Iterable, Mapping
from operator import attrgetter

from msgspec import Struct

from preheat.profile.lattice import Seen
from preheat.profile.pacing import paced

# No tensor with more dimensions is recorded, and a file may hold none.
MAX_RANK = 100


# Shapes and counts are hidden from the garbage collector. Enough tracked objects would bring on a full collection,
# which stops every thread for tens of milliseconds once torch is imported.
class Shape(Struct, frozen=True, gc=False):
    sizes: tuple[int, ...]
    strides: tuple[int, ...] = ()  # Empty if contiguous.


Value = Shape | int | float
# Inputs in order of their sources, which are spelt as Dynamo spells them: L['x'], L['kwargs']['mask'].
Signature = tuple[tuple[str, Value], ...]
# One number of a signature: a source, and a dimension unless the input is a scalar.
Axis = tuple[str, int | None]


class Count(Struct, frozen=True, gc=False):
    exact: int = 0
    # Calls of similar signatures that were folded into this row.
    nearby: int = 0

    @property
    def calls(self) -> int:
        return self.exact + self.nearby


Histogram = Mapping[Signature, Count]


def seen_of(value: Value) -> Seen:
    return Seen.tensor(value.sizes, value.strides) if isinstance(value, Shape) else Seen.number(value)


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


def calls_in(histogram: Histogram) -> int:
    return sum(sum(map(attrgetter(part), histogram.values())) for part in ("exact", "nearby"))


def summed(rows: Iterable[tuple[Signature, Count]]) -> dict[Signature, Count]:
    """Returns a histogram of rows among which a signature may repeat."""
    # A tuple is hashed anew at each lookup, so there is only one for each row.
    places: dict[Signature, int] = {}
    exact: list[int] = []
    nearby: list[int] = []
    for signature, count in rows:
        place = places.setdefault(signature, len(exact))
        if place == len(exact):
            exact.append(count.exact)
            nearby.append(count.nearby)
        else:
            exact[place] += count.exact
            nearby[place] += count.nearby
    return dict(paced(zip(places, map(Count, exact, nearby), strict=True)))


def added(histograms: Iterable[Histogram]) -> dict[Signature, Count]:
    return summed(paced(itertools.chain.from_iterable(it.items() for it in histograms)))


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


def bucket(signature: Signature) -> Hashable:
    """Returns a key that is equal for signatures whose sizes lie between the same powers of two."""
    return tuple(
        (name, bool(it.strides), *map(int.bit_length, it.sizes))
        if isinstance(it, Shape)
        else (name, it.bit_length() if isinstance(it, int) else None)
        for name, it in signature
    )
