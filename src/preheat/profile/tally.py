"""Counts calls between two saves, in bounded memory and a few microseconds each.

Turning a call's sizes into a signature is slow, so it is left to the thread that saves. The first distinct readings
are counted exactly. Once there is no room for more, a new one is counted in a *bin* with those of similar sizes.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from operator import itemgetter
from typing import Any

from preheat.profile import histogram
from preheat.profile.histogram import Count, Histogram, Signature
from preheat.profile.pacing import paced

# One call's sizes as they were read: the layout of its arguments, and then its parts, which are tuples of sizes or
# strides, and numbers. With no layout, the one part is a signature.
Reading = tuple[Any, ...]
_Parts = tuple[Any, ...]

# Each exact reading takes one unit of room for each part, within these bounds: there is room for 256 to 1,024.
_ROOM, _LEAST_PARTS, _MOST_PARTS = 8192, 8, 32
_MOST_BINS = 512
_MOST_RANGES = 64


def signature_of(reading: Reading) -> Signature:
    signature: Signature = reading[1] if reading[0] is None else reading[0].signature(reading)
    return signature


def _picker(places: Sequence[int]) -> Callable[[_Parts], _Parts]:
    return itemgetter(*places) if len(places) > 1 else lambda parts: tuple([parts[it] for it in places])


class _Packing:
    """Holds the readings of one layout without the parts that repeat, as the shapes of a key-value cache do.

    Its keys are plain tuples of numbers, which the garbage collector stops tracking. So they bring on no collection.
    """

    def __init__(self, reading: Reading, before: _Packing | None) -> None:
        self.layout, parts = reading[0], reading[1:]
        self.exact: dict[_Parts, int] = {}
        self.is_wide = len(parts) > _LEAST_PARTS
        # Parts that have differed once stay apart, so a layout is packed anew only a few times.
        apart = before.places if before else [0 if self.is_wide else it for it in range(len(parts))]
        numbered: dict[Hashable, int] = {}
        labels = zip(apart, map(type, parts), parts, strict=True)
        self.places: list[int] = [numbered.setdefault(it, len(numbered)) for it in labels]
        self.pack = _picker([1 + self.places.index(it) for it in range(len(numbered))])
        self.unpack = _picker(self.places)

    def signature(self, parts: _Parts) -> Signature:
        return signature_of((self.layout, *self.unpack(parts)))

    def numbers(self, parts: _Parts) -> tuple[Hashable, list[Any]]:
        """Returns a reading's numbers in a row, after a key that is equal where those of two readings correspond."""
        if self.layout is None:
            return histogram.layout(parts[0]), list(histogram.numbers(parts[0]).values())
        numbers: list[Any] = []
        ends = []
        for part in parts:
            numbers += part if isinstance(part, tuple) else (part,)
            ends.append(len(numbers))
        return (id(self), *ends), numbers


def _plain(parts: _Parts) -> _Parts:
    return tuple([tuple(it) if isinstance(it, tuple) else it for it in parts])


class _Bin:
    """Calls of similar sizes. A majority vote finds the reading that most of them have, if there is one."""

    __slots__ = ("calls", "lead", "leader", "packing")

    def __init__(self, packing: _Packing) -> None:
        self.packing = packing
        self.calls = 0
        self.leader: _Parts = ()
        # The leader has had at least this many calls.
        self.lead = 0

    def add(self, parts: _Parts) -> None:
        self.calls += 1
        if not self.lead:
            self.leader, self.lead = parts, 1
        else:
            self.lead += 1 if parts == self.leader else -1


class _Ranges:
    """The least and the greatest value of each number, and the readings that had them."""

    def __init__(self, numbers: list[Any]) -> None:
        self.least, self.most = numbers.copy(), numbers.copy()
        self.holders: dict[int, tuple[Hashable, _Parts]] = {}


class Tally:
    def __init__(self) -> None:
        self._room = _ROOM
        self._packings: dict[object, _Packing] = {}
        self._all: list[_Packing] = []
        self._bins: dict[Hashable, _Bin] = {}
        self._ranges: dict[Hashable, _Ranges] = {}
        # Calls that found no place.
        self.other = 0

    def add(self, reading: Reading) -> None:
        packing = self._packings.get(reading[0]) or self._pack_anew(reading)
        parts = reading[1:]
        if packing.is_wide:
            whole, parts = parts, packing.pack(reading)
            if packing.unpack(parts) != whole:
                packing = self._pack_anew(reading)
                parts = packing.pack(reading)
        if (calls := packing.exact.get(parts)) is not None:
            packing.exact[parts] = calls + 1
        elif self._room > 0:
            self._room -= min(max(len(reading), _LEAST_PARTS), _MOST_PARTS)
            packing.exact[_plain(parts)] = 1
        else:
            self._add_to_bin(packing, parts)

    def _pack_anew(self, reading: Reading) -> _Packing:
        packing = self._packings[reading[0]] = _Packing(reading, self._packings.get(reading[0]))
        self._all.append(packing)
        return packing

    def _add_to_bin(self, packing: _Packing, parts: _Parts) -> None:
        kind, numbers = packing.numbers(parts)
        key = (kind, *[it.bit_length() if type(it) is int else 0 for it in numbers])
        ranges, ends = self._ranges.get(kind), []
        if ranges is None:
            if len(self._ranges) >= _MOST_RANGES:
                self.other += 1
                return
            ranges, ends = self._ranges.setdefault(kind, _Ranges(numbers)), list(range(2 * len(numbers) or 1))
        least, most = ranges.least, ranges.most
        for place, number in enumerate(numbers):
            if number < least[place]:
                least[place] = number
                ends.append(2 * place)
            elif number > most[place]:
                most[place] = number
                ends.append(2 * place + 1)
        if (found := self._bins.get(key)) is None:
            # A new extreme always gets a bin: it may be the first sign that a size varies.
            if len(self._bins) >= _MOST_BINS and not ends:
                self.other += 1
                return
            found = self._bins[key] = _Bin(packing)
        found.add(parts)
        for end in ends:
            ranges.holders[end] = (key, parts)

    def rows(self) -> Histogram:
        """Returns the calls by signature. It works on copies, since another thread may still be adding a call."""
        return histogram.summed(paced(itertools.chain(self._exact_rows(), self._binned_rows())))

    def _exact_rows(self) -> Iterator[tuple[Signature, Count]]:
        for packing in self._all.copy():
            for parts, calls in packing.exact.copy().items():
                yield packing.signature(parts), Count(calls)

    def _binned_rows(self) -> Iterator[tuple[Signature, Count]]:
        extremes: dict[Hashable, dict[_Parts, None]] = collections.defaultdict(dict)
        for ranges in self._ranges.copy().values():
            for key, parts in ranges.holders.copy().values():
                extremes[key][parts] = None
        for key, each in self._bins.copy().items():
            if each.calls:
                known = dict.fromkeys(extremes[key], 1) | {each.leader: max(each.lead, 1)}
                nearby = max(each.calls - sum(known.values()), 0)
                for parts, calls in known.items():
                    yield each.packing.signature(parts), Count(calls, nearby if parts == each.leader else 0)
