"""Evicts what was used least recently, beside running readers and writers and without a lock.

A record goes before its blobs, so a reader that misses a blob can tell eviction from damage. Blobs are scanned before
records, and a writer touches its blobs after it has written its record: so either the scan sees the record, or the
blob is seen to have been touched, or the writer finds the blob gone and writes it again.
"""

from __future__ import annotations

import collections
import contextlib
import os
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from preheat.entry.records import Quarantine, Record
from preheat.errors import Damaged, NewerFormat, StoreError
from preheat.store import deadline
from preheat.store.base import Item, Store
from preheat.store.directory import LEASES, DirectoryStore
from preheat.store.objects import BLOBS, blob_key, is_record, open_record
from preheat.store.signing import SIGNATURES, signature_group

# An object that no record names, or a temporary file, may be part of a write in progress for this long.
GRACE_SECONDS = 600
# An automatic collection leaves room, so that the next is not due at the next write.
_AUTOMATIC_SHARE = 0.9


@dataclass(frozen=True)
class Collected:
    """What a collection removed. ``orphans`` are blobs and signatures that no record named to begin with."""

    records: int
    orphans: int
    freed_bytes: int
    remaining_bytes: int


class _Inventory:
    def __init__(self, store: Store) -> None:
        self.parts = {item.key: item for kind in (BLOBS, SIGNATURES) for item in store.scan(kind)}
        self.records = [item for item in store.scan() if is_record(item.key)]
        self.size = sum(item.size for item in (*self.parts.values(), *self.records))
        self.blobs: dict[str, set[str]] = {}
        self.has_newer = False
        for item in self.records:
            self.blobs[item.key] = set()
            try:
                record = open_record(store.get(item.key) or b"", item.key, Record)
                self.blobs[item.key].update(map(blob_key, record.blobs))
            except NewerFormat:
                self.has_newer = True
            except Damaged:
                pass
        signatures = collections.defaultdict(set)
        for key in self.parts:
            signatures[key.rpartition("/")[0]].add(key)
        self.needs = {key: blobs | signatures[signature_group(key)] for key, blobs in self.blobs.items()}

    def by_last_use(self) -> list[tuple[float, Item]]:
        """Returns the records that can be evicted, each with its time of last use, the oldest first.

        A hit marks the entry alone. The records of its graph, kernels and tuning count as being as recent as it is.
        """
        blob_use: dict[str, float] = collections.defaultdict(float)
        for item in self.records:
            for blob in self.blobs[item.key]:
                blob_use[blob] = max(blob_use[blob], item.last_used)

        def last_use(item: Item) -> float:
            about = self.blobs[item.key] or {blob_key(item.key.split("/")[1])}
            return max(item.last_used, min(blob_use[blob] for blob in about))

        # A quarantine record is tiny, and must outlast every copy of its program.
        evictable = [item for item in self.records if not item.key.startswith(f"{Quarantine.kind}/")]
        return sorted(((last_use(item), item) for item in evictable), key=lambda pair: (pair[0], pair[1].last_used))


def gc(store: Store, max_size: int | None = None, max_age: float | None = None, dry_run: bool = False) -> Collected:
    """Evicts records until none was last used over ``max_age`` seconds ago, and ``max_size`` bytes hold the rest."""
    folder = store if isinstance(store, DirectoryStore) and not dry_run else None
    mark = folder.usage_mark() if folder else 0
    held, now = _Inventory(store), time.time()
    users = collections.Counter(part for parts in held.needs.values() for part in parts)
    size = held.size

    def remove(item: Item) -> bool:
        nonlocal size
        if folder is not None:
            if not folder.delete_unused(item):
                return False
        elif not dry_run:
            store.delete(item.key)
        size -= item.size
        return True

    # What a record of a later release needs cannot be told, so any of these may be its own.
    unnamed = [] if held.has_newer else [item for key, item in held.parts.items() if not users[key]]
    orphans = sum(remove(item) for item in unnamed if now - item.last_used > GRACE_SECONDS)
    records = 0
    for last_use, item in held.by_last_use():
        if (max_size is None or size <= max_size) and (max_age is None or now - last_use <= max_age):
            break
        if remove(item):
            records += 1
            users.subtract(held.needs[item.key])
            for key in held.needs[item.key]:
                if not users[key] and key in held.parts:
                    remove(held.parts[key])
    if folder is not None:
        sweep(folder)
        folder.note_size(size, mark)
    return Collected(records, orphans, held.size - size, size)


def sweep(store: DirectoryStore) -> None:
    """Removes what killed writers have left, and the files of leases that are long over."""

    def remove_if_old(file: Path) -> None:
        with contextlib.suppress(OSError):
            if time.time() - file.stat().st_mtime > GRACE_SECONDS:
                file.unlink()
                file.parent.rmdir()

    for file in [*store.leftovers(), *store.root.glob(f"{LEASES}/*/*")]:
        remove_if_old(file)


class Trimmer:
    """Keeps a folder within a size, off the calling thread. Until it is past that size, this costs one small read."""

    def __init__(self, store: DirectoryStore) -> None:
        self._store = store
        self._pid = 0
        self._stuck_at = 0

    def _own_state(self) -> None:
        if self._pid != os.getpid():
            self._changed, self._running, self._pid = threading.Condition(), False, os.getpid()

    def _is_due(self, max_size: int) -> bool:
        size = self._store.estimated_size()
        return size is None or size > max(max_size, self._stuck_at / _AUTOMATIC_SHARE)

    def check(self, max_size: int) -> None:
        self._own_state()
        with self._changed:
            if self._running or not self._is_due(max_size):
                return
            self._running = True
        if deadline.start(lambda: self._trim(max_size), daemon=False) is None:
            self._trim(max_size)

    def _trim(self, max_size: int) -> None:
        again = True
        while again:
            try:
                left = gc(self._store, int(max_size * _AUTOMATIC_SHARE)).remaining_bytes
            except (OSError, StoreError):
                left = self._store.estimated_size() or 0
            # What cannot be evicted must not cost a scan at each write.
            self._stuck_at = left if left > max_size else 0
            with self._changed:
                again = self._running = self._store.estimated_size() is not None and self._is_due(max_size)
                self._changed.notify_all()

    def wait(self) -> None:
        self._own_state()
        with self._changed:
            self._changed.wait_for(lambda: not self._running)
