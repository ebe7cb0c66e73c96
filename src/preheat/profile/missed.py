"""Calls that a serving machine has left to eager, in the store that it shares with a builder.

They are filed under the function and not the job, so that any script which calls that function can build them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import TypeVar

from preheat.entry import records
from preheat.entry.records import Record
from preheat.errors import StoreError
from preheat.profile.histogram import Shape, Signature
from preheat.store.base import Store
from preheat.store.cache import Cache
from preheat.store.objects import MISSED, Parcel, open_record, record_key

T = TypeVar("T")


class MissedCall(Record, frozen=True, kw_only=True):
    kind = MISSED
    # The call's dtypes, flags and modes. Only a call with the same ones can be resized into this one.
    manner: str
    tensors: dict[str, Shape]
    numbers: dict[str, int | float]

    @classmethod
    def of(cls, manner: str, signature: Signature) -> MissedCall:
        tensors = {source: value for source, value in signature if isinstance(value, Shape)}
        numbers = {source: value for source, value in signature if not isinstance(value, Shape)}
        return cls(manner=manner, tensors=tensors, numbers=numbers)

    @property
    def signature(self) -> Signature:
        return tuple(sorted([*self.tensors.items(), *self.numbers.items()], key=lambda pair: pair[0]))


def lookup_in(key: str) -> str:
    return key.split("/")[1]


def send(cache: Cache, lookup: str, call: MissedCall) -> None:
    data = records.encode(call)
    parcel = Parcel(record_key(call.kind, lookup, data), data, {}, {})
    if cache.remote is not None and not cache.remote.readonly:
        cache.remote.uploads.add(parcel)
    elif not cache.readonly:
        parcel.write(cache.local)


def _ask_each_store(cache: Cache, ask: Callable[[Store], T]) -> list[T]:
    answers: list[T | None] = []
    # A fault of the remote store is reported where it happens.
    with contextlib.suppress(OSError, StoreError):
        answers.append(ask(cache.local))
    with contextlib.suppress(StoreError):
        answers += cache.remote.read([ask]) if cache.remote else []
    return [each for each in answers if each is not None]


def listed(cache: Cache, lookup: str) -> list[str]:
    """Returns the keys of the calls that wait under a lookup key."""
    listings = _ask_each_store(cache, lambda store: store.list(f"{MissedCall.kind}/{lookup}"))
    return sorted({key for listing in listings for key in listing})


def read(cache: Cache, keys: Sequence[str]) -> dict[str, MissedCall]:
    """Returns the calls with these keys, less those that are gone or cannot be read."""
    calls = {}
    for key in keys:
        for data in _ask_each_store(cache, lambda store, key=key: store.get(key)):  # type: ignore[misc]
            with contextlib.suppress(StoreError):
                calls[key] = open_record(data, key, MissedCall)
    return calls
