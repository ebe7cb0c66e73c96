"""Records and blobs on top of any store. Nothing leaves here without having matched its digest.

A blob is one Zstandard frame, stored under ``blobs/<first two digits>/<SHA-256 of the uncompressed bytes>``.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Generic

import zstandard

from preheat.entry import records
from preheat.entry.digest import ContentDigest, of_content
from preheat.entry.records import R, Record
from preheat.errors import Damaged, NewerFormat, StoreError
from preheat.store import activity
from preheat.store.base import Store

BLOBS = "blobs"
MAX_BLOB_BYTES = 2**31


def blob_key(digest: str) -> str:
    return f"{BLOBS}/{digest[:2]}/{digest}"


def digest_in(key: str) -> ContentDigest:
    return ContentDigest(key.rpartition("/")[2])


def open_blob(stored: bytes, digest: str) -> bytes:
    try:
        if not 0 <= zstandard.frame_content_size(stored) <= MAX_BLOB_BYTES:
            raise Damaged(f"blob {digest[:12]} claims an impossible size")
        data = zstandard.ZstdDecompressor().decompress(stored, allow_extra_data=False)
    except zstandard.ZstdError:
        raise Damaged(f"blob {digest[:12]} does not decompress") from None
    if of_content(data) != digest:
        raise Damaged(f"blob {digest[:12]} does not match its digest")
    return data


def open_record(stored: bytes, key: str, kind: type[R]) -> R:
    if of_content(stored) != digest_in(key):
        raise Damaged(f"record {digest_in(key)[:12]} does not match its digest")
    return records.decode(stored, kind)


@dataclass
class Listing(Generic[R]):
    records: dict[str, R] = field(default_factory=dict)
    faults: list[StoreError] = field(default_factory=list)


class Cache:
    def __init__(self, store: Store, readonly: bool = False) -> None:
        self.store = store
        self.readonly = readonly

    def find(self, kind: type[R], lookup: str) -> Listing[R]:
        """The whole records under one lookup key. Damaged ones are removed, so that they are met once."""
        found: Listing[R] = Listing()
        for key in self.store.list(f"{kind.kind}/{lookup}"):
            try:
                if (stored := self.store.get(key)) is not None:
                    found.records[key] = open_record(stored, key, kind)
            except Damaged as fault:
                found.faults.append(fault)
                self.discard(key)
            except NewerFormat as fault:
                found.faults.append(fault)
        return found

    def every(self, kind: type[R]) -> Iterator[tuple[str, R]]:
        """All readable records of a kind. Changes nothing."""
        for item in self.store.scan(kind.kind):
            with contextlib.suppress(Damaged, NewerFormat):
                yield item.key, open_record(self.store.get(item.key) or b"", item.key, kind)

    def blob(self, digest: ContentDigest) -> bytes:
        stored = self.store.get(blob_key(digest))
        if stored is None:
            raise Damaged(f"blob {digest[:12]} is missing")
        try:
            return open_blob(stored, digest)
        except Damaged:
            self.discard(blob_key(digest))
            raise

    def publish(self, lookup: str, record: Record, blobs: Mapping[ContentDigest, bytes]) -> str:
        """Store a record, with those of its blobs that ``blobs`` holds. Returns its key."""
        data = records.encode(record)
        key = f"{record.kind}/{lookup}/{of_content(data)}"
        if not self.readonly:
            # Blobs first: a reader must never see a record whose blobs are missing.
            for digest in record.blobs:
                if digest in blobs and not self._holds(digest):
                    self.store.put(blob_key(digest), zstandard.ZstdCompressor(level=9).compress(blobs[digest]))
            self.store.put(key, data)
            activity.note(key)
        return key

    def _holds(self, digest: ContentDigest) -> bool:
        try:
            self.blob(digest)
        except Damaged:
            return False
        return True

    def discard(self, key: str) -> None:
        if not self.readonly:
            # On a read-only disk the damage stays, and costs the same miss next time.
            with contextlib.suppress(OSError, StoreError):
                self.store.delete(key)
