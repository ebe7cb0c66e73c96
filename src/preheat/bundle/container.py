"""The bundle file: store objects side by side, and an index that vouches for every byte.

    header    the bytes ``PHBUNDLE`` and one byte of version
    members   one Zstandard frame each, in the index's order, with nothing between them
    index     a Zstandard frame of MessagePack: [key, packed size, size, SHA-256 of the frame] for each member, by key
    seal      nothing, or MessagePack: [public key, its signature of the SHA-256 of header and index]
    trailer   sizes of index (8 bytes) and seal (2), big-endian; SHA-256 of header, index and seal; ``PHEND``

The index comes last so that writing is one pass, and is read first so that most refusals cost one small read.
"""

from __future__ import annotations

import hashlib
import io
import itertools
import struct
from collections.abc import Callable, Iterator
from typing import Annotated, BinaryIO

import msgspec
import zstandard

from preheat.bundle.errors import BundleError
from preheat.store.base import is_key
from preheat.store.objects import MAX_BLOB_BYTES

MAGIC = b"PHBUNDLE"
VERSION = 1
MAX_INDEX_BYTES = 64 * 2**20
_END = b"PHEND"
_HEADER_BYTES = len(MAGIC) + 1
_TRAILER = struct.Struct(f">QH32s{len(_END)}s")
_CHUNK_BYTES = 2**20

_Size = Annotated[int, msgspec.Meta(ge=0, le=MAX_BLOB_BYTES)]


class Member(msgspec.Struct, frozen=True, array_like=True, gc=False):
    key: str
    packed_size: _Size
    size: _Size
    checksum: bytes


class Seal(msgspec.Struct, frozen=True, array_like=True):
    public_key: str
    signature: bytes


def compress(data: bytes) -> bytes:
    return zstandard.compress(data, 9)


def checksum(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def stated_size(frame: bytes) -> int:
    """Returns the size that a Zstandard frame claims to unpack to, or a negative number if it claims none."""
    try:
        return zstandard.frame_content_size(frame)
    except zstandard.ZstdError:
        return -1


def chunks(frame: bytes, size: int, what: str) -> Iterator[bytes]:
    """Yields a frame's content, and raises unless that is ``size`` bytes. It never unpacks much more than that."""
    if size < 0 or stated_size(frame) != size:
        raise BundleError(f"it was altered: {what} does not unpack to its stated size")
    try:
        with zstandard.ZstdDecompressor().stream_reader(frame, read_across_frames=True) as stream:
            while size >= 0 and (chunk := stream.read(min(size + 1, _CHUNK_BYTES))):
                size -= len(chunk)
                yield chunk
    except zstandard.ZstdError:
        raise BundleError(f"it was altered: {what} does not decompress") from None
    if size:
        raise BundleError(f"it was altered: {what} does not unpack to its stated size")


def _to_sign(header: bytes, index: bytes) -> bytes:
    # The prefix keeps a signature that was made for anything else from passing as a bundle's.
    return b"preheat bundle\0" + checksum(header + index)


class BundleWriter:
    """Writes a bundle. Members must be added in the order of their keys, so that equal content gives equal files."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._header = MAGIC + bytes([VERSION])
        self._members: list[Member] = []
        stream.write(self._header)

    def add(self, key: str, frame: bytes) -> None:
        self._members.append(Member(key, len(frame), stated_size(frame), checksum(frame)))
        self._stream.write(frame)

    def finish(self, sign: Callable[[bytes], Seal] | None = None) -> None:
        listed = msgspec.msgpack.encode(self._members)
        if len(listed) > MAX_INDEX_BYTES:
            raise BundleError(f"{len(self._members)} objects are too many for one bundle; export a job or a target")
        index = compress(listed)
        seal = msgspec.msgpack.encode(sign(_to_sign(self._header, index))) if sign else b""
        trailer = _TRAILER.pack(len(index), len(seal), checksum(self._header + index + seal), _END)
        self._stream.write(index + seal + trailer)


class Reader:
    """Reads a bundle. Opening checks all but the members, each of which is checked whenever it is read."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self.file_size = stream.seek(0, io.SEEK_END)
        header = self._read_header()
        index, seal, members_end = self._read_tail(header)
        self.signed_message = _to_sign(header, index)
        if stated_size(index) > MAX_INDEX_BYTES:
            raise BundleError(f"its index unpacks past the limit of {MAX_INDEX_BYTES} bytes")
        try:
            self.seal = msgspec.msgpack.decode(seal, type=Seal) if seal else None
            listed = b"".join(chunks(index, stated_size(index), "its index"))
            members = msgspec.msgpack.decode(listed, type=list[Member])
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            raise BundleError("it was altered: its index cannot be read") from None
        for member in members:
            if not is_key(member.key):
                raise BundleError(f"it holds the path {member.key[:80]!a}, which is no place in a store")
        offsets = list(itertools.accumulate((member.packed_size for member in members), initial=_HEADER_BYTES))
        if offsets.pop() != members_end or any(a.key >= b.key for a, b in itertools.pairwise(members)):
            raise BundleError("it was altered: its index does not fit its content")
        self.members = {member.key: member for member in members}
        self._offsets = dict(zip(self.members, offsets, strict=True))
        self.unpacked_size = sum(member.size for member in members)

    def _read(self, offset: int, size: int) -> bytes:
        self._stream.seek(offset)
        return self._stream.read(size)

    def _read_header(self) -> bytes:
        header = self._read(0, _HEADER_BYTES)
        if not MAGIC.startswith(header[: len(MAGIC)]):
            raise BundleError("it is not a preheat bundle")
        if len(header) < _HEADER_BYTES:
            raise BundleError("it is cut short" if header else "it is empty")
        if header[-1] > VERSION:
            raise BundleError(f"it has format {header[-1]}, and this preheat reads up to {VERSION}; upgrade preheat")
        return header

    def _read_tail(self, header: bytes) -> tuple[bytes, bytes, int]:
        trailer_at = self.file_size - _TRAILER.size
        trailer = self._read(trailer_at, _TRAILER.size) if trailer_at >= _HEADER_BYTES else b""
        if len(trailer) != _TRAILER.size or not trailer.endswith(_END):
            raise BundleError("it is cut short, or its end was altered")
        index_size, seal_size, expected, _ = _TRAILER.unpack(trailer)
        index_at = trailer_at - seal_size - index_size
        if index_at >= _HEADER_BYTES and index_size <= MAX_INDEX_BYTES:
            both = self._read(index_at, index_size + seal_size)
            if checksum(header + both) == expected:
                return both[:index_size], both[index_size:], index_at
        raise BundleError("it was altered: its index does not match its checksum")

    def frame(self, key: str) -> bytes:
        member = self.members[key]
        frame = self._read(self._offsets[key], member.packed_size)
        if checksum(frame) != member.checksum:
            raise BundleError(f"it was altered: {short(key)} does not match its checksum")
        return frame

    def chunks(self, key: str) -> Iterator[bytes]:
        return chunks(self.frame(key), self.members[key].size, short(key))

    def content(self, key: str) -> bytes:
        return b"".join(self.chunks(key))


def short(key: str) -> str:
    kind, _, name = key.split("/")
    return f"{name[:12]} in {kind[:40]}"
