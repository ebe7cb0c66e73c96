"""The records that bundles add to a store, and the fields by which they read all others."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import msgspec

from preheat.entry.digest import ContentDigest
from preheat.entry.records import KINDS, Record
from preheat.entry.target import Target
from preheat.errors import Damaged, NewerRules
from preheat.store.base import store_kind
from preheat.store.objects import open_record

# Keys by artifact kind: the store's keys for a built-in kind, and the user's own for a registered one.
Keys = dict[str, list[str]]

PROFILES = "profiles"


class Artifact(Record, frozen=True, kw_only=True):
    """Something of a kind that a user registered, as its only blob. The lookup key is a digest of the kind's name."""

    kind = "artifacts"
    of_kind: str
    name: str
    # Of several with one name, the highest counts. It is the time in nanoseconds, unless the clock went back.
    revision: int


class Use(Record, frozen=True, kw_only=True):
    """Says that a job has used a record. The lookup key is a digest of the job's name."""

    kind = "jobs"
    job: str
    used: str


class Outline(Record, frozen=True, kw_only=True):
    """The fields that bundles read from a record of any kind, known or not."""

    target: Target | None = None
    program: ContentDigest | None = None
    recorder: int = 1
    requires: list[str] = msgspec.field(default_factory=list)
    replaces: str = ""
    name: str = ""
    job: str | None = None
    of_kind: str = ""
    ambient: dict[str, str] = msgspec.field(default_factory=dict)


def outline_of(stored: bytes, key: str) -> Outline:
    try:
        return open_record(stored, key, Outline)
    except (Damaged, NewerRules):
        if store_kind(key) in (*KINDS, Artifact.kind, Use.kind):
            raise
        # Another kind may use these names for other things.
        return Outline(blobs=open_record(stored, key, Record).blobs)


def kind_and_name(key: str, outline: Outline) -> tuple[str, str]:
    return (outline.of_kind, outline.name) if store_kind(key) == Artifact.kind else (store_kind(key), key)


def grouped(pairs: Iterable[tuple[str, str]]) -> Keys:
    keys: Keys = {}
    for kind, name in sorted(set(pairs)):
        if kind != Use.kind:
            keys.setdefault(kind, []).append(name)
    return keys


def keys_of(outlines: Mapping[str, Outline]) -> Keys:
    return grouped(kind_and_name(key, outline) for key, outline in outlines.items())
