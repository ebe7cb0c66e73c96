"""Finds the stored entry that fits a frame, or says how the nearest one differs."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from preheat import lazy
from preheat.compat.evaluator import Frame
from preheat.counters import Reason
from preheat.entry import records
from preheat.entry.guards import Parts
from preheat.entry.hints import Hint
from preheat.entry.records import Action, Body, Entry, Quarantine
from preheat.errors import Damaged, NotReplayable, StoreError
from preheat.process import State
from preheat.replay import explain, frames, model_sketch, older
from preheat.replay.devices import machine
from preheat.replay.explain import Comparison, Difference
from preheat.replay.guards import bind
from preheat.replay.guards.paths import spelled
from preheat.replay.identity import ambient
from preheat.replay.identity.fingerprint import Fingerprinter, code_in_scope
from preheat.replay.identity.opaque import opaque
from preheat.store.base import Pick
from preheat.store.cache import Cache

_MAX_EXPLAINED = 12
_MOST_MODELS_TRIED_BLINDLY = 3
_MOST_READ_BLINDLY = 12
_MAX_DIFFERENCES = 6


class Query:
    """A frame and the state of the process as it is about to run. Each part is worked out when first needed."""

    def __init__(self, frame: Frame, arguments: Mapping[str, Any]) -> None:
        self.frame = frame
        self.arguments = arguments
        self.fingerprints = Fingerprinter()
        # Whether an entry has got past the tests that look at the frame alone.
        self.has_read_state = False

    @lazy.attribute
    def code(self) -> str:
        return code_in_scope(self.frame.f_code, self.frame.f_globals)

    @lazy.attribute
    def options(self) -> dict[str, str]:
        """The arguments of torch.compile that decide what is built. A custom pass counts as it is now."""
        named = {name: self.arguments.get(name) for name in ("fullgraph", "dynamic", "regions")}
        named |= {f"options.{name}": value for name, value in (self.arguments.get("options") or {}).items()}
        named |= {f"passes[{index}]": each for index, each in enumerate(self.arguments.get("passes") or ())}
        found = {name: opaque(self.fingerprints, value, name) for name, value in named.items() if value is not None}
        return found | {"mode": self.arguments.get("mode") or "default"}

    @lazy.attribute
    def ambient(self) -> dict[str, str]:
        return ambient.snapshot(self.fingerprints)

    @lazy.attribute
    def sketch(self) -> list[str]:
        return model_sketch.sketch(self.frame)

    @lazy.attribute
    def hint(self) -> Hint:
        kinds, sizes = model_sketch.of_call(self.frame)
        # The last part of the sketch may hold paths, which differ between machines.
        return Hint.of((self.code, sorted(self.options.items()), self.sketch[:2], kinds), sizes)

    def ambient_for(self, entry: Entry) -> dict[str, str]:
        if ambient.THREADS in entry.ambient:
            return self.ambient
        return {name: value for name, value in self.ambient.items() if name != ambient.THREADS}


class DecodedBodies(State):
    """The bodies that were read ahead, each until its first use."""

    def __init__(self) -> None:
        self.by_digest: dict[str, Body] = {}


@dataclass
class Candidate:
    """A stored entry under a frame's key. Its parts are read when they are first needed."""

    key: str
    entry: Entry
    cache: Cache

    @property
    def is_older(self) -> bool:
        """Whether an older recorder made it. Its guards may let a change through, so it is never replayed."""
        return self.entry.recorder < records.RECORDER

    @lazy.attribute
    def body(self) -> Body | None:
        if not self.entry.body:
            return None
        body = DecodedBodies.get().by_digest.pop(self.entry.body, None)
        body = body or records.unpack(self.cache.blob(self.entry.body), Body)
        return older.comparable_body(body) if self.is_older else body

    @lazy.attribute
    def parts(self) -> dict[str, Parts]:
        return records.unpack(self.cache.blob(self.entry.parts), dict[str, Parts]) if self.entry.parts else {}

    @property
    def shortfalls(self) -> list[str]:
        return machine.shortfalls(self.entry.target)


@dataclass(frozen=True)
class Match:
    """An entry whose guards hold. ``bound`` is None for one that has no guards."""

    candidate: Candidate
    bound: bind.Bound | None


