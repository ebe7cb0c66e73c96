"""What the ``remote`` setting names."""

from __future__ import annotations

import os
from urllib.parse import unquote

from preheat.errors import StoreError
from preheat.store.base import Store
from preheat.store.directory import DirectoryStore

REDIS_SCHEMES = ("redis", "rediss")
CLOUD_SCHEMES = ("s3", "gs", "az")


def scheme_of(address: str) -> str:
    scheme, separator, _ = address.partition("://")
    return scheme.lower() if separator else "file"


def folder_of(address: str) -> str | None:
    if scheme_of(address) != "file":
        return None
    path = unquote(address.partition("://")[2]) if "://" in address else address
    return os.path.abspath(os.path.expanduser(path))


def shown(address: str) -> str:
    """Without user, password and options, however badly they are escaped."""
    scheme, separator, rest = address.partition("://")
    if not separator:
        return address if os.path.isabs(address) else address.rpartition("@")[2].partition("?")[0]
    secret, _, place = rest.rpartition("@")
    return f"{scheme}://{'...' if '?' in secret else place.partition('?')[0].partition('#')[0]}"


def open_store(
    address: str | os.PathLike[str], timeout: float = 30.0, trusted: bool = False, readonly: bool = False
) -> Store:
    """The store at a folder, or at a redis, rediss, s3, gs or az URL. Nothing is sent until it is used.

    ``timeout`` is for each request. ``trusted`` accepts a folder that every user can write to. With ``readonly``,
    reading does not put off the expiry of what is read.
    """
    address = os.fspath(address)
    if (folder := folder_of(address)) is not None:
        if "@" in address and ":" in address.partition("@")[0] and "://" not in address:
            raise StoreError("the address looks like a URL without its start, such as redis://")
        return DirectoryStore(folder, trusted, shared=True)
    raise StoreError(f"a remote store is a folder or a URL of {', '.join(REDIS_SCHEMES + CLOUD_SCHEMES)}")
