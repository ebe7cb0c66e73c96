"""Chooses where a lease is taken: in the remote store if the result will be uploaded, and else in the local one."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from preheat.errors import RemoteFault
from preheat.store.directory import DirectoryStore
from preheat.store.leases.file_lock import FileLock
from preheat.store.leases.lease import EXPIRY_SECONDS, Lease, Lock

if TYPE_CHECKING:
    from preheat.store.remote import Remote


def _shared_lock(remote: Remote, name: str, expiry: float) -> Lock | None:
    try:
        store = remote.store() if remote.accepts_writes() else None
    except RemoteFault:
        return None
    if store is None or remote.readonly:
        return None
    if isinstance(store, DirectoryStore):
        return FileLock(store, name, expiry)
    return store.lock(name, expiry) if hasattr(store, "lock") else None


def lease(
    name: str, local: DirectoryStore | None, remote: Remote | None, wait: float, expiry: float = EXPIRY_SECONDS
) -> Lease:
    """Returns a lease in the widest store that can hold it. ``local`` is None if it cannot be written."""
    if remote is not None and (lock := _shared_lock(remote, name, expiry)) is not None:

        def call(step: Callable[[], Any], longer: float) -> Any:
            return remote.request([lambda store: step()], remote.leasing, longer)[0]

        return Lease(name, lock, wait, expiry, call, lambda: remote.uploads.finish())
    return Lease(name, None if local is None else FileLock(local, name, expiry), wait, expiry)
