"""Stores: bytes by key, and the work that can be done on them. Nothing here imports torch or runs stored code."""

from __future__ import annotations

from typing import TYPE_CHECKING

from preheat import lazy

if TYPE_CHECKING:
    from preheat.errors import RemoteFault, SigningError, StoreError
    from preheat.store.address import open_store
    from preheat.store.base import Item, Store
    from preheat.store.directory import DirectoryStore
    from preheat.store.eviction import Collected, gc
    from preheat.store.memory import MemoryStore
    from preheat.store.signing import Signer, Verifier
    from preheat.store.transfer import Copied, copy

__all__ = [
    "Collected",
    "Copied",
    "DirectoryStore",
    "Item",
    "MemoryStore",
    "RemoteFault",
    "Signer",
    "SigningError",
    "Store",
    "StoreError",
    "Verifier",
    "copy",
    "gc",
    "open_store",
]

# Imported when first asked for, since a warm start passes through this package.
_HOMES = {
    "preheat.errors": ("RemoteFault", "SigningError", "StoreError"),
    "preheat.store.address": ("open_store",),
    "preheat.store.base": ("Item", "Store"),
    "preheat.store.directory": ("DirectoryStore",),
    "preheat.store.eviction": ("Collected", "gc"),
    "preheat.store.memory": ("MemoryStore",),
    "preheat.store.signing": ("Signer", "Verifier"),
    "preheat.store.transfer": ("Copied", "copy"),
}
__getattr__, __dir__ = lazy.exports(__name__, _HOMES)
