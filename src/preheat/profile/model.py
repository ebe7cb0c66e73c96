"""A profile, and how two merge.

Merging is a join: order, grouping and repetition make no difference. Counts cannot be joined, so each run keeps its
own, and of two copies of one run the later wins.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

from preheat.profile import histogram
from preheat.profile.histogram import Histogram, Value
from preheat.profile.lattice import Change, Seen
from preheat.profile.pacing import paced

# A frame keeps only its latest runs and recompiles.
MAX_RUNS = 256
MAX_RECOMPILES = 32
# The keys of a dict may differ in every call.
MAX_INPUTS = 256

T = TypeVar("T", Seen, "FrameProfile")
K = TypeVar("K")


class FrameId(NamedTuple):
    """Identifies a frame in a profile. Nothing in it depends on a file's path or a line's number."""

    name: str
    # Tells apart what shares a name: what a decorator wraps, the class that owns it, what a closure holds.
    variant: str = ""
    # Digest of the function's code.
    code: str = ""
    # For a function resumed after a graph break: a digest of the part that is resumed.
    part: str = ""


class Recompile(NamedTuple):
    time: float
    changes: tuple[Change, ...]


@dataclass(frozen=True)
class Run:
    """One process's calls of one frame."""

    time: float = 0.0
    rank: int | None = None
    rows: Histogram = field(default_factory=dict)
    # Calls that the histogram had no room for.
    other: int = 0

    @property
    def calls(self) -> int:
        return self.other + sum(count.calls for count in self.rows.values())


def _later(a: Run, b: Run) -> Run:
    if a == b:
        return a
    return max(a, b, key=lambda run: (run.calls, run.time, str(run.rank), sorted(map(repr, run.rows.items()))))


def joined(a: Mapping[K, T], b: Mapping[K, T]) -> dict[K, T]:
    return {**a, **{key: a[key].join(value) if key in a else value for key, value in b.items()}}


def joined_inputs(a: Mapping[str, Seen], b: Mapping[str, Seen]) -> dict[str, Seen]:
    whole = joined(a, b)
    return {source: whole[source] for source in sorted(whole, key=lambda it: (len(it), it))[:MAX_INPUTS]}


@dataclass(frozen=True)
class FrameProfile:
    inputs: Mapping[str, Seen] = field(default_factory=dict)
    runs: Mapping[str, Run] = field(default_factory=dict)
    recompiles: tuple[Recompile, ...] = ()

    def join(self, other: FrameProfile) -> FrameProfile:
        runs = {**self.runs, **{name: _later(self.runs.get(name, run), run) for name, run in other.runs.items()}}
        # A run's name starts with the time of its start, and is the same in every copy of it.
        latest = {name: runs[name] for name in sorted(runs)[-MAX_RUNS:]}
        recompiles = sorted({*self.recompiles, *other.recompiles})[-MAX_RECOMPILES:]
        return FrameProfile(joined_inputs(self.inputs, other.inputs), latest, tuple(recompiles))

    @functools.cached_property
    def rows(self) -> Histogram:
        """All runs together, the most frequent signature first."""
        total = histogram.added(self.runs[name].rows for name in sorted(self.runs))
        return dict(sorted(total.items(), key=lambda row: (-row[1].calls, repr(row[0]))))

    @property
    def calls(self) -> int:
        return sum(run.calls for run in self.runs.values())

    @property
    def time(self) -> float:
        return max((run.time for run in self.runs.values()), default=0.0)

    def fitted_to(self, inputs: Mapping[str, Seen]) -> FrameProfile:
        """Returns the part of this profile that still fits a function that now has these inputs."""
        kept = {
            source: seen
            for source, seen in self.inputs.items()
            if source in inputs and (seen.rank == inputs[source].rank or seen.join(inputs[source]) == seen)
        }

        def narrowed(run: Run) -> Run:
            rows = ({tuple(pair for pair in it if pair[0] in kept): count} for it, count in run.rows.items())
            return replace(run, rows=histogram.added(rows))

        return FrameProfile(kept, {name: narrowed(run) for name, run in self.runs.items()} if kept else {})


class Found(NamedTuple):
    frame: FrameProfile
    # If only earlier versions of the function were profiled: how many of their inputs still fit, of how many.
    salvaged: tuple[int, int] | None = None


@dataclass(frozen=True)
class Profile:
    """The sizes that a program's compiled frames have met. ``job`` and ``tag`` say where an import puts it."""

    frames: Mapping[FrameId, FrameProfile] = field(default_factory=dict)
    job: str = field(default="", compare=False)
    tag: str = field(default="", compare=False)

    @property
    def calls(self) -> int:
        return sum(frame.calls for frame in self.frames.values())

    def find(self, identity: FrameId, inputs: Mapping[str, Seen]) -> Found:
        """Returns a frame's profile, with whatever fits from before its function was edited."""
        versions: dict[str, list[tuple[FrameProfile, int]]] = {}
        for other, frame in sorted(self.frames.items(), key=lambda item: (item[1].time, item[0])):
            if other[:2] == identity[:2] and other.code != identity.code:
                versions.setdefault(other.code, []).append((frame.fitted_to(inputs), len(frame.inputs)))
        # A version may have several parts after graph breaks. The one that fits best is taken to be this one.
        earlier = [max(parts, key=lambda it: (len(it[0].inputs), -it[1])) for parts in versions.values()]
        exact = self.frames.get(identity)
        frame = functools.reduce(FrameProfile.join, (fitted for fitted, _ in earlier), exact or FrameProfile())
        return Found(frame, (len(earlier[-1][0].inputs), earlier[-1][1]) if earlier and exact is None else None)

    def latest(self) -> dict[FrameId, FrameProfile]:
        """Returns the version of each function that ran last, with whatever fits from the earlier ones."""
        by_age = sorted(self.frames, key=lambda it: (self.frames[it].time, it))
        code = {identity[:2]: identity.code for identity in by_age}
        return {it: self.find(it, self.frames[it].inputs).frame for it in sorted(by_age) if it.code == code[it[:2]]}

    def of_rank(self, rank: int) -> Profile:
        frames = {}
        for identity, frame in self.frames.items():
            if runs := {name: run for name, run in frame.runs.items() if run.rank == rank}:
                frames[identity] = FrameProfile(seen_in(it for run in runs.values() for it in run.rows), runs)
        return replace(self, frames=frames)


def seen_in(signatures: Iterable[histogram.Signature]) -> dict[str, Seen]:
    values: dict[str, dict[Value, None]] = collections.defaultdict(dict)
    for signature in paced(signatures):
        for source, value in signature:
            values[source][value] = None

    # Inputs often have the same values, as the tensors of a key-value cache do.
    @functools.lru_cache(maxsize=None, typed=True)
    def seen(*column: Value) -> Seen:
        return functools.reduce(Seen.join, map(histogram.seen_of, paced(column)))

    return {source: seen(*column) for source, column in paced(values.items())}


def merge(*profiles: Profile) -> Profile:
    """Returns one profile with all that these hold.

    The order does not matter, and a run that is in several counts once.
    """
    frames: dict[FrameId, FrameProfile] = {}
    for profile in profiles:
        frames = joined(frames, profile.frames)
    jobs, tags = {it.job for it in profiles if it.job}, {it.tag for it in profiles if it.job}
    return Profile(frames, jobs.pop() if len(jobs) == 1 else "", tags.pop() if len(tags) == 1 else "")
