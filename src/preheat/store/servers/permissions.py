"""Finds out what a remote store allows, by trying each kind of request that preheat makes."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from preheat.errors import StoreError
from preheat.store import fleet
from preheat.store.objects import blob_key
from preheat.store.transfer import Bounded

_LEASE_SECONDS = 2.0


def _fails(request: Callable[[], object]) -> str:
    try:
        request()
    except StoreError as error:
        return str(error)
    return ""


def _lease(store: Any) -> None:
    # A folder's leases are files, and an object store has none.
    if not hasattr(store, "lock"):
        return
    lock = store.lock(f"doctor-{os.urandom(8).hex()}", _LEASE_SECONDS)
    lock.claim()
    lock.renew()
    lock.pause(0.001)
    lock.release(clean=True)


def refusals(store: Bounded, readonly: bool) -> dict[str, str]:
    """Returns the error of each of "read", "write", "delete" and "lease" that fails."""
    # A record from the year 1970 in a fleet's journal: if it cannot be deleted, no reader minds it.
    key, data = fleet.stored_form(fleet.Activity(run="doctor", host="", job="", time=0, counts={}, events=[]))
    errors = {"read": _fails(lambda: store.get(blob_key("0" * 64)))}
    if not readonly:
        errors["write"] = _fails(lambda: store.put(key, data))
    if not readonly and not errors["write"]:
        errors["delete"] = _fails(lambda: store.delete(key))
        errors["lease"] = _fails(lambda: store.run(_lease))
    return {request: error for request, error in errors.items() if error}
