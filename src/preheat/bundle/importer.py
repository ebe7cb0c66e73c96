"""Puts bundles into the store that the settings name."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Sequence
from typing import BinaryIO

from preheat import settings
from preheat.bundle import artifacts, megacache, recorders, registry, unpacker
from preheat.bundle.container import Reader
from preheat.bundle.errors import BundleError
from preheat.bundle.exporter import verifier
from preheat.bundle.megacache import MegaCache
from preheat.bundle.schema import Artifact, Keys, Outline, grouped, keys_of, kind_and_name
from preheat.bundle.unpacker import Checked, Source
from preheat.compat.stock import stock_load_cache_artifacts
from preheat.errors import Damaged
from preheat.host import stores
from preheat.store.base import store_kind
from preheat.store.objects import blob_key, open_record


def _checked(stream: BinaryIO) -> Checked:
    reader = Reader(stream)
    if (trusted := verifier()) is not None:
        unpacker.require_signature(reader, trusted)
    return unpacker.check(reader, settings.current().max_size)


def _mega_cache(stream: BinaryIO, allowed: bool) -> MegaCache:
    if not allowed:
        raise BundleError("it is a Mega-Cache file, whose pickles can run any code; if you trust it, use --mega-cache")
    if settings.current().trusted_keys:
        raise BundleError("a Mega-Cache file cannot be signed, and trusted_keys is set")
    stream.seek(0)
    return megacache.decode(stream.read())


def _user_artifacts(bundle: Checked) -> list[Artifact]:
    by_kind: dict[str, list[tuple[str, Artifact]]] = {}
    for key in bundle.records:
        if store_kind(key) == Artifact.kind:
            try:
                artifact = open_record(bundle.reader.content(key), key, Artifact)
            except Damaged as fault:
                raise BundleError(f"it was altered: an artifact cannot be read: {fault}") from None
            by_kind.setdefault(registry.user_kind(artifact.of_kind).name, []).append((key, artifact))
    return [artifact for held in by_kind.values() for _, artifact in artifacts.latest(held).values()]


def _give_to_torch(cache: MegaCache) -> None:
    importlib.import_module("torch")
    try:
        info = stock_load_cache_artifacts()(megacache.encode(MegaCache(cache.artifacts)))
    except Exception as error:
        raise BundleError(f"torch could not load the Mega-Cache file: {error!r}") from error
    if info is None:
        raise BundleError("torch could not read the Mega-Cache file; it may be from another version of torch")


def load_all(sources: Sequence[Source], mega_cache: bool, for_this_process: bool) -> Keys:
    """Puts bundles into the store, and returns their keys by kind. Nothing is written until all are checked."""
    cache = artifacts.usable_cache()
    if not for_this_process and artifacts.is_read_only(cache):
        raise BundleError(f"cannot import: the store at {stores.folder()} is read-only")
    bundles, for_torch, to_restore = [], MegaCache(), []
    with contextlib.ExitStack() as stack:
        for source in sources:
            stream = stack.enter_context(unpacker.opened(source))
            with unpacker.refusing(source):
                if megacache.is_mega_cache(stream):
                    for_torch.update(found := _mega_cache(stream, mega_cache))
                    if not found.bundle:
                        continue
                    stream = stack.enter_context(unpacker.opened(found.bundle))
                bundles.append(bundle := _checked(stream))
                to_restore += [(bundle, each) for each in _user_artifacts(bundle)] if for_this_process else []
        with unpacker.unpacked(bundles, artifacts.store_for_this_process(cache)):
            if for_torch.artifacts:
                _give_to_torch(for_torch)
            for bundle, each in to_restore:
                registry.user_kind(each.of_kind).restore(each.name, bundle.reader.content(blob_key(each.blobs[0])))
    records = {key: outline for bundle in bundles for key, outline in bundle.records.items()}
    if for_this_process:
        _note_loaded(records)
    torch_keys = [(f"torch.{kind}", key) for kind, keys in for_torch.keys().items() for key in keys]
    return keys_of(records) | grouped(torch_keys)


def _note_loaded(records: dict[str, Outline]) -> None:
    for key, outline in records.items():
        if store_kind(key) == Artifact.kind:
            recorders.note_name(key, kind_and_name(key, outline))
    recorders.note_loaded(records)


def load(source: Source, *, mega_cache: bool = False) -> Keys:
    """Puts a bundle, given by its path or as bytes, into the store: all of it, or nothing. Returns its keys by kind.

    Over a read-only store it is held in memory. ``mega_cache`` accepts torch's own files too, which are pickles.
    """
    return load_all([source], mega_cache, for_this_process=True)
