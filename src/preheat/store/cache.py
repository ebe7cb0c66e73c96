"""Records and blobs on top of any store. Nothing leaves here without having matched its digest."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic

from preheat import process
from preheat.entry import records
from preheat.entry.digest import ContentDigest
from preheat.entry.records import R, Record
from preheat.errors import Damaged, Gone, NewerFormat, NewerRules, RemoteFault, StoreError, Untrusted
from preheat.store.base import Pick, Store, touch
from preheat.store.memory import Overlay
from preheat.store.objects import (
    Parcel,
    blob_key,
    digest_in,
    open_blob,
    open_record,
    pack_blob,
    record_key,
    whole_blob,
)
from preheat.store.signing import Signer, Verifier, needs_signature

if TYPE_CHECKING:
    from preheat.store.remote import Remote
    from preheat.store.tiers import Tiers


@dataclass
class Listing(Generic[R]):
    records: dict[str, R] = field(default_factory=dict)
    faults: list[StoreError] = field(default_factory=list)
    # Every key that was listed, usable or not.
    keys: Sequence[str] = ()
    # Whether only some of them were read.
    is_partial: bool = False


class Cache:
    """Finds and publishes records in the local store and, if there is one, the remote store.

    ``readonly`` is about the local store alone. ``written`` is called whenever that store may have grown.
    """

    def __init__(
        self,
        store: Store,
        readonly: bool = False,
        *,
        remote: Remote | None = None,
        signer: Signer | None = None,
        verifier: Verifier | None = None,
        written: Callable[[], None] = lambda: None,
    ) -> None:
        self.local = self.store = store
        self.readonly = readonly
        self.remote = remote
        self.signer = signer
        self.verifier = verifier
        self._written = written
        self._tiers: Tiers | None = None
        # Records that this process made, or whose signature it has checked.
        self._trusted: set[str] = set()
        self._needed_by: dict[ContentDigest, str] = {}
        if remote is not None:
            from preheat.store import tiers

            self.store = self._tiers = tiers.Tiers(store, readonly, remote, verifier, written)
        elif readonly:
            # What is compiled here can still go into a bundle.
            self.store = Overlay(store, readonly)

    def find(self, kind: type[R], lookup: str, pick: Pick | None = None) -> Listing[R]:
        """Returns the whole, trusted, usable records under one lookup key. Damaged ones are removed."""
        keys = self.store.list(f"{kind.kind}/{lookup}")
        picked = pick(keys) if pick else keys
        found: Listing[R] = Listing(keys=keys, is_partial=len(picked) < len(keys))
        for key in picked:
            try:
                if (stored := self.store.get(key)) is None:
                    continue
                if not self._trusts(key):
                    raise Untrusted(f"record {digest_in(key)[:12]} is not signed by a trusted key")
                record = open_record(stored, key, kind)
                if unknown := records.unknown_rules(record):
                    raise NewerRules(unknown)
                found.records[key] = record
                self._needed_by.update(dict.fromkeys(record.blobs, key))
            except Damaged as fault:
                found.faults.append(fault)
                self.discard(key)
            except (NewerFormat, Untrusted) as fault:
                found.faults.append(fault)
        return found

    def _trusts(self, key: str) -> bool:
        if self.verifier is None:
            return True
        if key not in self._trusted and self.verifier.trusts(self.store, key):
            self._trusted.add(key)
        return key in self._trusted

    def fetch(
        self, kind: type[Record], lookup: str, seen: Sequence[str] | None = None, pick: Pick | None = None
    ) -> bool:
        """Asks the remote store for more records under a lookup key. Returns True if ``find`` will now list more.

        ``seen`` are the keys of the caller's last listing. What another thread has fetched since is news too.
        """
        return self._tiers is not None and self._tiers.fetch(f"{kind.kind}/{lookup}", seen, pick)

    def is_at_hand(self, key: str) -> bool:
        """Returns False for a record that ``fetch`` has listed, and whose blobs are still in the remote store."""
        return self._tiers is None or not self._tiers.is_offered(key)

    def download(self, key: str) -> None:
        """Keeps a fetched record locally, with its blobs, so that using it will not wait for the remote store."""
        if self._tiers is not None:
            self._tiers.download(key)

    @property
    def outage(self) -> RemoteFault | None:
        """Why the remote store is not being asked, if it is not."""
        return None if self.remote is None else self.remote.reading.fault

    @property
    def keeps_nothing(self) -> bool:
        """Whether neither the local store nor a remote one can be written."""
        return self.readonly and (self.remote is None or self.remote.readonly)

    @property
    def trusts_itself(self) -> bool:
        """Whether another process with the same settings would load what this one publishes."""
        return self.verifier is None or (
            self.signer is not None and self.signer.public_key in self.verifier.public_keys
        )

    def used(self, key: str) -> None:
        """Marks a record as used: it is the last to be evicted, and one from the remote store is now kept locally."""
        if self._tiers is not None:
            self._tiers.used(key)
        if not self.readonly:
            touch(self.local, key)

    def every(self, kind: type[R]) -> Iterator[tuple[str, R]]:
        """Yields all readable records of a kind, signed or not, and changes nothing. Use it to show, never to load."""
        for item in self.store.scan(kind.kind):
            with contextlib.suppress(Damaged, NewerFormat):
                yield item.key, open_record(self.store.get(item.key) or b"", item.key, kind)

    def blob(self, digest: ContentDigest) -> bytes:
        stored = self.store.get(blob_key(digest))
        if stored is None:
            if digest in self._needed_by and self.store.get(self._needed_by[digest]) is None:
                raise Gone("it was evicted while it was being read")
            raise Damaged(f"blob {digest[:12]} is missing")
        try:
            return open_blob(stored, digest)
        except Damaged:
            self.discard(blob_key(digest))
            raise

    def publish(self, lookup: str, record: Record, blobs: Mapping[ContentDigest, bytes], share: bool = True) -> str:
        """Stores a record, with those of its blobs that ``blobs`` holds, and starts its upload. Returns its key."""
        parcel, held = self._parcel(lookup, record, blobs)
        remote = self.remote if share and self.remote is not None and not self.remote.readonly else None
        if remote is not None and len(parcel.blobs) == len(set(record.blobs)):
            remote.uploads.add(parcel)
        if self._tiers is None:
            parcel.write(self.store, present=held)
        else:
            self._tiers.keep(parcel)
        process.note_use(parcel.key)
        self._written()
        return parcel.key

    def hold(self, lookup: str, record: Record, blobs: Mapping[ContentDigest, bytes]) -> str:
        """Keeps a record in memory, where this process alone finds it. Returns its key."""
        parcel, _ = self._parcel(lookup, record, blobs)
        if not isinstance(self.store, Overlay):
            self.store = Overlay(self.local, self.readonly)
        parcel.write(self.store.memory)
        process.note_use(parcel.key)
        return parcel.key

    def _parcel(
        self, lookup: str, record: Record, blobs: Mapping[ContentDigest, bytes]
    ) -> tuple[Parcel, frozenset[str]]:
        """Returns a record of this process in stored form, and the keys of those of its blobs that are stored."""
        data = records.encode(record)
        key = record_key(record.kind, lookup, data)
        source = self.store if self._tiers is None else self._tiers.at_hand
        held = {blob_key(it): stored for it in record.blobs if (stored := whole_blob(source, it)) is not None}
        new = {blob_key(it): pack_blob(blobs[it]) for it in record.blobs if it in blobs and blob_key(it) not in held}
        signatures = dict([self.signer.sign_record(key)]) if self.signer and needs_signature(key) else {}
        self._trusted.add(key)
        return Parcel(key, data, held | new, signatures), frozenset(held)

    def retire(self, key: str, share: bool = True) -> None:
        """Removes a record that a newer one has replaced. The remote store loses it after earlier uploads are done."""
        self.discard(key)
        if share and self._tiers is not None:
            self._tiers.retire(key)

    def discard(self, key: str) -> None:
        # On a read-only disk the damage stays, and costs the same miss next time.
        with contextlib.suppress(OSError, StoreError):
            self.store.delete(key)


class CacheView(Cache):
    """Another cache, with some of its methods overridden. All state stays in that cache."""

    def __init__(self, inner: Cache) -> None:
        self.inner = inner

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    def hold(self, lookup: str, record: Record, blobs: Mapping[ContentDigest, bytes]) -> str:
        return self.inner.hold(lookup, record, blobs)
