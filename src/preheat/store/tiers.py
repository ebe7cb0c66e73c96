"""The local store with a remote one behind it.

A lookup key can name many records, of which a process wants one or two. So fetched records are only *offered*: they
are listed from memory, and their blobs are read when asked for. One that is used is then *kept*: written to the local
store, whole. No other process ever sees half of it. What the local store cannot take stays in memory.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from preheat.counters import Cause, Counters
from preheat.entry.records import Entry, Graph, Quarantine, Record, Tuning
from preheat.errors import Damaged, Gone, NewerFormat, RemoteFault, StoreError
from preheat.store.base import Item, Pick, Store, is_key, store_kind
from preheat.store.memory import Overlay
from preheat.store.objects import Parcel, blob_key, digest_in, open_blob, open_record, whole_blob
from preheat.store.remote import Remote
from preheat.store.signing import Verifier, needs_signature, signature_keys

_WITH_PROGRAMS: dict[str, type[Record]] = {Entry.kind: Entry, Graph.kind: Graph}


class Offer(NamedTuple):
    """A record that was fetched from the remote store, and is not yet in the local one."""

    data: bytes
    blobs: frozenset[str]
    # Blobs that are read to see whether the record fits. Reading any other means that it does.
    previews: frozenset[str]
    # Where the records about its program are.
    companions: tuple[str, ...]

    @classmethod
    def of(cls, key: str, data: bytes) -> Offer:
        record = open_record(data, key, _WITH_PROGRAMS.get(store_kind(key), Record))
        previews = filter(None, (record.body, record.parts)) if isinstance(record, Entry) else ()
        program = record.program if isinstance(record, Entry | Graph) else None
        companions = tuple(f"{kind.kind}/{program}" for kind in (Quarantine, Tuning) if program)
        blobs = frozenset(map(blob_key, record.blobs))
        if not all(map(is_key, (*blobs, *(f"{group}/x" for group in companions)))):
            raise Damaged(f"record {digest_in(key)[:12]} names a blob that cannot exist")
        return cls(data, blobs, frozenset(map(blob_key, previews)), companions)


class Tiers(Overlay):
    """A store that reads through to the remote one for the blobs of offered records."""

    def __init__(
        self, local: Store, readonly: bool, remote: Remote, verifier: Verifier | None, written: Callable[[], None]
    ) -> None:
        super().__init__(local, readonly)
        # The same objects, without reading through.
        self.at_hand = Overlay(local, readonly)
        self.memory = self.at_hand.memory
        self._remote = remote
        self._verifier = verifier
        self._written = written
        self._offers: dict[str, Offer] = {}
        self._uncounted: set[str] = set()
        self._retired: set[str] = set()
        self._asked: set[tuple[str, ...]] = set()

    def get(self, key: str) -> bytes | None:
        if (stored := self.at_hand.get(key)) is not None:
            return stored
        for name, offer in self._offers.copy().items():
            if key in offer.blobs:
                # Only this blob: several offers may share it, and the one that is used will be kept.
                self._download(name, [key] if key in offer.previews else sorted(offer.blobs))
                break
        # Even with no offer: another thread may have just kept the record.
        return self.at_hand.get(key)

    def list(self, group: str) -> list[str]:
        for name, offer in self._offers.copy().items():
            if group in offer.companions:
                with contextlib.suppress(Gone):
                    self._fetch_companions(name, offer)
        return self.at_hand.list(group)

    def delete(self, key: str) -> None:
        self._offers.pop(key, None)
        super().delete(key)

    def scan(self, kind: str = "") -> Iterator[Item]:
        return (item for item in super().scan(kind) if item.key not in self._offers)

    def keep(self, parcel: Parcel) -> None:
        """Writes a parcel to the local store. If that fails, it holds the parcel in memory and raises."""
        if self.readonly:
            parcel.write(self.memory)
            return
        try:
            present = frozenset(key for key in parcel.blobs if whole_blob(self.local, digest_in(key)) is not None)
            parcel.write(self.local, present)
        except (OSError, StoreError):
            parcel.write(self.memory)
            raise
        for key in (parcel.key, *parcel.blobs, *parcel.signatures):
            self.memory.delete(key)

    def is_offered(self, key: str) -> bool:
        return key in self._offers

    def download(self, key: str) -> None:
        # Whoever reads its blobs next finds them gone, and takes that as a miss.
        with contextlib.suppress(Gone):
            self._accept(key)

    def used(self, key: str) -> None:
        self.download(key)
        if key in self._uncounted:
            self._uncounted.discard(key)
            Counters.get().add_remote(hits=1)

    def fetch(self, group: str, seen: Sequence[str] | None = None, pick: Pick | None = None) -> bool:
        try:
            return self._fetch([group], seen, pick)
        except RemoteFault:
            return False

    def _is_trusted(self, key: str) -> bool:
        return self._verifier is None or self._verifier.trusts(self.at_hand, key)

    def _fetch(self, groups: Sequence[str], seen: Sequence[str] | None = None, pick: Pick | None = None) -> bool:
        started = self._remote.begin()
        listings = self._remote.read([functools.partial(_list, group) for group in groups], started)
        known = {key for group in groups for key in self.at_hand.list(group)}
        listed = [key for listing in listings for key in listing or () if key not in self._retired]
        # A record that is here without a trusted signature may have one there.
        wanted = [key for key in (pick(listed) if pick else listed) if key not in known or not self._is_trusted(key)]
        parcels = self._remote.read([functools.partial(self._read_record, key) for key in wanted], started)
        news = seen is not None and not known.issubset(seen)
        for parcel in filter(None, parcels):
            news = self._offer(parcel) or parcel.key not in known or news
        return news

    def _offer(self, parcel: Parcel) -> bool:
        """Makes a fetched record visible, and returns whether it is trusted."""
        for name, signature in parcel.signatures.items():
            self.memory.put(name, signature)
        offer = None
        if is_trusted := self._is_trusted(parcel.key):
            with contextlib.suppress(NewerFormat):
                offer = self._offers[parcel.key] = Offer.of(parcel.key, parcel.data)
        # The record last: another thread that lists it must find the way to its blobs.
        self.memory.put(parcel.key, parcel.data)
        if offer is not None and not offer.blobs:
            with contextlib.suppress(Gone):
                self._accept(parcel.key)
        return is_trusted

    def _read_record(self, key: str, store: Store) -> Parcel | None:
        if (data := store.get(key)) is None:
            return None
        try:
            with contextlib.suppress(NewerFormat):
                Offer.of(key, data)
        except Damaged:
            self.retire(key)
            raise
        signatures = {}
        for name in self._verifier.signature_keys(key) if self._verifier and needs_signature(key) else ():
            if self._verifier and self._verifier.accepts_record(key, signature := store.get(name) or b""):
                signatures[name] = signature
                break
        return Parcel(key, data, {}, signatures)

    def retire(self, key: str) -> None:
        """Stops a record from being fetched again, and removes it from the remote store if that can be written."""
        self._retired.add(key)
        if not self._remote.readonly:
            self._remote.uploads.remove(key)

    def _withdraw(self, key: str, why: str) -> Gone:
        self._offers.pop(key, None)
        self.memory.delete(key)
        return Gone(why)

    def _download(self, record: str, keys: Sequence[str]) -> dict[str, bytes]:
        held = {key: whole_blob(self.at_hand, digest_in(key)) for key in keys}
        lacking = [key for key, stored in held.items() if stored is None]
        lies = self._remote.lies
        try:
            arrived = self._remote.read([functools.partial(_read_blob, key) for key in lacking])
        except RemoteFault as fault:
            raise self._withdraw(record, f"the remote store {fault}") from None
        for key, stored in zip(lacking, arrived, strict=True):
            if stored is not None:
                self.memory.put(key, stored)
                held[key] = stored
        if None in arrived:
            # Remove the incomplete record, or every later start would fetch it in vain.
            self.retire(record)
            gone = self._withdraw(record, "the remote store has lost a part of it")
            if self._remote.lies == lies:
                self._remote.report(RemoteFault(Cause.INCOMPLETE, "has lost a part of a record"))
            raise gone
        return {key: stored for key, stored in held.items() if stored is not None}

    def _fetch_companions(self, key: str, offer: Offer) -> None:
        """Fetches the quarantine and tuning records of an offer's program.

        This comes before the program is read. Otherwise one that is known to be wrong would run.
        """
        if offer.companions and offer.companions not in self._asked:
            try:
                self._fetch(offer.companions)
            except RemoteFault as fault:
                raise self._withdraw(key, f"the remote store {fault}") from None
            self._asked.add(offer.companions)

    def _accept(self, key: str) -> None:
        if (offer := self._offers.get(key)) is None:
            return
        self._fetch_companions(key, offer)
        blobs = self._download(key, sorted(offer.blobs))
        signatures = {name: data for name in signature_keys(self.memory, key) if (data := self.memory.get(name))}
        # A local store that cannot be written is reported when something is compiled. This hit loses nothing by it.
        with contextlib.suppress(OSError, StoreError):
            self.keep(Parcel(key, offer.data, blobs, signatures))
        if self._offers.pop(key, None) and offer.companions:
            self._uncounted.add(key)
            self._remote.mark_used(key)
        self._written()


def _list(group: str, store: Store) -> list[str]:
    keys = store.list(group)
    if not all(is_key(key) and key.startswith(f"{group}/") for key in keys):
        raise Damaged("a listing holds keys that were not asked for")
    return keys


def _read_blob(key: str, store: Store) -> bytes | None:
    if (stored := store.get(key)) is not None:
        open_blob(stored, digest_in(key))
    return stored
