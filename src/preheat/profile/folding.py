"""Folds a histogram into fewer rows, in time that is linear in its size.

The hot and the extreme signatures stay as they are. The others are grouped by how alike their sizes are, and one row
of each group takes the group's calls. A size of 0 or 1 is never grouped with another: it needs a variant of its own.
"""

from __future__ import annotations

import bisect
import collections
import itertools
import math
from collections.abc import Container, Hashable, Iterator, Sequence
from operator import add, attrgetter, itemgetter, mul
from typing import Any

from preheat.profile import histogram
from preheat.profile.histogram import Count, Histogram, Shape, Signature
from preheat.profile.pacing import paced, rest

MAX_ROWS = 256
# How many powers of two a group may span. The last leaves only 0, 1 and more.
_SPANS = (2, 4, 64)

# What the signatures of a group share exactly, and the number of bits in each of their sizes that vary.
_Likeness = tuple[Hashable, tuple[int, ...]]


class _Table:
    """Signatures of one layout, by columns. Inputs that are equal in every row, as a cache's are, count once."""

    def __init__(self, signatures: Sequence[Signature], inputs: Sequence[tuple[list[Any], int]]) -> None:
        self.signatures = signatures
        self.work = [1] * len(signatures)
        self.numbers: list[list[Any]] = []
        self._orders: list[list[Hashable]] = []
        for values, copies in paced(inputs):
            columns = [values]
            if isinstance(values[0], Shape):
                sizes = list(map(attrgetter("sizes"), values))
                columns = [list(map(itemgetter(dim), sizes)) for dim in range(len(sizes[0]))]
                self.work = list(map(add, self.work, map(mul, map(math.prod, sizes), itertools.repeat(copies))))
                if any(map(attrgetter("strides"), values)):
                    self._orders.append([_stride_order(it.strides) for it in paced(values)])
            self.numbers += [it for it in columns if it.count(it[0]) < len(it) and it not in self.numbers]

    def likenesses(self) -> Iterator[_Likeness]:
        bits = [map(int.bit_length, it) for it in self.numbers if isinstance(it[0], int)]
        kinds = zip([id(self)] * len(self.signatures), *self._orders, strict=True)
        return zip(kinds, zip(*bits, strict=True) if bits else itertools.repeat(()), strict=False)


def _stride_order(strides: Sequence[int]) -> Hashable:
    return tuple((dim, min(strides[dim], 2)) for dim in sorted(range(len(strides)), key=strides.__getitem__))


def _distinct_inputs(signatures: Sequence[Signature]) -> list[tuple[list[Any], int]] | None:
    """Returns each distinct column of values with the number of inputs that have it, or None if the layouts differ."""
    if len(set(map(len, signatures))) > 1:
        return None
    columns: list[list[Any]] = []
    copies: collections.Counter[int] = collections.Counter()
    for place in paced(range(len(signatures[0]))):
        pairs = list(map(itemgetter(place), signatures))
        values = list(map(itemgetter(1), pairs))
        if len(set(map(itemgetter(0), pairs))) > 1 or len(set(map(type, values))) > 1:
            return None
        if isinstance(values[0], Shape) and len(set(map(len, map(attrgetter("sizes"), values)))) > 1:
            return None
        if values not in columns:
            columns.append(values)
        copies[columns.index(values)] += 1
    return [(values, copies[index]) for index, values in enumerate(columns)]


def _tables(rows: Histogram, limit: int) -> list[_Table]:
    """Returns a table for each layout, or for the busiest ones if there are more than could get a row."""
    signatures = list(rows)
    if (inputs := _distinct_inputs(signatures)) is not None:
        return [_Table(signatures, inputs)]
    by_layout: dict[Hashable, list[Signature]] = collections.defaultdict(list)
    calls: collections.Counter[Hashable] = collections.Counter()
    for signature, count in paced(rows.items()):
        by_layout[layout := histogram.layout(signature)].append(signature)
        calls[layout] += count.calls
    busiest = (by_layout[layout] for layout, _ in calls.most_common(limit))
    return [_Table(each, _distinct_inputs(each) or ()) for each in paced(busiest)]


def _extremes(tables: Sequence[_Table]) -> Iterator[int]:
    start = 0
    for table in tables:
        for column in paced(table.numbers):
            yield from (start + column.index(end(column)) for end in (min, max))
        start += len(table.signatures)


def _grouped(tables: Sequence[_Table], but: Container[int]) -> dict[_Likeness, list[int]]:
    groups = collections.defaultdict(list)
    for row, likeness in enumerate(paced(itertools.chain.from_iterable(it.likenesses() for it in tables))):
        if row not in but:
            groups[likeness].append(row)
    return groups


def _coarser(groups: dict[_Likeness, list[int]], span: int) -> dict[_Likeness, list[int]]:
    merged = collections.defaultdict(list)
    for (kind, bits), rows in paced(groups.items()):
        merged[kind, tuple([it if it < 2 else it - (it - 2) % span for it in bits])].extend(rows)
    return merged


def _middle(rows: list[int], work: Sequence[int], load: Sequence[int]) -> int:
    """Returns the row that parts the group's load in halves, so that folding keeps the sizes to tune for."""
    rows.sort(key=work.__getitem__)
    sums = list(itertools.accumulate(map(load.__getitem__, rows)))
    return rows[bisect.bisect_left(sums, (sums[-1] + 1) // 2)]


def bounded(rows: Histogram, limit: int = MAX_ROWS) -> tuple[Histogram, int]:
    """Returns at most ``limit`` rows, and the number of calls that found no place in them."""
    if len(rows) <= limit:
        return rows, 0
    tables = _tables(rows, limit)
    signatures, work = [it for each in tables for it in each.signatures], [it for each in tables for it in each.work]
    counts = list(rows.values() if len(tables[0].signatures) == len(rows) else map(rows.__getitem__, paced(signatures)))
    exact = list(map(attrgetter("exact"), counts))
    calls = list(map(add, exact, map(attrgetter("nearby"), counts)))
    rest()

    by_calls, by_work = (
        sorted(range(len(counts)), key=weight.__getitem__, reverse=True)
        for weight in (exact, list(map(mul, exact, work)))
    )
    wanted = [*by_work[: limit // 8], *by_calls[: limit // 8], *itertools.islice(_extremes(tables), limit // 4)]
    kept = dict.fromkeys(itertools.islice(dict.fromkeys(wanted + by_calls[:limit]), limit // 2))

    groups = _grouped(tables, but=kept)
    for span in _SPANS:
        if len(kept) + len(groups) > limit:
            groups = _coarser(groups, span)
    # A kind of call that is lost would not be planned for, so exact rows make room for it.
    if len(kept) + len(groups) > limit:
        groups, kept = _coarser(_grouped(tables, but=()), _SPANS[-1]), {}

    load = list(map(mul, calls, work))
    folded = {row: counts[row] for row in kept}
    for group in paced(groups.values()):
        row = _middle(group, work, load)
        folded[row] = Count(exact[row], sum(map(calls.__getitem__, group)) - exact[row])
    heaviest = sorted(folded, key=lambda it: -folded[it].calls)[:limit]
    found = {signatures[it]: folded[it] for it in paced(heaviest)}
    return found, histogram.calls_in(rows) - histogram.calls_in(found)
