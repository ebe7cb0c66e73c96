"""Stores in this process's memory."""

from __future__ import annotations

import time
from collections.abc import Iterator

from preheat.store.base import Item, Store, checked


class MemoryStore:
    def __init__(self) -> None:
        self._groups: dict[str, dict[str, tuple[bytes, float]]] = {}

    def _group_of(self, key: str) -> dict[str, tuple[bytes, float]]:
        return self._groups.setdefault(checked(key).rpartition("/")[0], {})

    def get(self, key: str) -> bytes | None:
        held = self._group_of(key).get(key)
        return None if held is None else held[0]

    def put(self, key: str, data: bytes) -> None:
        self._group_of(key)[key] = (bytes(data), time.time())

    def delete(self, key: str) -> None:
        self._group_of(key).pop(key, None)

    def list(self, group: str) -> list[str]:
        return sorted(self._group_of(f"{group}/x"))

    def scan(self, kind: str = "") -> Iterator[Item]:
        for group, held in sorted(self._groups.copy().items()):
            if not kind or group.startswith(f"{kind}/"):
                yield from (Item(key, len(data), used) for key, (data, used) in sorted(held.copy().items()))


class Overlay:
    """The local store, and in front of it what this process holds in memory."""

    def __init__(self, local: Store, readonly: bool) -> None:
        self.local = local
        self.readonly = readonly
        self.memory = MemoryStore()

    def get(self, key: str) -> bytes | None:
        held = self.memory.get(key)
        return self.local.get(key) if held is None else held

    def put(self, key: str, data: bytes) -> None:
        (self.memory if self.readonly else self.local).put(key, data)

    def delete(self, key: str) -> None:
        self.memory.delete(key)
        if not self.readonly:
            self.local.delete(key)

    def list(self, group: str) -> list[str]:
        # Memory first: another thread may be moving a record from there to the local store.
        return sorted({*self.memory.list(group), *self.local.list(group)})

    def scan(self, kind: str = "") -> Iterator[Item]:
        return iter({item.key: item for tier in (self.local, self.memory) for item in tier.scan(kind)}.values())
