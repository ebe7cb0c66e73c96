"""Artifacts of the kinds that users register. They are records in the store, and travel as any other does."""

from __future__ import annotations

import time
from collections.abc import Iterable

import msgspec

from preheat import process
from preheat.bundle import recorders, registry, usage
from preheat.bundle.errors import KindError
from preheat.bundle.schema import Artifact
from preheat.entry import records
from preheat.entry.digest import of_content, of_inputs
from preheat.errors import StoreError
from preheat.host import stores
from preheat.store.base import Store
from preheat.store.cache import Cache
from preheat.store.directory import DirectoryStore, is_writable
from preheat.store.memory import Overlay
from preheat.store.objects import Parcel, blob_key, pack_blob, record_key, whole_blob


def usable_cache() -> Cache:
    usage.start()
    if (cache := stores.current()) is None:
        # This raises the reason.
        stores.local()
        raise StoreError(f"the store at {stores.folder()} cannot be used")
    return cache


def is_read_only(cache: Cache) -> bool:
    return cache.readonly or (isinstance(cache.local, DirectoryStore) and not is_writable(cache.local.root))


def store_for_this_process(cache: Cache) -> Store:
    """Returns the local store or, where that cannot be written, memory in front of it."""
    if not is_read_only(cache):
        return cache.local
    if not isinstance(cache.store, Overlay):
        cache.store = Overlay(cache.local, readonly=True)
    return cache.store.memory


def latest(artifacts: Iterable[tuple[str, Artifact]]) -> dict[str, tuple[str, Artifact]]:
    """Returns the store key and record of the latest revision of each name."""
    ranked = sorted(artifacts, key=lambda pair: (pair[1].name, pair[1].revision, pair[0]))
    return {artifact.name: (key, artifact) for key, artifact in ranked if len(artifact.blobs) == 1}


def _stored(cache: Cache, kind: str) -> dict[str, tuple[str, Artifact]]:
    listing = cache.find(Artifact, of_inputs(kind))
    for fault in listing.faults:
        stores.report_fault(fault)
    return latest(listing.records.items())


def _note(key: str, artifact: Artifact) -> None:
    recorders.note_name(key, (artifact.of_kind, artifact.name))
    process.note_use(key)


def record(kind: str, key: str, content: object) -> None:
    """Keeps ``content`` under ``key``, in place of any before it. It goes into the next bundle that is saved."""
    chosen = registry.user_kind(kind)
    if not isinstance(key, str):
        raise KindError(f"the key of an artifact must be a string, not {type(key).__name__}")
    data, cache = chosen.encoded(content), usable_cache()
    digest = of_content(data)
    name, held = _stored(cache, kind).get(key, ("", None))
    if held is not None and held.blobs == [digest] and whole_blob(cache.store, digest) is not None:
        return _note(name, held)
    artifact = Artifact(blobs=[digest], of_kind=kind, name=key, revision=time.time_ns())
    if held is not None and held.revision >= artifact.revision:
        artifact = msgspec.structs.replace(artifact, revision=held.revision + 1)
    if is_read_only(cache):
        encoded = records.encode(artifact)
        name = record_key(Artifact.kind, of_inputs(kind), encoded)
        Parcel(name, encoded, {blob_key(digest): pack_blob(data)}, {}).write(store_for_this_process(cache))
    else:
        name = cache.publish(of_inputs(kind), artifact, {digest: data})
    return _note(name, artifact)


def restore(kind: str) -> list[str]:
    """Hands each stored artifact of a kind to its ``restore`` function, and returns their keys.

    ``load()`` does this for what it brings. This is for what ``preheat import`` or an earlier run has left.
    """
    chosen, cache, restored = registry.user_kind(kind), usable_cache(), []
    cache.fetch(Artifact, of_inputs(kind))
    for name, (key, artifact) in _stored(cache, kind).items():
        try:
            data = cache.blob(artifact.blobs[0])
        except StoreError as fault:
            stores.report_fault(fault)
            continue
        chosen.restore(name, data)
        _note(key, artifact)
        restored.append(name)
    return restored
