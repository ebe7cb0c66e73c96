"""Collects which records this process has written or used."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Self

from preheat.bundle.schema import PROFILES, Keys, Use, grouped
from preheat.process import SharedState, State
from preheat.store.base import store_kind


class Recorder:
    """What was compiled, used, recorded or loaded while it was active, each thing once.

    ``with Recorder() as recorder:`` collects from every thread for the time of the block, in which it is the one
    that ``save()`` and ``to_bytes()`` use. Recorders further out go on collecting.
    """

    def __init__(self) -> None:
        # Each change is one operation on a set, so there is no lock for a thread to wait on or a fork to copy.
        self._seen: set[str] = set()
        self._saved: set[str] = set()
        # By lookup key. A profile's record is replaced every so often, for as long as the process runs.
        self._profiles: dict[str, str] = {}

    def _all(self) -> set[str]:
        return self._seen.union(self._profiles.copy().values())

    def __enter__(self) -> Self:
        _Recorders.get().active.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _Recorders.get().active.remove(self)

    def keys(self) -> Keys:
        """Returns the keys collected so far, by kind."""
        return grouped(_ArtifactNames.get().by_key.get(key) or (store_kind(key), key) for key in self._all())

    def has_new(self) -> bool:
        """Returns whether it holds anything neither saved nor loaded. Profiles do not count: any call changes them."""
        return not self._seen <= self._saved

    def clear(self) -> None:
        self._seen, self._saved, self._profiles = set(), set(), {}

    @contextlib.contextmanager
    def _saving(self) -> Iterator[set[str]]:
        """Yields the keys to save, and marks them saved afterwards. What another thread adds meanwhile stays new."""
        keys = self._all()
        yield keys
        self._saved |= keys & self._seen


class _Recorders(State):
    def __init__(self) -> None:
        # The first is that of the whole process.
        self.active = [Recorder()]


class _ArtifactNames(SharedState):
    """The kind and name of each user's artifact that this process has met, which its store key does not show."""

    def __init__(self) -> None:
        self.by_key: dict[str, tuple[str, str]] = {}


def note_name(key: str, kind_and_name: tuple[str, str]) -> None:
    _ArtifactNames.get().by_key[key] = kind_and_name


def recorder() -> Recorder:
    """Returns the recorder of the innermost ``with`` block, or else that of the whole process."""
    return _Recorders.get().active[-1]


def note(key: str) -> None:
    for each in tuple(_Recorders.get().active):
        if store_kind(key) == PROFILES:
            each._profiles[key.rpartition("/")[0]] = key
        elif store_kind(key) != Use.kind:
            each._seen.add(key)


def note_loaded(keys: Iterable[str]) -> None:
    kept = {key for key in keys if store_kind(key) != Use.kind}
    for each in tuple(_Recorders.get().active):
        each._saved |= kept
        each._seen |= kept
