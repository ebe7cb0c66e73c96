"""``torch.compiler.save_cache_artifacts`` and ``load_cache_artifacts`` under ``install()``.

What is saved is a Mega-Cache file that plain torch loads, with a bundle inside it that plain torch passes over.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from preheat import process, settings
from preheat.bundle import container, exporter, importer, megacache
from preheat.bundle.errors import BundleError
from preheat.bundle.megacache import MegaCache
from preheat.bundle.schema import Keys
from preheat.compat import dynamo_if_loaded, patches
from preheat.errors import PreheatError
from preheat.notices import warn_once
from preheat.process import State


class _Loaded(State):
    """torch's artifacts that this process has loaded. torch saves only those that it used, and a hit uses none."""

    def __init__(self) -> None:
        self.cache = MegaCache()


@process.once
def _add_artifact_lists() -> None:
    """Adds the properties that torch would as it imports Dynamo and Inductor, which on a warm start it does not."""
    for kind, patch in patches.ARTIFACT_LISTS.items():
        patch.install(property(lambda self, kind=kind: self.artifacts[kind]))  # type: ignore[misc]


def _info(torch_keys: Mapping[str, list[str]], own_keys: Mapping[str, list[str]]) -> Any:
    _add_artifact_lists()
    info = patches.ARTIFACT_LISTS["inductor"].owner()
    info.artifacts.update(torch_keys)
    info.artifacts.update({f"preheat.{kind}": keys for kind, keys in own_keys.items()})
    return info


def save(stock: Callable[[], Any]) -> Any:
    if settings.current().disable:
        return stock()
    cache = MegaCache()
    own_keys: Keys = {}
    cache.update(_Loaded.get().cache)
    # Asking imports Dynamo. Without that, torch holds artifacts only if the program has recorded some of its own.
    if (dynamo_if_loaded.is_loaded() or dynamo_if_loaded.has_artifacts()) and (saved := stock()) is not None:
        try:
            cache.update(megacache.decode(saved[0]))
        except BundleError as error:
            warn_once("artifacts", f"save_cache_artifacts() holds torch's artifacts alone: {error}")
            return saved
    try:
        data, own_keys = exporter.to_bytes()
        cache.bundle = data if own_keys else b""
    except (OSError, PreheatError) as error:
        warn_once("artifacts", f"save_cache_artifacts() holds torch's artifacts alone: {error}")
    if not cache.artifacts and not cache.bundle:
        return None
    return megacache.encode(cache), _info(cache.keys(), own_keys)


def load(data: bytes, stock: Callable[[bytes], Any]) -> Any:
    """Loads torch's artifacts and preheat's. Like torch's function, it returns None for bytes that cannot be used."""
    if settings.current().disable:
        return stock(data)
    own_keys, torch_keys = {}, {}
    only_signed = bool(settings.current().trusted_keys)
    try:
        cache = MegaCache(bundle=data) if data[: len(container.MAGIC)] == container.MAGIC else megacache.decode(data)
    except (BundleError, TypeError) as error:
        warn_once("artifacts", f"load_cache_artifacts() loaded nothing: {error}")
        return None
    if cache.bundle:
        try:
            own_keys = importer.load(cache.bundle)
        except (OSError, PreheatError) as error:
            warn_once("artifacts", f"load_cache_artifacts() loaded none of preheat's artifacts: {error}")
    elif only_signed:
        warn_once("artifacts", "load_cache_artifacts() loaded nothing: it is not signed, and trusted_keys is set")
    # No signature covers torch's part.
    if cache.artifacts and not only_signed and (info := stock(megacache.encode(MegaCache(cache.artifacts)))):
        _Loaded.get().cache.update(cache)
        torch_keys = info.artifacts
    return _info(torch_keys, own_keys) if torch_keys or own_keys else None
