"""Chooses the records of a store that go into a bundle."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator

from preheat.bundle.schema import PROFILES, Outline, Use, kind_and_name, outline_of
from preheat.entry.digest import of_inputs
from preheat.entry.records import Graph, Kernel, Quarantine, Tuning
from preheat.errors import Damaged, NewerFormat
from preheat.store.base import Store, is_key, store_kind
from preheat.store.cache import Cache
from preheat.store.objects import is_portable


class Selection:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.records: dict[str, Outline] = {}
        self.left_out: dict[str, str] = {}

    def _read(self, keys: Iterable[str]) -> Iterator[tuple[str, Outline]]:
        for key in keys:
            if key not in self.records and is_key(key) and (stored := self.store.get(key)) is not None:
                try:
                    yield key, outline_of(stored, key)
                except (Damaged, NewerFormat) as fault:
                    self.left_out[key] = str(fault)

    def _of_kind(self, kind: str) -> Iterator[tuple[str, Outline]]:
        return self._read(item.key for item in self.store.scan(kind))

    def add_everything(self) -> None:
        keys = (item.key for item in self.store.scan())
        self.records.update(self._read(filter(is_portable, keys)))

    def add(self, keys: Iterable[str]) -> None:
        """Adds records, and the graphs, kernels and tuning that belong to them, which a direct hit does not touch."""
        self.records.update(self._read(keys))
        blobs = {blob for outline in self.records.values() for blob in outline.blobs}
        for kind in (Graph.kind, Kernel.kind) if blobs else ():
            self.records.update(pair for pair in self._of_kind(kind) if blobs.issuperset(pair[1].blobs))
        self._add_under_programs(Tuning.kind)

    def _add_under_programs(self, kind: str) -> None:
        for program in {outline.program for outline in self.records.values() if outline.program}:
            self.records.update(self._read(self.store.list(f"{kind}/{program}")))

    def uses(self, job: str) -> dict[str, Use]:
        return Cache(self.store, readonly=True).find(Use, of_inputs(job)).records

    def add_profiles(self, job: str) -> None:
        self.records.update(pair for pair in self._of_kind(PROFILES) if pair[1].job == job)

    def known_jobs(self) -> list[str]:
        unchosen = Selection(self.store)
        return sorted({it.job for kind in (Use.kind, PROFILES) for _, it in unchosen._of_kind(kind) if it.job})

    def narrow(self, targets: Collection[str], kinds: Collection[str]) -> None:
        """Keeps only the records of these targets and kinds.

        One with no target, such as a profile, suits every target.
        """
        self.records = {
            key: outline
            for key, outline in self.records.items()
            if store_kind(key) != Use.kind
            and (not targets or outline.target is None or outline.target.label in targets)
            and (not kinds or kind_and_name(key, outline)[0] in kinds)
        }
        # Whatever was asked for, a program that was found wrong must not arrive without that mark.
        self._add_under_programs(Quarantine.kind)

    def add_uses(self, jobs: Iterable[str]) -> None:
        """Adds the records that say which job used what, so that a store that imports the bundle can export by job."""
        for job in jobs:
            self.records.update(self._read(key for key, use in self.uses(job).items() if use.used in self.records))
