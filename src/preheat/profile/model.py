"""A profile, and how two merge.

Merging is a join: order, grouping and repetition make no difference. Counts cannot be joined, so each run keeps its
own, and of two copies of one run the later wins.
"""

from __future__ import annotations

import collections
import functools
import heapq
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

from preheat import lazy
from preheat.profile import folding, histogram
from preheat.profile.histogram import Histogram, Value
from preheat.profile.lattice import Change, Seen
from preheat.profile.pacing import paced

# A frame keeps only its latest runs and recompiles.
MAX_RUNS = 256
MAX_RECOMPILES = 32
# The keys of a dict may differ in every call.
MAX_INPUTS = 256
# The rows of an abridged run, and of all of a frame's runs together.
ABRIDGED_ROWS = 16
MAX_ROWS = 1024
# After an edit, only this many of a function's earlier frames are searched for what still fits.
_MOST_EARLIER = 64

V = TypeVar("V")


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

    @lazy.attribute
    def calls(self) -> int:
        return self.other + histogram.calls_in(self.rows)

    @property
    def abridged(self) -> Run:
        return self if len(self.rows) <= ABRIDGED_ROWS else self._folded

    @lazy.attribute
    def _folded(self) -> Run:
        rows, dropped = folding.bounded(self.rows, ABRIDGED_ROWS)
        return Run(self.time, self.rank, rows, self.other + dropped)


def _later(a: Run, b: Run) -> Run:
    """Returns the copy of a run that has more calls, or else the one that is not abridged."""
    keys = [(run.calls, run.time, len(run.rows), str(run.rank)) for run in (a, b)]
    if keys[0] != keys[1]:
        return a if keys[0] > keys[1] else b
    return a if a == b else max(a, b, key=lambda run: sorted(map(repr, run.rows.items())))


def latest(runs: Mapping[str, V], most: int | None = None) -> dict[str, V]:
    """Returns the runs that a frame keeps, the oldest first. A run's name starts with the time of its start."""
    return {name: runs[name] for name in sorted(runs)[-(most or MAX_RUNS) :]}


def first(sources: Iterable[str]) -> list[str]:
    """Returns the inputs that a frame keeps: those with the shortest names."""
    return heapq.nsmallest(MAX_INPUTS, sources, key=lambda it: (len(it), it))


def joined(a: Mapping[str, Seen], b: Mapping[str, Seen]) -> dict[str, Seen]:
    return {**a, **{key: a[key].join(value) if key in a else value for key, value in b.items()}}


def joined_inputs(a: Mapping[str, Seen], b: Mapping[str, Seen]) -> dict[str, Seen]:
    whole = joined(a, b)
    return {source: whole[source] for source in first(whole)}


@dataclass(frozen=True)
class FrameProfile:
    inputs: Mapping[str, Seen] = field(default_factory=dict)
    runs: Mapping[str, Run] = field(default_factory=dict)
    recompiles: tuple[Recompile, ...] = ()

    def join(self, *others: FrameProfile) -> FrameProfile:
        inputs, runs, recompiles = dict(self.inputs), dict(self.runs), set(self.recompiles)
        for other in paced(others):
            for source, seen in other.inputs.items():
                inputs[source] = inputs[source].join(seen) if source in inputs else seen
            for name, run in other.runs.items():
                runs[name] = _later(runs[name], run) if name in runs else run
            recompiles.update(other.recompiles)
        kept = {source: inputs[source] for source in first(inputs)}
        return FrameProfile(kept, latest(runs), tuple(sorted(recompiles)[-MAX_RECOMPILES:]))

    @lazy.attribute
    def rows(self) -> Histogram:
        """All runs together, folded if they have too many signatures. The most frequent comes first."""
        total, _ = folding.bounded(histogram.added(self.runs[name].rows for name in sorted(self.runs)), MAX_ROWS)
        return dict(sorted(total.items(), key=lambda row: -row[1].calls))

    @lazy.attribute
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
            rows = ((tuple([pair for pair in it if pair[0] in kept]), count) for it, count in run.rows.items())
            return replace(run, rows=histogram.summed(rows))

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

    @lazy.attribute
    def _by_function(self) -> Mapping[tuple[str, str], list[FrameId]]:
        found = collections.defaultdict(list)
        for identity in self.frames:
            found[identity.name, identity.variant].append(identity)
        return dict(found)

    @lazy.attribute
    def _earlier(self) -> dict[tuple[str, str, str], list[FrameId]]:
        return {}

    def _other_versions(self, identity: FrameId) -> list[FrameId]:
        """Returns the latest frames of a function's other versions, the oldest first."""
        if identity[:3] not in self._earlier:
            others = (it for it in self._by_function.get(identity[:2], ()) if it.code != identity.code)
            self._earlier[identity[:3]] = sorted(others, key=lambda it: (self.frames[it].time, it))[-_MOST_EARLIER:]
        return self._earlier[identity[:3]]

    def find(self, identity: FrameId, inputs: Mapping[str, Seen]) -> Found:
        """Returns a frame's profile, with whatever fits from before its function was edited."""
        # First, since frames that are read later may be read only in part.
        exact = self.frames.get(identity)
        versions: dict[str, list[tuple[FrameProfile, int]]] = {}
        for other in self._other_versions(identity):
            frame = self.frames[other]
            versions.setdefault(other.code, []).append((frame.fitted_to(inputs), len(frame.inputs)))
        # A version may have several parts after graph breaks. The one that fits best is taken to be this one.
        earlier = [max(parts, key=lambda it: (len(it[0].inputs), -it[1])) for parts in versions.values()]
        frame = exact or FrameProfile()
        frame = frame.join(*(fitted for fitted, _ in earlier)) if earlier else frame
        return Found(frame, (len(earlier[-1][0].inputs), earlier[-1][1]) if earlier and exact is None else None)

    def latest(self) -> dict[FrameId, FrameProfile]:
        """Returns the version of each function that ran last, with whatever fits from the earlier ones."""
        by_age = sorted(self.frames, key=lambda it: (self.frames[it].time, it))
        code = {identity[:2]: identity.code for identity in by_age}
        return {it: self.find(it, self.frames[it].inputs).frame for it in sorted(by_age) if it.code == code[it[:2]]}

    def abridged(self, whole_runs: int) -> Profile:
        """Returns the profile with all but the latest runs of each frame abridged."""
        frames = {}
        for identity, frame in self.frames.items():
            older = sorted(frame.runs, reverse=True)[whole_runs:]
            frames[identity] = replace(frame, runs={**frame.runs, **{it: frame.runs[it].abridged for it in older}})
        return replace(self, frames=frames)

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
    parts = collections.defaultdict(list)
    for profile in profiles:
        for identity, frame in profile.frames.items():
            parts[identity].append(frame)
    frames = {identity: one.join(*more) if more else one for identity, (one, *more) in parts.items()}
    jobs, tags = {it.job for it in profiles if it.job}, {it.tag for it in profiles if it.job}
    return Profile(frames, jobs.pop() if len(jobs) == 1 else "", tags.pop() if len(tags) == 1 else "")
