"""The stored forms of records and blobs, and the order in which they are written.

A blob is one Zstandard frame, stored under ``blobs/<first two digits>/<SHA-256 of the uncompressed bytes>``.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import BinaryIO, NamedTuple

import zstandard

from preheat.entry import records
from preheat.entry.digest import ContentDigest, of_content
from preheat.entry.records import R
from preheat.errors import Damaged
from preheat.store.base import Store, store_kind, touch
from preheat.store.signing import SIGNATURES

BLOBS = "blobs"
JOURNALS = "journals"
MISSED = "missed"
MAX_BLOB_BYTES = 2**31
# Zstandard unpacks this to 32 MiB at most.
_PIECE_BYTES = 1024


def blob_key(digest: str) -> str:
    return f"{BLOBS}/{digest[:2]}/{digest}"


def record_key(kind: str, lookup: str, encoded: bytes) -> str:
    """Returns the key that an encoded record is stored under."""
    return f"{kind}/{lookup}/{of_content(encoded)}"


def digest_in(key: str) -> ContentDigest:
    return ContentDigest(key.rpartition("/")[2])


def is_record(key: str) -> bool:
    return store_kind(key) not in (BLOBS, SIGNATURES)


def is_portable(key: str) -> bool:
    """Returns whether the key is of a record that goes into copies and bundles. What a fleet reports stays put."""
    return is_record(key) and store_kind(key) not in (JOURNALS, MISSED)


def pack_blob(data: bytes) -> bytes:
    return zstandard.ZstdCompressor(level=9).compress(data)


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


def check_blob(stream: BinaryIO, digest: str) -> None:
    """Raises where ``open_blob`` would, and holds neither the blob nor its content in memory."""
    found, unpacker = hashlib.sha256(), zstandard.ZstdDecompressor().decompressobj()
    try:
        piece = stream.read(_PIECE_BYTES)
        if not 0 <= (left := zstandard.frame_content_size(piece)) <= MAX_BLOB_BYTES:
            raise Damaged(f"blob {digest[:12]} claims an impossible size")
        while piece and not unpacker.eof and left >= 0:
            found.update(content := unpacker.decompress(piece))
            piece, left = stream.read(_PIECE_BYTES), left - len(content)
        is_one_frame = unpacker.eof and not (left or piece or unpacker.unused_data)
    except zstandard.ZstdError:
        is_one_frame = False
    if not is_one_frame:
        raise Damaged(f"blob {digest[:12]} does not decompress")
    if found.hexdigest() != digest:
        raise Damaged(f"blob {digest[:12]} does not match its digest")


def open_record(stored: bytes, key: str, kind: type[R]) -> R:
    if of_content(stored) != digest_in(key):
        raise Damaged(f"record {digest_in(key)[:12]} does not match its digest")
    return records.decode(stored, kind)


def whole_blob(store: Store, digest: str) -> bytes | None:
    """Returns the stored form of a blob, or None if it is missing or damaged."""
    try:
        if (stored := store.get(blob_key(digest))) is not None:
            open_blob(stored, digest)
    except Damaged:
        return None
    return stored


class Parcel(NamedTuple):
    """A record with all that goes with it, by key and as it is stored."""

    key: str
    data: bytes
    blobs: Mapping[str, bytes]
    signatures: Mapping[str, bytes]

    @property
    def size(self) -> int:
        return len(self.data) + sum(map(len, self.blobs.values()))

    def write(self, store: Store, present: frozenset[str] = frozenset()) -> None:
        """Writes the record with its blobs and signatures.

        ``present`` are the blobs that the store is known to have.
        """
        needs = {**self.blobs, **self.signatures}
        # The record last: a reader must never see one whose blobs or signature are missing.
        for key, data in needs.items():
            if key not in present:
                store.put(key, data)
        store.put(self.key, self.data)
        self.secure(store)

    def secure(self, store: Store) -> None:
        """Touches the blobs and signatures, and writes again any that are gone.

        A collection that began before the record was there may take its blobs. It spares those touched since.
        """
        for key, data in {**self.blobs, **self.signatures}.items():
            if not touch(store, key):
                store.put(key, data)
