"""Lets a static variant go before a dynamic one that fits the same call.

torch's evaluator tries the variant that it used last, so a dynamic one has to turn those calls down itself.
"""

from __future__ import annotations

import contextlib
import json
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from preheat.compat import evaluator
from preheat.compat.evaluator import Frame, Verdict
from preheat.entry.records import Entry
from preheat.errors import Damaged
from preheat.profile.histogram import Shape, Signature
from preheat.profile.tally import Reading, signature_of
from preheat.replay import verdict
from preheat.replay.lookup import Candidate, Candidates
from preheat.runtime.observe.signatures import ArgumentLayout, Parameters, SignatureReader

_MAX_REMEMBERED = 4096
_MAX_GLANCES = 8


def _telling(seen_sizes: Mapping[str, str], signature: Signature) -> tuple[str, Any] | None:
    """Returns a source in which a call differs from what a variant saw, with the sizes or number that it saw."""
    for source, value in signature:
        if source in seen_sizes:
            scalar, size, _ = json.loads(seen_sizes[source])
            if isinstance(value, Shape) and size != list(value.sizes):
                return source, tuple(size) if type(size) is list else size
            if not isinstance(value, Shape) and scalar != value:
                return source, scalar
    return None


def _is_for(seen_sizes: Mapping[str, str], signature: Signature) -> bool:
    return any(source in seen_sizes for source, _ in signature) and _telling(seen_sizes, signature) is None


def _is_static(candidate: Candidate) -> bool:
    return bool(candidate.entry.program) and not candidate.entry.dynamic_dims


def has_unconfirmed_static(candidates: Candidates, signature: Signature) -> bool:
    """Returns whether an older recorder stored a static variant for these sizes, which no entry replaces yet."""
    for each in candidates.all:
        if each.is_older and _is_static(each) and not each.shortfalls and not candidates.is_replaced(each):
            with contextlib.suppress(Damaged):
                if each.body and _is_for(each.body.seen_sizes, signature):
                    return True
    return False


class Sieve:
    """Lets through the calls that none of some static variants is for. ``static`` has their sizes, by entry key."""

    def __init__(self, static: Mapping[str, Mapping[str, str]]) -> None:
        self.static = static
        self._reader = SignatureReader(Parameters())
        self._verdicts: dict[Reading, bool] = {}
        # Reads one source for each static variant; and what that variant has there.
        self._glance: tuple[Callable[[Any, Any], Any], Sequence[Any]] = (lambda args, kwargs: None, ())
        self._glances_made = 0

    def holds_back(self, signature: Signature) -> bool:
        return any(_is_for(each, signature) for each in self.static.values())

    def signature(self, local: Mapping[str, Any]) -> Signature:
        return self._reader.signature((), local)

    def passes(self, local: Mapping[str, Any]) -> bool:
        # The profile reads every argument. A second reading would cost a decoding step as much again.
        read, theirs = self._glance
        with torch._C.DisableTorchFunction():
            if (found := read((), local)) is not None and all(map(operator.ne, found, theirs)):
                return True
        reading = self._reader.read((), local)
        passes = self._verdicts.get(reading)
        if passes is None:
            passes = not self.holds_back(signature := signature_of(reading))
            if len(self._verdicts) < _MAX_REMEMBERED:
                self._verdicts[reading] = passes
            if passes and reading[0] is not None and self._glances_made < _MAX_GLANCES:
                self._learn(reading[0], signature)
        return passes

    def _learn(self, layout: ArgumentLayout, signature: Signature) -> None:
        self._glances_made += 1
        telling = [found for each in self.static.values() if (found := _telling(each, signature))]
        if telling and len(telling) == len(self.static):
            sources, theirs = zip(*telling, strict=True)
            self._glance = layout.glance(sources), theirs


class DynamicVariant:
    """A loaded variant with dynamic sizes, which turns down the sizes that static variants are stored for."""

    def __init__(self, guards: Any, entry: Entry) -> None:
        self._guards = guards
        self._kind = (entry.code, entry.options, entry.ambient)
        self._considered: set[str] = set()
        self._sieve = Sieve({})
        self._is_guarded = False

    def exclude_sizes_of(self, candidates: Iterable[Candidate], but: Signature = ()) -> None:
        """Turns down the sizes of the static entries among ``candidates``.

        ``but`` is a call that this variant serves because no static one did.
        """
        for candidate in candidates:
            entry = candidate.entry
            if not _is_static(candidate) or candidate.is_older or candidate.key in self._considered:
                continue
            self._considered.add(candidate.key)
            if (entry.code, entry.options, entry.ambient) == self._kind and not candidate.shortfalls:
                try:
                    if candidate.body and not _is_for(candidate.body.seen_sizes, but):
                        self._sieve = Sieve({**self._sieve.static, candidate.key: candidate.body.seen_sizes})
                except Damaged:
                    continue  # A call that needs the entry will report it.
        if self._sieve.static and not self._is_guarded:
            self._is_guarded = True
            self._guards.root.add_lambda_guard(self._accepts, ["a static variant goes first for these sizes"], None)

    def excludes(self, signature: Signature) -> bool:
        return self._sieve.holds_back(signature)

    def _accepts(self, local: Mapping[str, Any]) -> bool:
        return not self._sieve.static or self._sieve.passes(local)

    def readmit(self, frame: Frame, name: str) -> Verdict | None:
        """Returns a verdict that serves a call after all, if this variant turned it down and no static one took it."""
        if self._accepts(frame.f_locals):
            return None
        before, signature = self._sieve, self._sieve.signature(frame.f_locals)
        self._sieve = Sieve({key: it for key, it in before.static.items() if not _is_for(it, signature)})
        for loaded in evaluator.loaded_variants(frame.f_code):
            if loaded.guard_manager is self._guards and self._guards.check(frame.f_locals):
                # For this call alone. The next one finds the variant itself.
                return verdict.run(loaded.code, verdict.ReplayedGuards(lambda local: False, frame, {}), name)
        self._sieve = before
        return None
