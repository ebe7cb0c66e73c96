"""Writes a bundle.

Stored blobs and an earlier bundle's members are compressed already, so they are copied as they are.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from preheat import atomic
from preheat.bundle import container
from preheat.bundle.container import BundleWriter, Seal, short
from preheat.bundle.errors import BundleError
from preheat.bundle.schema import Outline
from preheat.bundle.selection import Selection
from preheat.bundle.unpacker import MAX_RECORD_BYTES, Checked, matches_digest
from preheat.entry.digest import of_content
from preheat.store.base import Store, is_key
from preheat.store.objects import blob_key, digest_in
from preheat.store.signing import Signer, is_signature, needs_signature, signature_keys


class Packing:
    """The members of a bundle that is being made. A blob is read as it is written, so memory holds one at a time."""

    def __init__(self, earlier: Checked | None = None) -> None:
        self.records: dict[str, Outline] = {}
        self.left_out: dict[str, str] = {}
        self._frames: dict[str, Callable[[], bytes]] = {}
        if earlier is not None:
            self.records.update(earlier.records)
            self._frames.update({key: functools.partial(earlier.reader.frame, key) for key in earlier.reader.members})

    def add(self, selection: Selection) -> None:
        store = selection.store
        self.left_out.update(selection.left_out)
        for key, outline in selection.records.items():
            if key not in self.records and (problem := self._add_record(store, key, outline)):
                self.left_out[key] = problem
                continue
            for name in signature_keys(store, key) if needs_signature(key) else ():
                if is_signature(signature := store.get(name) or b""):
                    self._add_small(name, signature)

    def _add_small(self, key: str, data: bytes) -> None:
        if key not in self._frames:
            frame = container.compress(data)
            self._frames[key] = lambda: frame

    def _add_record(self, store: Store, key: str, outline: Outline) -> str:
        """Adds a record and its blobs. Returns why it cannot, or "" if it did."""
        data = store.get(key) or b""
        if of_content(data) != digest_in(key):
            return "it was removed meanwhile"
        if len(data) > MAX_RECORD_BYTES:
            return f"it is over the limit of {MAX_RECORD_BYTES} bytes for a record"
        blobs = {}
        for name in {blob_key(digest) for digest in outline.blobs}.difference(self._frames):
            if (checksum := _checksum_if_whole(store, name)) is None:
                return f"blob {digest_in(name)[:12]} is missing or damaged"
            blobs[name] = functools.partial(_read_again, store, name, checksum)
        self._frames.update(blobs)
        self._add_small(key, data)
        self.records[key] = outline
        return ""

    def write(self, stream: BinaryIO, signer: Signer | None) -> None:
        if signer is not None:
            # With trusted_keys set, a store serves no code without its own signature, wherever it came from.
            for name, signature in map(signer.sign_record, filter(needs_signature, self.records)):
                self._frames[name] = functools.partial(container.compress, signature)
        writer = BundleWriter(stream)
        for key in sorted(self._frames):
            writer.add(key, self._frames[key]())
        writer.finish(None if signer is None else lambda message: Seal(signer.public_key, signer.sign(message)))


def _checksum_if_whole(store: Store, key: str) -> bytes | None:
    frame = store.get(key) if is_key(key) else None
    with contextlib.suppress(BundleError):
        if frame is not None and matches_digest(container.chunks(frame, container.stated_size(frame), key), key):
            return container.checksum(frame)
    return None


def _read_again(store: Store, key: str, checksum: bytes) -> bytes:
    frame = store.get(key)
    if frame is None or container.checksum(frame) != checksum:
        raise BundleError(f"{short(key)} left the store while the bundle was written; try again")
    return frame


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        # NFS refuses this.
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        # A child forked in the meantime shares the descriptor, so closing it would not be enough.
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


@contextlib.contextmanager
def _named_when_whole(file: Path) -> Iterator[BinaryIO]:
    """Yields a stream for a new file that has no name until the block ends, so that a killed writer leaves nothing."""
    descriptor = None
    # Only Linux has such files, and not on every file system.
    with contextlib.suppress(OSError, AttributeError):
        if os.path.isdir("/proc/self/fd"):
            descriptor = os.open(file.parent, os.O_TMPFILE | os.O_WRONLY, 0o666)
    with file.open("xb") if descriptor is None else open(descriptor, "wb") as stream:
        yield stream
        stream.flush()
        os.fsync(stream.fileno())
        if descriptor is not None:
            # The unused src_dir_fd makes Python call linkat, since link would not follow the name in /proc.
            os.link(f"/proc/self/fd/{descriptor}", file, src_dir_fd=descriptor)


@contextlib.contextmanager
def replacing(file: Path) -> Iterator[BinaryIO]:
    """Yields a stream whose content replaces ``file``. Writers take turns, so that each adds to the last one's."""
    # The folder is locked, since the file is replaced, and a lock file would stay behind.
    with _locked(file.parent), atomic.replacing(file) as temporary:
        with _named_when_whole(temporary) as stream:
            yield stream
        with contextlib.suppress(FileNotFoundError):
            temporary.chmod(stat.S_IMODE(file.stat().st_mode))
