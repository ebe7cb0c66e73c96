"""Copies one store into another. It checks every digest, and runs nothing."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from preheat.entry.digest import of_content
from preheat.entry.records import Quarantine, Record
from preheat.errors import Damaged, NewerFormat, RemoteFault
from preheat.store import deadline
from preheat.store.base import Item, Store, touch
from preheat.store.directory import DirectoryStore
from preheat.store.objects import blob_key, digest_in, is_portable, open_record, whole_blob
from preheat.store.remote import as_fault
from preheat.store.signing import SIGNATURES, Signer, Verifier, is_signature, needs_signature, signature_group
from preheat.store.uploads import SLOWEST_BYTES_PER_SECOND

T = TypeVar("T")
_THREADS = 8
_PAGE = 1000


@dataclass(frozen=True)
class Copied:
    """What a copy did, in records.

    Those that are ``damaged``, ``untrusted`` or of a ``newer`` release are left behind.
    """

    copied: int = 0
    present: int = 0
    damaged: int = 0
    untrusted: int = 0
    newer: int = 0
    copied_bytes: int = 0


class Bounded:
    """A store each of whose requests has a deadline, and whose failures say which store it was."""

    def __init__(self, store: Store, name: str, timeout: float) -> None:
        self._store = store
        self._name = name
        self._timeout = timeout
        self._sizes: dict[str, int] = {}

    def _call(self, request: Callable[[], T], size: int = 0) -> T:
        try:
            return deadline.within(request, self._timeout + size / SLOWEST_BYTES_PER_SECOND)
        except Exception as error:
            fault = as_fault(error, self._timeout)
            raise RemoteFault(fault.cause, f"{self._name} {fault}") from None

    def run(self, job: Callable[[Store], T]) -> T:
        """Runs a job on the store itself, under one deadline."""
        return self._call(lambda: job(self._store))

    def get(self, key: str) -> bytes | None:
        return self._call(lambda: self._store.get(key), self._sizes.get(key, 0))

    def put(self, key: str, data: bytes) -> None:
        self._call(lambda: self._store.put(key, data), len(data))

    def delete(self, key: str) -> None:
        self._call(lambda: self._store.delete(key))

    def list(self, group: str) -> list[str]:
        return self._call(lambda: self._store.list(group))

    def scan(self, kind: str = "") -> Iterator[Item]:
        items = self._call(lambda: self._store.scan(kind))
        while page := self._call(lambda: tuple(itertools.islice(items, _PAGE))):
            self._sizes.update((item.key, item.size) for item in page)
            yield from page


class _Transfer:
    def __init__(self, source: Store, destination: Store, signer: Signer | None, verifier: Verifier | None) -> None:
        self._source, self._destination = source, destination
        self._signer, self._verifier = signer, verifier
        self._to_folder = isinstance(destination, DirectoryStore)
        self._there = {item.key for item in destination.scan()}
        self._listed = functools.cache(lambda group: frozenset(destination.list(group)))
        self._sent: set[str] = set()
        self._signatures = collections.defaultdict(list)
        keys = [item.key for item in source.scan()]
        # Marks of quarantine go first: a copy that is cut short must not deliver a wrong program without its mark.
        marks = [key for key in keys if key.startswith(f"{Quarantine.kind}/")]
        self.stages = [marks, sorted(set(filter(is_portable, keys)).difference(marks))]
        for key in keys:
            if key.startswith(f"{SIGNATURES}/"):
                self._signatures[key.rpartition("/")[0]].append(key)

    def record(self, key: str) -> tuple[str, int]:
        """Copies one record. Returns the field of ``Copied`` that counts it, and the bytes that were written."""
        data = self._destination.get(key) if key in self._there and self._to_folder else None
        if data is not None and of_content(data) != digest_in(key):
            self._there.discard(key)
            data = None
        if key in self._there and not self._to_folder and key not in self._listed(key.rpartition("/")[0]):
            # Redis evicts a group's set of names apart from its records. No lookup finds them until they are put again.
            self._there.discard(key)
        is_there = key in self._there
        try:
            data = data or self._source.get(key) or b""
            blobs = set(map(blob_key, open_record(data, key, Record).blobs))
            if self._verifier is not None and not self._verifier.trusts(self._source, key):
                return "untrusted", 0
            size = sum(self._blob(blob) for blob in sorted(blobs) if not (is_there and blob in self._there))
        except NewerFormat:
            return "newer", 0
        except Damaged:
            return "damaged", 0
        objects = {name: self._source.get(name) for name in self._signatures.get(signature_group(key), ())}
        objects = {name: stored for name, stored in objects.items() if is_signature(stored or b"")}
        objects |= dict([self._signer.sign_record(key)]) if self._signer and needs_signature(key) else {}
        # The record last: a reader must never see one whose blobs or signature are missing.
        for name, stored in (*objects.items(), (key, data)):
            if stored is not None and (
                name not in self._there or (name != key and self._destination.get(name) != stored)
            ):
                self._destination.put(name, stored)
                size += len(stored)
        for blob in blobs if size else ():
            if not touch(self._destination, blob) and (stored := self._source.get(blob)) is not None:
                self._destination.put(blob, stored)
        return "copied" if size else "present", size

    def _blob(self, key: str) -> int:
        # Anywhere but in a folder, a blob that is there may be about to expire, so a new record sends it again.
        if key in self._sent or (self._to_folder and whole_blob(self._destination, digest_in(key)) is not None):
            return 0
        if (stored := whole_blob(self._source, digest_in(key))) is None:
            raise Damaged(f"blob {digest_in(key)[:12]} is missing or damaged")
        self._destination.put(key, stored)
        is_first = key not in self._sent
        self._sent.add(key)
        return len(stored) * is_first


def copy(
    source: Store,
    destination: Store,
    *,
    signer: Signer | None = None,
    verifier: Verifier | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Copied:
    """Gives ``destination`` each record that it lacks, with its blobs and signatures. Stopping it loses nothing.

    ``signer`` adds its signature to each. With ``verifier``, code that it does not trust is left behind.
    ``progress`` is given the number of records done, and their total.
    """
    transfer = _Transfer(source, destination, signer, verifier)
    counts: collections.Counter[str] = collections.Counter()
    pool = ThreadPoolExecutor(_THREADS)
    try:
        results = itertools.chain.from_iterable(pool.map(transfer.record, stage) for stage in transfer.stages)
        for done, (outcome, size) in enumerate(results, 1):
            counts.update({outcome: 1, "copied_bytes": size})
            if progress is not None:
                progress(done, sum(map(len, transfer.stages)))
    finally:
        pool.shutdown(cancel_futures=True)
    return Copied(**counts)