@dataclass
class Explanation:
    """How the nearest stored entry differs from a frame."""

    reason: Reason
    differences: list[str] = field(default_factory=list)
    # Entries that differ in sizes alone. What they saw tells the next compile which sizes vary.
    other_shapes: list[Body] = field(default_factory=list)
    # An entry that differs in something other than sizes. Its graph may be the one that is needed.
    same_shapes: Body | None = None


class Shortlist:
    """Picks, among many keys, those whose hint fits a query. With ``sizes``, static entries of other sizes are left."""

    def __init__(self, query: Query, sizes: bool) -> None:
        self._query = query
        self._sizes = sizes
        self.has_left_any = False

    def __call__(self, keys: Sequence[str]) -> Sequence[str]:
        if len(keys) <= _MOST_READ_BLINDLY:
            return keys
        try:
            wanted = self._query.hint
        except NotReplayable:
            return keys
        start = f"/{wanted.kind:02x}"
        picked = [key for key in keys if key.startswith(start, key.rfind("/"))]
        if self._sizes:
            picked = [key for key in picked if Hint.in_name(key) == wanted] or picked
        self.has_left_any = len(picked) < len(keys)
        return picked


def is_quarantined(cache: Cache, program: str) -> bool:
    return bool(cache.store.list(f"{Quarantine.kind}/{program}"))


class Candidates:
    """The entries under one frame's key: this recorder's first, and then the most specific first.

    One lookup owns it. ``known`` are those of an earlier lookup, whose parts need not be read again.
    """

    def __init__(self, cache: Cache, key: str, known: Sequence[Candidate] = ()) -> None:
        self.cache = cache
        self.key = key
        self.all = known
        # Whether some of the listed entries have not been read.
        self.is_partial = False
        self._listed: Sequence[str] = ()
        self._faults: list[StoreError] = []

    def refresh(self, pick: Pick | None = None) -> None:
        """Reads the entries, or those that ``pick`` chooses by their keys."""
        listing = self.cache.find(Entry, self.key, pick)
        self.is_partial = listing.is_partial
        known = {candidate.key: candidate for candidate in self.all}
        listed = (known.get(key) or Candidate(key, entry, self.cache) for key, entry in listing.records.items())
        self.all = sorted(listed, key=lambda it: (_rank(it), it.entry.dynamic_dims, -it.entry.created))
        self._listed = listing.keys
        self._faults += listing.faults

    def take_faults(self) -> list[StoreError]:
        """Returns the faults that were met since the last call."""
        faults, self._faults = self._faults, []
        return faults

    def fetch(self, pick: Pick | None = None) -> bool:
        """Asks the remote store. Returns True if there are entries now that were not listed before."""
        found = self.cache.fetch(Entry, self.key, self._listed, pick)
        if found:
            self.refresh()
        return found

    def reject(self, candidate: Candidate, fault: StoreError) -> None:
        self.all = [each for each in self.all if each is not candidate]
        self._faults.append(fault)
        if isinstance(fault, Damaged):
            self.cache.discard(candidate.key)

    def _likeliest_first(self, query: Query) -> list[Candidate]:
        """Returns the entries, those of the most similar model first. Among one model's, the order stays as it is."""
        if len({tuple(it.entry.sketch) for it in self.all}) <= _MOST_MODELS_TRIED_BLINDLY:
            return list(self.all)
        return sorted(self.all, key=lambda it: (_rank(it), model_sketch.distance(it.entry.sketch, query.sketch)))

    def matches(self, query: Query) -> Iterator[Match]:
        """Yields the entries that fit.

        A match with an older recorder's entry means only that a trace is worth making.
        """
        is_comparable = True
        for candidate in self._likeliest_first(query):
            if not (is_comparable or candidate.is_older):
                continue
            try:
                if (match := _try(candidate, query)) is not None:
                    yield match
            except Damaged as fault:
                self.reject(candidate, fault)
            except NotReplayable:
                is_comparable = False

    def is_replaced(self, candidate: Candidate) -> bool:
        return any(it.entry.replaces == candidate.key for it in self.all)

    def explain(self, query: Query) -> Explanation:
        replaced = {it.entry.replaces for it in self.all}
        likely = sorted(
            (it for it in self.all if it.key not in replaced),
            key=lambda it: (bool(it.shortfalls), it.entry.code != query.code, -it.entry.created),
        )
        compared, name = [], frames.identify(query.frame).name
        for candidate in likely[:_MAX_EXPLAINED]:
            try:
                # Another script's function of the same name is no earlier version of this one.
                related = candidate.entry.code == query.code or candidate.entry.name == name
                if candidate.entry.action is Action.RUN and related:
                    compared.append((_differences(candidate, query), candidate))
            except Damaged as fault:
                self.reject(candidate, fault)
        if not compared:
            return Explanation(Reason.NEW)
        order = list(Reason)
        nearest = min(
            (found for found, _ in compared),
            key=lambda found: (any(it.reason is Reason.TARGET for it in found), _distance(found)),
        )
        texts = list(
            dict.fromkeys(spelled(text) for _, text in sorted(nearest, key=lambda it: -order.index(it.reason)))
        )
        if len(texts) > _MAX_DIFFERENCES:
            texts[_MAX_DIFFERENCES - 1 :] = [f"and {len(texts) - _MAX_DIFFERENCES + 1} more"]
        other_shapes = [
            it.body for found, it in compared if all(each.reason is Reason.SHAPE for each in found) and it.body
        ]
        here = (it.body for _, it in compared if it.body and not it.shortfalls)
        same_shapes = sorted((it for it in here if bind.arguments_fit(it.guards, query.frame)), key=_unknown_sizes)
        return Explanation(
            max((it.reason for it in nearest), key=order.index), texts, other_shapes, next(iter(same_shapes), None)
        )


