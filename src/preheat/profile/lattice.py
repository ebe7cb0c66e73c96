"""What has been seen of one input, as a join semilattice.

Each atom is unset (None), one value, or dynamic ("?"). A stride that follows from an inner dimension ``d``, as that
dimension's stride times its size, is the atom "S<d>". That is what keeps a layout through a change of size::

    [2, 3] with strides [3, 1]  is  size [2, 3]    stride ["S1", 1]
    [2, 4] with strides [4, 1]  is  size [2, 4]    stride ["S1", 1]
    their join                  is  size [2, "?"]  stride ["S1", 1]   which is still contiguous

A tensor's scalar is always dynamic, and so are a number's size and stride.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

DYNAMIC = "?"

Atom = int | float | str | None
Dims = tuple[Atom, ...] | str | None


def join_atoms(a: Atom, b: Atom) -> Atom:
    if a is None or b is None:
        return b if a is None else a
    return a if type(a) is type(b) and a == b else DYNAMIC


def join_dims(a: Dims, b: Dims) -> Dims:
    if a is None or b is None:
        return b if a is None else a
    if isinstance(a, str) or isinstance(b, str) or len(a) != len(b):
        return DYNAMIC
    return tuple(map(join_atoms, a, b))


def contiguous_strides(sizes: Sequence[int]) -> tuple[int, ...]:
    strides, step = [], 1
    for size in reversed(sizes):
        strides.append(step)
        step *= size or 1
    return tuple(reversed(strides))


def relative_strides(sizes: Sequence[int], strides: Sequence[int]) -> tuple[Atom, ...]:
    relative: list[Atom] = list(strides)
    ends_at: dict[int, str] = {}
    # Innermost first. Of two dimensions with one stride, the later is the inner.
    for dim in sorted(range(len(sizes)), key=lambda it: (strides[it], -it)):
        relative[dim] = ends_at.get(strides[dim], strides[dim])
        ends_at.setdefault(strides[dim] * sizes[dim], f"S{dim}")
    return tuple(relative)


class Seen(NamedTuple):
    scalar: Atom = None
    size: Dims = None
    stride: Dims = None

    @classmethod
    def number(cls, value: float) -> Seen:
        # NaN is not equal to itself, and would break the laws of a join. Adding 0 turns -0.0 into 0.0.
        return cls(value + 0 if isinstance(value, int) or math.isfinite(value) else DYNAMIC, DYNAMIC, DYNAMIC)

    @classmethod
    def tensor(cls, sizes: Sequence[int], strides: Sequence[int] = ()) -> Seen:
        return cls(DYNAMIC, tuple(sizes), relative_strides(sizes, strides or contiguous_strides(sizes)))

    def join(self, other: Seen) -> Seen:
        return Seen(
            join_atoms(self.scalar, other.scalar),
            join_dims(self.size, other.size),
            join_dims(self.stride, other.stride),
        )

    @property
    def rank(self) -> int | None:
        return len(self.size) if isinstance(self.size, tuple) else None

    def is_dynamic(self, dim: int) -> bool:
        size = self.size
        return dim >= len(size) or size[dim] == DYNAMIC if isinstance(size, tuple) else size == DYNAMIC

    @property
    def varies(self) -> bool:
        if not isinstance(self.size, tuple):
            return self.scalar == DYNAMIC
        return DYNAMIC in self.size or self.stride == DYNAMIC or DYNAMIC in (self.stride or ())

    def __str__(self) -> str:
        if not isinstance(self.size, tuple):
            return "unset" if self.scalar is None else str(self.scalar)
        odd_strides = DYNAMIC not in self.size and self.varies
        return dims_text(self.size) + (f" strides {dims_text(self.stride)}" if odd_strides else "")


def dims_text(dims: Dims) -> str:
    return f"[{', '.join(map(str, dims))}]" if isinstance(dims, tuple) else str(dims)


class Change(NamedTuple):
    source: str
    what: str  # "scalar", "rank", "size(0)", "stride(1)"
    before: str
    after: str


def changes(source: str, before: Seen, now: Seen) -> Iterator[Change]:
    """Yields each way in which ``now`` goes beyond ``before``."""
    if before.rank != now.rank:
        if before.rank is not None or before.scalar != DYNAMIC:
            yield Change(source, "rank", *("a number" if it.rank is None else str(it.rank) for it in (before, now)))
        return
    found = [("scalar", before.scalar, now.scalar)]
    for part, old, new in (("size", before.size, now.size), ("stride", before.stride, now.stride)):
        # Strides follow sizes, so they are compared only if no size has changed.
        if isinstance(old, tuple) and isinstance(new, tuple) and all(join_atoms(a, b) == a for _, a, b in found):
            found += [(f"{part}({dim})", a, b) for dim, (a, b) in enumerate(zip(old, new, strict=False))]
    yield from (Change(source, what, str(a), str(b)) for what, a, b in found if a is not None and join_atoms(a, b) != a)
