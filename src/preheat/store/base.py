"""What every store can do."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

from preheat.errors import StoreError

_KEY = re.compile(r"[a-z][a-z0-9_]*/[A-Za-z0-9_-]{1,100}/[A-Za-z0-9_-]{1,100}")
# Chooses, among the keys of a listing, those that are worth reading.
Pick = Callable[[Sequence[str]], Sequence[str]]


class Item(NamedTuple):
    key: str
    size: int
    last_used: float


class Store(Protocol):
    """Bytes by key. Keys have three parts, ``kind/group/name``. A failure is an ``OSError`` or a ``StoreError``."""

    def get(self, key: str) -> bytes | None: ...

    def put(self, key: str, data: bytes) -> None:
        """Stores an object. Readers see all of ``data`` or none of it."""

    def delete(self, key: str) -> None: ...

    def list(self, group: str) -> list[str]:
        """Returns the keys under ``kind/group``. Its cost does not depend on what else is stored."""

    def scan(self, kind: str = "") -> Iterator[Item]:
        """Yields everything, or everything of one kind. It is never used for a lookup."""


def is_key(key: str) -> bool:
    return _KEY.fullmatch(key) is not None


def store_kind(key: str) -> str:
    """Returns the first part of a key, such as "entries"."""
    return key.partition("/")[0]


def checked(key: str) -> str:
    if not is_key(key):
        raise StoreError(f"{key!r} is not a store key")
    return key


def touch(store: Store, key: str) -> bool:
    """Marks an object as used now, in a store that keeps track. Returns False if it has to be put again to be safe."""
    return not hasattr(store, "touch") or bool(store.touch(key))
