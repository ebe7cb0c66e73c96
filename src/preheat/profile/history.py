"""Merges the sections of many stored profiles, as text, and parses a frame only when it is asked for.

A part that does not parse is passed over, and given to ``on_fault``.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import msgspec
from msgspec import Raw

from preheat.profile import model, sections
from preheat.profile.model import FrameId, FrameProfile
from preheat.profile.pacing import paced
from preheat.profile.sections import ProfileError, Section

MAX_BYTES = 6 * 10**6
MAX_FRAMES = 1024
# What a frame may parse once the budget is spent.
_LEAST_BYTES = 4000

OnFault = Callable[[ProfileError], None]


@contextlib.contextmanager
def _passing_over(on_fault: OnFault) -> Iterator[None]:
    try:
        yield
    except ProfileError as error:
        on_fault(error)


def _by_frame(all_sections: Iterable[Section]) -> dict[FrameId, list[Section]]:
    found = collections.defaultdict(list)
    for section in paced(all_sections):
        found[section.identity].append(section)
    return dict(found)


def _without_runs(parts: Sequence[Section], on_fault: OnFault) -> FrameProfile:
    parsed = []
    # Most runs of a job have seen the same inputs vary.
    for section in paced({(bytes(it.inputs), bytes(it.recompiles)): it for it in parts}.values()):
        with _passing_over(on_fault):
            parsed.append(sections.without_runs(section, section.name))
    return FrameProfile().join(*parsed)


def _runs(parts: Sequence[Section], on_fault: OnFault) -> dict[str, Raw]:
    """Returns the latest runs, the oldest first, and of each the copy with the most calls or else the most detail."""
    runs: dict[str, Raw] = {}
    for section in paced(parts):
        with _passing_over(on_fault):
            more = sections.runs_in(section, section.name)
            for name in paced(more.keys() & runs.keys()):
                if more[name] != runs[name]:
                    more[name] = max(more[name], runs[name], key=lambda it: sections.progress_of(it, section.name))
            runs |= more
    return model.latest(runs)


def _size(runs: Mapping[str, Raw]) -> int:
    return len('"":,') * len(runs) + sum(map(len, runs)) + sum(map(len, runs.values()))


def merged(all_sections: Iterable[Section], on_fault: OnFault) -> list[Section]:
    """Returns one section for each frame. To stay within the limits, it leaves out the oldest runs, and then frames."""
    parts = _by_frame(all_sections)
    runs = {identity: _runs(each, on_fault) for identity, each in parts.items()}
    newest = sorted(runs, key=lambda it: (max(runs[it], default=""), it), reverse=True)[:MAX_FRAMES]
    bare = {it: sections.section_of(it, _without_runs(parts[it], on_fault), {}) for it in paced(newest)}
    most, sizes = model.MAX_RUNS, {it: len(msgspec.json.encode(bare[it])) + len(',"runs":{},') for it in paced(newest)}
    while most > 1 and sum(sizes[it] + _size(runs[it]) for it in paced(newest)) > MAX_BYTES:
        most = most * 7 // 8
        runs = {it: model.latest(runs[it], most) for it in paced(newest)}
    found, room = [], MAX_BYTES
    for identity in paced(newest):
        room -= sizes[identity] + _size(runs[identity])
        if room < 0:
            break
        found.append(msgspec.structs.replace(bare[identity], runs=Raw(msgspec.json.encode(runs[identity]))))
    return found


class StoredFrames(Mapping[FrameId, FrameProfile]):
    """The frames of some sections, each parsed at its first use.

    ``details`` are sections that have whole what others have abridged. With a ``budget``, in bytes, each frame may
    parse half of what is left of it. One that needs more goes without the details, and then without its oldest runs.
    """

    def __init__(
        self, found: Iterable[Section], on_fault: OnFault, details: Iterable[Section] = (), budget: int | None = None
    ) -> None:
        self._parts = _by_frame(found)
        self._details = _by_frame(details)
        self._on_fault = on_fault
        self._budget = budget
        self._parsed: dict[FrameId, FrameProfile] = {}

    def __len__(self) -> int:
        return len(self._parts)

    def __iter__(self) -> Iterator[FrameId]:
        return iter(self._parts)

    def __contains__(self, identity: object) -> bool:
        return identity in self._parts

    def __getitem__(self, identity: FrameId) -> FrameProfile:
        if identity not in self._parsed:
            head, runs = _without_runs(self._parts[identity], self._on_fault), {}
            for name, text in self._affordable_runs(identity).items():
                try:
                    runs[name] = sections.run_of(text, f'{identity.name}.runs["{name}"]')
                except ProfileError as error:
                    self._on_fault(error)
            self._parsed.setdefault(identity, FrameProfile(head.inputs, runs, head.recompiles))
        return self._parsed[identity]

    def _affordable_runs(self, identity: FrameId) -> dict[str, Raw]:
        parts = self._parts[identity]
        if self._budget is None:
            return _runs(parts, self._on_fault)
        room, detailed = max(self._budget // 2, _LEAST_BYTES), parts + self._details.get(identity, [])
        runs = _runs(detailed if sum(len(it.runs) for it in detailed) <= room else parts, self._on_fault)
        kept: dict[str, Raw] = {}
        for name in reversed(runs):
            room -= len(runs[name])
            if room < 0 and kept:
                break
            kept[name] = runs[name]
        self._budget -= _size(kept)
        return kept
