"""The outer layer of torch's Mega-Cache files. The pickles inside are never opened here.

A file is a CRC-32 of the rest, the version 1, and sections: a kind, a count, and that many pairs of key and content.
Numbers have 8 bytes, big-endian; bytes follow their length; text is Base64.
"""

from __future__ import annotations

import base64
import io
import zlib
from dataclasses import dataclass, field
from typing import BinaryIO

from preheat.bundle.errors import BundleError

_VERSION = (1).to_bytes(8)
_CRC_BYTES = 4
# torch refuses a file with a kind that it does not know. With this one it does no more than write the bytes to a file.
_CARRIER_KIND, _CARRIER_KEY = "autotune", "preheat/artifacts.bundle"


@dataclass
class MegaCache:
    # One key may have several contents, such as graphs that differ in their guards.
    artifacts: dict[str, dict[tuple[str, bytes], None]] = field(default_factory=dict)
    bundle: bytes = b""

    def update(self, other: MegaCache) -> None:
        for kind, held in other.artifacts.items():
            self.artifacts.setdefault(kind, {}).update(held)

    def keys(self) -> dict[str, list[str]]:
        return {kind: [key for key, _ in held] for kind, held in self.artifacts.items()}


def is_mega_cache(stream: BinaryIO) -> bool:
    stream.seek(_CRC_BYTES)
    return stream.read(len(_VERSION)) == _VERSION


def decode(data: bytes) -> MegaCache:
    stream = io.BytesIO(data)
    if not is_mega_cache(stream):
        raise BundleError("it is not a Mega-Cache file")
    if zlib.crc32(memoryview(data)[_CRC_BYTES:]).to_bytes(_CRC_BYTES) != data[:_CRC_BYTES]:
        raise BundleError("it is a Mega-Cache file that was cut short or altered")

    def take(size: int) -> bytes:
        if size > len(data) - stream.tell():
            raise ValueError
        return stream.read(size)

    def number() -> int:
        return int.from_bytes(take(8))

    def text() -> str:
        return base64.b64decode(take(number())).decode()

    found = MegaCache()
    try:
        while stream.tell() < len(data):
            kind = text()
            for _ in range(number()):
                key, content = text(), take(number())
                if (kind, key) == (_CARRIER_KIND, _CARRIER_KEY):
                    found.bundle = content
                else:
                    found.artifacts.setdefault(kind, {})[key, content] = None
    except ValueError:
        raise BundleError("it is a Mega-Cache file whose sections cannot be read") from None
    return found


def encode(cache: MegaCache) -> bytes:
    def sized(data: bytes) -> list[bytes]:
        return [len(data).to_bytes(8), data]

    sections = list(cache.artifacts.items())
    if cache.bundle:
        # Of two sections of one kind torch keeps the later, so it does not even see the bundle.
        carrier = {(_CARRIER_KEY, cache.bundle): None}
        sections = [(_CARRIER_KIND, carrier), *({_CARRIER_KIND: {}} | cache.artifacts).items()]
    parts = [_VERSION]
    for kind, held in sections:
        parts += [*sized(base64.b64encode(kind.encode())), len(held).to_bytes(8)]
        for key, content in held:
            parts += [*sized(base64.b64encode(key.encode())), *sized(content)]
    body = b"".join(parts)
    return zlib.crc32(body).to_bytes(_CRC_BYTES) + body
