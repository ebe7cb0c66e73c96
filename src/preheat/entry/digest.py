"""The two kinds of digest."""

from __future__ import annotations

import hashlib
import marshal
from typing import NewType

# Names stored bytes, and is checked against them on every read.
ContentDigest = NewType("ContentDigest", str)
# Stands for the inputs that led to a result. It says where to look; nothing can be checked against it.
InputDigest = NewType("InputDigest", str)


def of_content(data: bytes) -> ContentDigest:
    return ContentDigest(hashlib.sha256(data).hexdigest())


def of_inputs(*parts: object) -> InputDigest:
    """Digest of strings, numbers, bytes, None, and lists, tuples and dicts of them. Order counts."""
    # Version 2 has no back-references, which would depend on which equal objects happen to be shared.
    return InputDigest(hashlib.sha256(marshal.dumps(parts, 2)).hexdigest()[:32])  # type: ignore[arg-type]
