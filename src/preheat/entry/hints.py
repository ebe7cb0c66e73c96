"""The first bits of an entry's name say which calls it is likely to fit, so that a listing alone can pick it out.

The name is the SHA-256 of the record, and the record's last field is a number that is counted up until those bits come
out right. So the hint needs no index that could be lost, and every store and bundle carries it. It only orders the
work: an entry with another hint is still found, after these.
"""

from __future__ import annotations

import hashlib
import itertools
import zlib
from typing import NamedTuple

import msgspec

from preheat.entry import records
from preheat.entry.records import Entry

_KIND_BITS = 8
_SIZES_BITS = 6
_NONCE_BYTES = 4


class Hint(NamedTuple):
    # Of all that a dynamic entry still tells apart.
    kind: int
    # Of the sizes and numbers among the arguments. It is 0 for a dynamic entry, and for no other.
    sizes: int

    @classmethod
    def of(cls, kind: object, sizes: object) -> Hint:
        sums = [zlib.crc32(repr(each).encode(errors="replace")) for each in (kind, sizes)]
        return cls(sums[0] % 2**_KIND_BITS, 1 + sums[1] % (2**_SIZES_BITS - 1))

    @classmethod
    def in_name(cls, key: str) -> Hint:
        try:
            return cls._in_digest(bytes.fromhex(key.rpartition("/")[2][:4]))
        except (ValueError, IndexError):
            return cls(-1, -1)

    @classmethod
    def _in_digest(cls, digest: bytes) -> Hint:
        return cls(digest[0], digest[1] % 2**_SIZES_BITS)


def hinted(entry: Entry, hint: Hint) -> Entry:
    """Returns the entry with a number that gives its name the hint. Finding one takes about 10 ms."""
    kind, sizes = hint.kind, 0 if entry.dynamic_dims else hint.sizes
    start = hashlib.sha256(records.encode(msgspec.structs.replace(entry, nonce=bytes(_NONCE_BYTES)))[:-_NONCE_BYTES])
    for number in itertools.count():
        (attempt := start.copy()).update(nonce := number.to_bytes(_NONCE_BYTES))
        if (digest := attempt.digest())[0] == kind and Hint._in_digest(digest).sizes == sizes:
            break
    return msgspec.structs.replace(entry, nonce=nonce)
