"""Checks a bundle, and puts it into a store. Nothing in it is run."""

from __future__ import annotations

import contextlib
import hashlib
import io
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import BinaryIO

from preheat.bundle import container
from preheat.bundle.container import Reader, short
from preheat.bundle.errors import BundleError
from preheat.bundle.schema import Outline, outline_of
from preheat.entry.records import Entry
from preheat.errors import Damaged, NewerFormat, StoreError
from preheat.store.base import Item, Store, store_kind, touch
from preheat.store.directory import DirectoryStore
from preheat.store.objects import BLOBS, blob_key, is_record
from preheat.store.signing import PUBLIC_KEY, SIGNATURES, Verifier, is_signature

Source = str | os.PathLike[str] | bytes | bytearray | memoryview

MAX_RECORD_BYTES = 64 * 2**20
_MAX_SIGNATURE_BYTES = 4096
# A reader must never see a record before its blobs and signatures, nor an entry before a mark that quarantines it.
_WRITING_ORDER = {BLOBS: -2, SIGNATURES: -1, Entry.kind: 1}


@dataclass(frozen=True)
class Checked:
    reader: Reader
    records: dict[str, Outline]


@contextlib.contextmanager
def refusing(source: Source) -> Iterator[None]:
    """Says in each refusal which bundle it is about."""
    try:
        yield
    except BundleError as error:
        name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the bundle"
        raise BundleError(f"{name} is refused: {error}") from None


@contextlib.contextmanager
def opened(source: Source) -> Iterator[BinaryIO]:
    with contextlib.ExitStack() as stack:
        if isinstance(source, bytes | bytearray | memoryview):
            yield io.BytesIO(source)
            return
        if not isinstance(source, str | os.PathLike):
            raise BundleError(f"expected the path or the bytes of a bundle, got {type(source).__name__}")
        try:
            stream: BinaryIO = stack.enter_context(open(source, "rb"))
            if not stream.seekable():
                pipe, stream = stream, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(pipe, stream)
        except OSError as error:
            raise BundleError(f"cannot read {os.fspath(source)}: {error.strerror}") from None
        yield stream


def signer_of(reader: Reader) -> str | None:
    """Returns the key that has signed the bundle, trusted or not, or None. Raises if the signature does not fit."""
    if reader.seal is None:
        return None
    key = reader.seal.public_key
    # Verifier takes any other text for the name of a file.
    if not PUBLIC_KEY.fullmatch(key) or not Verifier([key]).accepts(reader.signed_message, reader.seal.signature):
        raise BundleError("it was altered: its signature does not fit")
    return key


def require_signature(reader: Reader, verifier: Verifier) -> None:
    if (key := signer_of(reader)) is None:
        raise BundleError("it is not signed, and trusted_keys is set")
    if key not in verifier.public_keys:
        raise BundleError(f"it is signed by {key}, which is not in trusted_keys")


def matches_digest(chunks: Iterable[bytes], key: str) -> bool:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return key == blob_key(digest.hexdigest())


def _outline(reader: Reader, key: str) -> Outline:
    try:
        outline = outline_of(reader.content(key), key)
    except NewerFormat as fault:
        raise BundleError(f"{short(key)} is from a later release: {fault}") from None
    except (Damaged, UnicodeDecodeError, RecursionError):
        raise BundleError(f"it was altered: {short(key)} is not the record that its name says") from None
    if any(blob_key(digest) not in reader.members for digest in outline.blobs):
        raise BundleError(f"it is incomplete: {short(key)} needs a blob that it does not hold")
    return outline


def check(reader: Reader, limit: int | None = None, blobs: bool = True) -> Checked:
    """Checks every member of a bundle, the cheap tests first, and raises ``BundleError`` if one fails."""
    if limit is not None and reader.unpacked_size > limit:
        raise BundleError(f"it unpacks to {reader.unpacked_size} bytes, past the limit of {limit} that max_size sets")
    outlines = {}
    for key, member in reader.members.items():
        kind = store_kind(key)
        if kind != BLOBS and member.size > (most := _MAX_SIGNATURE_BYTES if kind == SIGNATURES else MAX_RECORD_BYTES):
            raise BundleError(f"{short(key)} unpacks past the limit of {most} bytes")
        if kind == SIGNATURES and not is_signature(reader.content(key)):
            raise BundleError(f"it was altered: {short(key)} is no signature")
        if is_record(key):
            outlines[key] = _outline(reader, key)
    for key in reader.members if blobs else ():
        if store_kind(key) == BLOBS and not matches_digest(reader.chunks(key), key):
            raise BundleError(f"it was altered: {short(key)} does not match its digest")
    return Checked(reader, outlines)


def _put(reader: Reader, key: str, store: Store) -> bool:
    """Writes one member to the store. Returns True if the store lacked it."""
    held = store.get(key)
    held_checksum = None if held is None else container.checksum(held)
    # A blob may be large, and only one copy is in memory at a time.
    del held
    data = reader.frame(key) if store_kind(key) == BLOBS else reader.content(key)
    # The touch keeps a collection that is under way from taking what was there already.
    if held_checksum is None or held_checksum != container.checksum(data) or not touch(store, key):
        store.put(key, data)
    return held_checksum is None


@contextlib.contextmanager
def unpacked(bundles: Sequence[Checked], store: Store) -> Iterator[None]:
    """Writes the bundles to the store. If that or the block fails, what was added is taken out again."""
    added: list[Item] = []
    try:
        try:
            for reader in (bundle.reader for bundle in bundles):
                for key in sorted(reader.members, key=lambda key: _WRITING_ORDER.get(store_kind(key), 0)):
                    if _put(reader, key, store):
                        added.append(store.item(key) if isinstance(store, DirectoryStore) else Item(key, 0, 0))
        except (OSError, StoreError) as error:
            raise BundleError(f"nothing was imported, because the store failed: {error}") from None
        yield
    except BaseException:
        for item in reversed(added):
            with contextlib.suppress(OSError, StoreError):
                # An object that another process has touched since is kept, because that process relies on it.
                store.delete_unused(item) if isinstance(store, DirectoryStore) else store.delete(item.key)
        raise
    # A collection that began before the records were there may take their blobs. It spares those touched since.
    for reader in (bundle.reader for bundle in bundles):
        for key in reader.members:
            if not is_record(key) and not touch(store, key):
                _put(reader, key, store)
