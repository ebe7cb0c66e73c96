"""The caches and policies of a region that has static variants only, as a trial needs.

Such a region serves made-up calls alone. So its hits are not counted, and its variants record no calls.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from preheat.compat.evaluator import Verdict
from preheat.counters import Reason
from preheat.entry import records
from preheat.entry.digest import ContentDigest
from preheat.entry.records import Entry, R, Record
from preheat.replay.lookup import Explanation
from preheat.runtime.serve.answers import EAGER_ONCE, Answer, Hit, Miss, Ready
from preheat.runtime.serve.arrival import Arrival
from preheat.runtime.serve.policies import Compile, Policy
from preheat.store.base import Pick
from preheat.store.cache import Cache, CacheView, Listing

if TYPE_CHECKING:
    from preheat.runtime.serve.confirmation import ConfirmingTrace


class Staged(NamedTuple):
    """A record that has been made and not yet stored."""

    lookup: str
    kind: str
    data: bytes
    blobs: dict[ContentDigest, bytes]


class StaticEntries(CacheView):
    """Hides the entries that have dynamic sizes."""

    def find(self, kind: type[R], lookup: str, pick: Pick | None = None) -> Listing[R]:
        found = self.inner.find(kind, lookup, pick)
        found.records = {
            key: it for key, it in found.records.items() if not (isinstance(it, Entry) and it.dynamic_dims)
        }
        return found


class StagingCache(StaticEntries):
    """Keeps what is published in ``writes``, until the trial has decided whether to store it."""

    def __init__(self, inner: Cache) -> None:
        super().__init__(inner)
        self.writes: list[tuple[str, Record, dict[ContentDigest, bytes]]] = []

    def publish(self, lookup: str, record: Record, blobs: Mapping[ContentDigest, bytes], share: bool = True) -> str:
        self.writes.append((lookup, record, dict(blobs)))
        return ""

    def staged(self) -> list[Staged]:
        """Returns the writes in a form that can go to another process."""
        return [
            Staged(lookup, it.kind, records.encode(it), {name: blobs[name] for name in it.blobs if name in blobs})
            for lookup, it, blobs in self.writes
            if it.kind in records.KINDS
        ]

    @classmethod
    def holding(cls, cache: Cache, staged: Sequence[Staged]) -> StagingCache:
        """Returns a cache in which another process's writes are found, and still wait to be stored."""
        preview = cls(Cache(cache.store, readonly=True, verifier=cache.verifier))
        for each in staged:
            write = (each.lookup, records.decode(each.data, records.KINDS[each.kind]), each.blobs)
            preview.inner.publish(*write)
            preview.writes.append(write)
        return preview


class CompileStatic(Compile):
    """Compiles each frame for this call's sizes alone, and counts the variants."""

    def __init__(self) -> None:
        self.loaded = self.compiled = 0

    def on_hit(self, arrival: Arrival, hit: Hit) -> Verdict:
        self.loaded += 1
        return hit.verdict

    def confirm(self, arrival: Arrival, miss: Miss) -> Answer:
        # A static variant that has to be compiled anew is kept only if it is still faster, so it is tried like any.
        return self.decide(arrival, miss)

    def decide(self, arrival: Arrival, miss: Miss) -> Answer:
        from preheat.record.request import CompileRequest
        from preheat.record.trace.steering import Steering
        from preheat.runtime.serve import compilation

        steering = Steering(static=True, least_recompile_limit=arrival.options.recompile_limit)
        request = CompileRequest(arrival.cache, steering=steering, reuse=not miss.is_quarantined)
        traced = arrival.options.compiler.trace(miss.query, arrival.dynamo_args, arrival.is_top, request)
        self.compiled += traced.verdict.guarded_code is not None
        why = Explanation(Reason.SHAPE, ["it is dynamic, and a static variant was wanted for a hot shape"])
        compilation.report(arrival, traced, why, wanted_compile=True)
        return Ready(traced.verdict)


class ConfirmStatic(Policy):
    """Confirms the entries of an older recorder, and runs any other frame eagerly."""

    def on_hit(self, arrival: Arrival, hit: Hit) -> Verdict:
        return hit.verdict

    def decide(self, arrival: Arrival, miss: Miss) -> Answer:
        return EAGER_ONCE

    def on_confirmed(self, attempt: ConfirmingTrace) -> Answer:
        attempt.report_confirmed()
        return Ready(attempt.traced.verdict)

    def on_unconfirmed(self, attempt: ConfirmingTrace) -> Answer:
        return Ready(attempt.traced.verdict)