def _rank(candidate: Candidate) -> tuple[bool, bool]:
    return candidate.is_older, candidate.entry.action is not Action.RUN


def _unknown_sizes(body: Body) -> int:
    return sum(each.sizes.count(None) for each in body.guards.tensors)


def _distance(found: list[Difference]) -> tuple[int, int]:
    """Returns a sort key for how far an entry is. Any number of changed sizes is nearer than one other change."""
    return sum(it.reason is not Reason.SHAPE for it in found), len(found)


def _live_options(candidate: Candidate, query: Query) -> Mapping[str, str]:
    if not candidate.is_older:
        return query.options
    return older.options(candidate.entry.options, lambda: query.options, lambda: candidate.parts)


def _live_ambient(candidate: Candidate, query: Query) -> Mapping[str, str]:
    live = functools.partial(query.ambient_for, candidate.entry)
    return older.ambient(candidate.entry.ambient, live, lambda: candidate.parts) if candidate.is_older else live()


def _try(candidate: Candidate, query: Query) -> Match | None:
    entry, frame = candidate.entry, query.frame
    if entry.code != query.code or candidate.shortfalls:
        return None
    if entry.body is None:
        return Match(candidate, None)
    if entry.options != _live_options(candidate, query) or (body := candidate.body) is None:
        return None
    if not bind.arguments_fit(body.guards, frame):
        return None
    query.has_read_state = True
    if entry.ambient != _live_ambient(candidate, query):
        return None
    bound = bind.bind(body, frame, query.fingerprints)
    return None if bound is None else Match(candidate, bound)


def _differences(candidate: Candidate, query: Query) -> list[Difference]:
    entry, frame = candidate.entry, query.frame
    if candidate.shortfalls:
        return [Difference(Reason.TARGET, text) for text in candidate.shortfalls]
    if entry.code != query.code:
        name = frames.identify(frame).name.removesuffix(" (resumed)")
        return [Difference(Reason.CODE, f"{name} was edited ({explain.place(frame.f_code)})")]
    comparison = Comparison(candidate.parts, query.fingerprints)
    try:
        states = [(entry.options, _live_options(candidate, query)), (entry.ambient, _live_ambient(candidate, query))]
    except NotReplayable as error:
        return [Difference(Reason.UNSUPPORTED, str(error))]
    found = [
        difference
        for before, now in states
        for name in dict.fromkeys([*now, *before])
        for difference in comparison.of(name, before.get(name), now.get(name), Reason.SETTINGS)
    ]
    assert candidate.body is not None
    with bind.optimizers_set_up(candidate.body, frame):
        guarded = explain.differences(candidate.body.guards, frame, comparison)
    # Autocast and inference mode show in every tensor's dispatch keys as well.
    found += [it for it in guarded if not (found and " has dispatch keys " in it.text)]
    return found or [Difference(Reason.VALUE, "two inputs or objects are one and the same in one case, not the other")]
