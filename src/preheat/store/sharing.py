"""Chooses where a lease is taken: as far out as its result will be shared."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from preheat.store.directory import DirectoryStore
from preheat.store.file_lock import FileLock
from preheat.store.lease import EXPIRY_SECONDS, Lease, Lock

if TYPE_CHECKING:
    from preheat.store.remote import Remote


def _shared_lock(remote: Remote, name: str, expiry: float) -> Lock | None:
    # A store that cannot be opened is reported by the first lookup.
    with contextlib.suppress(Exception):
        if remote.accepts_writes():
            store: Any = remote.store()
            if isinstance(store, DirectoryStore):
                return FileLock(store, name, expiry)
            if hasattr(store, "lock"):
                lock: Lock = store.lock(name, expiry)
                return lock
    return None


def lease(
    name: str, local: DirectoryStore | None, remote: Remote | None, wait: float, expiry: float = EXPIRY_SECONDS
) -> Lease:
    """``local`` is None if it cannot be written."""
    if remote is not None and (lock := _shared_lock(remote, name, expiry)) is not None:

        def call(step: Callable[[], Any], longer: float) -> Any:
            return remote.request([lambda store: step()], remote.leasing, longer)[0]

        return Lease(name, lock, wait, expiry, call, lambda: remote.uploads.finish())
    return Lease(name, None if local is None else FileLock(local, name, expiry), wait, expiry)
