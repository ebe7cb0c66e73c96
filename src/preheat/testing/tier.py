"""A store in memory that counts what is asked of it, and misbehaves on request."""

from __future__ import annotations

import builtins
import collections
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Self

from preheat.store.base import Item, store_kind
from preheat.store.memory import MemoryStore

_OPERATIONS = ("get", "put", "list", "delete", "scan")


@dataclass(frozen=True)
class Counts:
    """The requests to a tier. A hit is an object that was read. A miss is an absent object, or an empty listing."""

    puts: int = 0
    hits: int = 0
    misses: int = 0

    def __add__(self, other: Counts) -> Counts:
        if not isinstance(other, Counts):
            return NotImplemented
        return Counts(self.puts + other.puts, self.hits + other.hits, self.misses + other.misses)

    def __radd__(self, other: int) -> Counts:
        """Lets ``sum()``, which starts from 0, add counts."""
        return self if other == 0 else NotImplemented

    def __str__(self) -> str:
        return f"puts: {self.puts}, hits: {self.hits}, misses: {self.misses}"


class Fault:
    """An injected fault. It is in force from when it is made, until ``remove()`` or the end of its ``with`` block."""

    def __init__(
        self, effect: Callable[[bytes | None], bytes | None], on: str | Iterable[str], kind: str, times: int | None
    ) -> None:
        self._operations = {on} if isinstance(on, str) else set(on)
        if unknown := sorted(self._operations.difference(_OPERATIONS)):
            raise ValueError(f"a store has no operation {unknown[0]!r}; it has {', '.join(_OPERATIONS)}")
        self._effect = effect
        self._kind = kind
        self._times = times
        self.fired = 0

    def _claim(self, operation: str, kind: str) -> bool:
        applies = operation in self._operations and self._kind in ("", kind) and self.fired != self._times
        self.fired += applies
        return applies

    def remove(self) -> None:
        self._operations = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


class Tier:
    """Stands in for one store. It may be used from any thread."""

    def __init__(self, name: str = "store") -> None:
        self.name = name
        self._store = MemoryStore()
        self._lock = threading.Lock()
        self._counts: dict[str, Counts] = collections.defaultdict(Counts)
        self._faults: builtins.list[Fault] = []
        # torch's keys are no store keys. They are kept under a digest, and shown as they were.
        self._shown_as: dict[str, str] = {}

    def counts(self, kind: str = "") -> Counts:
        """Returns the counts of one kind, such as "entries", or of all together."""
        with self._lock:
            return sum((counts for each, counts in self._counts.items() if kind in ("", each)), Counts())

    def keys(self, kind: str = "") -> builtins.list[str]:
        """Returns the stored keys. Looking is not counted, and meets no fault."""
        return sorted(self._shown_as.get(item.key, item.key) for item in self._store.scan(kind))

    def reset(self) -> None:
        """Sets the counts to 0, and keeps what is stored."""
        with self._lock:
            self._counts.clear()

    def clear(self) -> None:
        """Sets the counts to 0, and drops what is stored."""
        self._store = MemoryStore()
        self.reset()

    def report(self) -> str:
        with self._lock:
            counted = set(self._counts)
        lines = [f"{self.name}: {self.counts()}"]
        for kind in sorted(counted | {store_kind(item.key) for item in self._store.scan()}):
            lines += [f"  {kind}: {self.counts(kind)}", *(f"    {key}" for key in self.keys(kind))]
        return "\n".join(lines)

    def __str__(self) -> str:
        return self.report()

    def fail(
        self,
        error: Exception | None = None,
        *,
        on: str | Iterable[str] = _OPERATIONS,
        kind: str = "",
        times: int | None = None,
    ) -> Fault:
        """Raises ``error``, by default an ``OSError``, in place of those operations on that kind, so many times."""

        def effect(data: bytes | None) -> None:
            raise OSError(f"a fault was injected into the {self.name} tier") if error is None else error

        return self._inject(Fault(effect, on, kind, times))

    def delay(
        self, seconds: float, *, on: str | Iterable[str] = _OPERATIONS, kind: str = "", times: int | None = None
    ) -> Fault:
        if not seconds >= 0:
            raise ValueError(f"a delay cannot be {seconds} seconds")

        def effect(data: bytes | None) -> bytes | None:
            time.sleep(seconds)
            return data

        return self._inject(Fault(effect, on, kind, times))

    def corrupt(self, *, kind: str = "", times: int | None = None) -> Fault:
        """Answers reads with the first half of the bytes. What is stored stays whole."""
        return self._inject(Fault(lambda data: data and data[: len(data) // 2], "get", kind, times))

    def _inject(self, fault: Fault) -> Fault:
        with self._lock:
            self._faults.append(fault)
        return fault

    def _meet_faults(self, operation: str, key: str, data: bytes | None = None) -> bytes | None:
        with self._lock:
            claimed = [fault for fault in self._faults if fault._claim(operation, store_kind(key))]
        for fault in claimed:
            data = fault._effect(data)
        return data

    def _count(self, key: str, counts: Counts) -> None:
        with self._lock:
            self._counts[store_kind(key)] += counts

    # The store's own interface.

    def get(self, key: str) -> bytes | None:
        data = self._meet_faults("get", key, self._store.get(key))
        self._count(key, Counts(misses=1) if data is None else Counts(hits=1))
        return data

    def put(self, key: str, data: bytes) -> None:
        self._meet_faults("put", key)
        self._store.put(key, data)
        self._count(key, Counts(puts=1))

    def delete(self, key: str) -> None:
        self._meet_faults("delete", key)
        self._store.delete(key)

    def list(self, group: str) -> builtins.list[str]:
        self._meet_faults("list", group)
        keys = self._store.list(group)
        if not keys:
            self._count(group, Counts(misses=1))
        return keys

    def scan(self, kind: str = "") -> Iterator[Item]:
        self._meet_faults("scan", kind)
        return self._store.scan(kind)
