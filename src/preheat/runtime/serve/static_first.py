"""Lets a static variant go before a dynamic one that fits the same call.

torch's evaluator tries the variant that it used last, so a dynamic one has to turn those calls down itself.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

from preheat.compat import evaluator
from preheat.compat.evaluator import Frame, Verdict
from preheat.entry.records import Entry
from preheat.errors import Damaged
from preheat.profile.histogram import Shape, Signature
from preheat.profile.tally import Reading, signature_of
from preheat.replay import verdict
from preheat.replay.lookup import Candidate, Candidates
from preheat.runtime.observe.signatures import Parameters, SignatureReader

_MAX_REMEMBERED = 4096


def _is_for(seen_sizes: Mapping[str, str], signature: Signature) -> bool:
    compared = [(json.loads(seen_sizes[source]), value) for source, value in signature if source in seen_sizes]
    return bool(compared) and all(
        size == list(value.sizes) if isinstance(value, Shape) else scalar == value
        for (scalar, size, _), value in compared
    )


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


class DynamicVariant:
    """A loaded variant with dynamic sizes, which turns down the sizes that static variants are stored for."""

    def __init__(self, guards: Any, entry: Entry) -> None:
        self._guards = guards
        self._kind = (entry.code, entry.options, entry.ambient)
        self._reader = SignatureReader(Parameters())
        self._considered: set[str] = set()
        self._static: dict[str, Mapping[str, str]] = {}
        self._accepted: dict[Reading, bool] = {}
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
                        self._static = self._static | {candidate.key: candidate.body.seen_sizes}
                except Damaged:
                    continue  # A call that needs the entry will report it.
        self._accepted = {}
        if self._static and not self._is_guarded:
            self._is_guarded = True
            self._guards.root.add_lambda_guard(self._accepts, ["a static variant goes first for these sizes"], None)

    def excludes(self, signature: Signature) -> bool:
        return any(_is_for(each, signature) for each in self._static.values())

    def _accepts(self, local: Mapping[str, Any]) -> bool:
        reading = self._reader.read((), local)
        accepted = self._accepted.get(reading)
        if accepted is None:
            accepted = not self.excludes(signature_of(reading))
            if len(self._accepted) < _MAX_REMEMBERED:
                self._accepted[reading] = accepted
        return accepted

    def readmit(self, frame: Frame, name: str) -> Verdict | None:
        """Returns a verdict that serves a call after all, if this variant turned it down and no static one took it."""
        if not self._static or self._accepts(frame.f_locals):
            return None
        before, signature = self._static, self._reader.signature((), frame.f_locals)
        self._static, self._accepted = {key: it for key, it in before.items() if not _is_for(it, signature)}, {}
        for loaded in evaluator.loaded_variants(frame.f_code):
            if loaded.guard_manager is self._guards and self._guards.check(frame.f_locals):
                # For this call alone. The next one finds the variant itself.
                return verdict.run(loaded.code, verdict.ReplayedGuards(lambda local: False, frame, {}), name)
        self._static, self._accepted = before, {}
        return None
