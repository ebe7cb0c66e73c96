"""The rows of a report. Each kind has a key, and rows with one key add up."""

from __future__ import annotations

import collections
import enum
import operator
from collections.abc import Iterable
from typing import Any, Protocol, Self, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from preheat import wording


def share(part: float, whole: float) -> float:
    return part / whole if whole else 0.0


def fitted_name(frame: str) -> str:
    """Returns a frame's name, less as many of its leading packages as it takes to fit a column."""
    while len(frame.removesuffix(" (resumed)")) > wording.WIDEST_NAME and frame.count(".") > 1:
        frame = frame.partition(".")[2]
    return frame


class Work(Struct, frozen=True):
    operators: int = 0
    seconds: float = 0.0
    flops: int = 0

    def __add__(self, other: Work) -> Work:
        return Work(self.operators + other.operators, self.seconds + other.seconds, self.flops + other.flops)

    def of(self, whole: Work) -> Shares:
        return Shares(
            share(self.operators, whole.operators), share(self.seconds, whole.seconds), share(self.flops, whole.flops)
        )


class Shares(Struct, frozen=True):
    """The shares of operators, time and FLOPs, each from 0 to 1. A share of nothing is 0."""

    operators: float
    time: float
    flops: float


class Line(Struct, frozen=True):
    file: str = ""
    line: int = 0
    function: str = ""
    source: str = ""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.file else "(no line)"


class Kind(enum.StrEnum):
    BREAK = "break"
    SKIPPED = "skipped"
    DISABLED = "disabled"
    MISS = "miss"
    OUTSIDE = "outside"


class Eager(Line, frozen=True, kw_only=True):
    """What one of the user's lines ran outside any graph for one reason, its backward included."""

    kind: Kind
    reason: str
    detail: str = ""
    hint: str = ""
    # Where the graph broke, if that is another line, such as one in a library.
    cause: Line | None = None
    operators: int = 0
    seconds: float = 0.0
    flops: int = 0
    # How often each operator ran.
    calls: dict[str, int] = {}

    @property
    def key(self) -> Any:
        return self.file, self.line, self.kind, self.reason, str(self.cause)

    @property
    def work(self) -> Work:
        return Work(self.operators, self.seconds, self.flops)

    def __add__(self, other: Eager) -> Eager:
        work = self.work + other.work
        calls = added_counts(self.calls, other.calls)
        return replace(self, operators=work.operators, seconds=work.seconds, flops=work.flops, calls=calls)


class Input(Struct, frozen=True):
    """One tensor that a graph takes, with the least and the greatest size that each axis had in its calls."""

    dtype: str
    least: tuple[int, ...]
    most: tuple[int, ...]

    def __add__(self, other: Input) -> Input:
        return Input(self.dtype, tuple(map(min, self.least, other.least)), tuple(map(max, self.most, other.most)))

    def __str__(self) -> str:
        ranges = zip(self.least, self.most, strict=False)
        return f"[{', '.join(str(low) if low == high else f'{low}..{high}' for low, high in ranges)}]"


def added_inputs(first: tuple[Input, ...], second: tuple[Input, ...]) -> tuple[Input, ...]:
    """Returns the inputs of one graph over two sets of calls. A report of the first release has none."""
    return tuple(map(operator.add, first, second)) or first or second


class Graph(Struct, frozen=True, kw_only=True):
    """All calls of one graph."""

    id: str
    name: str
    file: str = ""
    line: int = 0
    calls: int = 0
    forward: Work = Work()
    # What the forward's operators would read and write if none were fused. 0 if that is unknown.
    bytes: int = 0
    backward_calls: int = 0
    backward: Work = Work()
    # Its first few tensors, without parameters and scalars.
    inputs: tuple[Input, ...] = ()

    @property
    def key(self) -> Any:
        return self.id

    @property
    def work(self) -> Work:
        return self.forward + self.backward

    @property
    def label(self) -> str:
        return fitted_name(self.name).replace(" (resumed)", f" (from line {self.line})")

    @property
    def intensity(self) -> float | None:
        """The forward's FLOPs per byte."""
        return self.forward.flops / self.bytes if self.bytes else None

    @property
    def flops_per_second(self) -> float:
        return share(self.work.flops, self.work.seconds)

    def __add__(self, other: Graph) -> Graph:
        summed = _summed(self, other, "calls", "forward", "bytes", "backward_calls", "backward")
        return replace(summed, inputs=added_inputs(self.inputs, other.inputs))


class Rank(Struct, frozen=True, kw_only=True):
    """The totals of one rank of a job, over all its runs. Outside a distributed job ``rank`` is None."""

    job: str
    rank: int | None = None
    runs: int = 1
    in_graphs: Work = Work()
    total: Work = Work()
    graph_calls: int = 0
    hits: int = 0
    compiles: int = 0
    compile_seconds: float = 0.0
    load_seconds: float = 0.0

    @property
    def key(self) -> Any:
        return self.job, -1 if self.rank is None else self.rank

    @property
    def captured(self) -> Shares:
        return self.in_graphs.of(self.total)

    def __add__(self, other: Rank) -> Rank:
        return _summed(self, other, *(name for name in self.__struct_fields__ if name not in ("job", "rank")))


class Served(Struct, frozen=True, kw_only=True):
    """One hit, compile or miss. ``start`` is in seconds from the beginning of its run."""

    start: float
    seconds: float
    frame: str
    outcome: str
    rank: int | None = None
    reason: str | None = None
    causes: list[str] = []


class _Row(Protocol):
    @property
    def key(self) -> Any: ...
    def __add__(self, other: Self) -> Self: ...


R = TypeVar("R", bound=_Row)
S = TypeVar("S", bound=Struct)
K = TypeVar("K")


def _summed(first: S, second: S, *names: str) -> S:
    return replace(first, **{name: getattr(first, name) + getattr(second, name) for name in names})


def added(rows: Iterable[R]) -> list[R]:
    found: dict[Any, R] = {}
    for row in rows:
        found[row.key] = found[row.key] + row if row.key in found else row
    return list(found.values())


def added_counts(*counts: dict[K, int]) -> dict[K, int]:
    """Returns the sum of the counts, the most frequent key first."""
    total = sum(map(collections.Counter, counts), collections.Counter[K]())
    return dict(sorted(total.items(), key=lambda item: (-item[1], str(item[0]))))
