"""Opens the store that the ``remote`` setting names."""

from __future__ import annotations

import os
import re
from urllib.parse import unquote

from preheat.errors import StoreError
from preheat.settings import Settings
from preheat.store.base import Store
from preheat.store.directory import DirectoryStore

REDIS_SCHEMES = tuple(f"{scheme}{kind}" for kind in ("", "+cluster", "+sentinel") for scheme in ("redis", "rediss"))
CLOUD_SCHEMES = ("s3", "gs", "az")
_SERVER = r"([\w.-]+|\[[0-9a-fA-F:]+\])?(:\d{1,5})?"
_PLAIN_PLACE = re.compile(rf"{_SERVER}(/[\w ./~-]*)?")
_PLAIN_PLACES = re.compile(rf"{_SERVER}(,{_SERVER})*(/[\w./-]*)?")
# The clients' own timeouts cover a whole transfer.
_SECONDS_FOR_LARGE_OBJECTS = 120


def scheme_of(address: str) -> str:
    scheme, separator, _ = address.partition("://")
    return scheme.lower() if separator else "file"


def folder_of(address: str) -> str | None:
    if scheme_of(address) != "file":
        return None
    path = unquote(address.partition("://")[2]) if "://" in address else address
    return os.path.abspath(os.path.expanduser(path))


def shown(address: str) -> str:
    """Returns an address without its user, password and options, however badly they are escaped."""
    if os.path.isabs(address) and not re.search(r"[:=@?]", address):
        return address
    scheme = re.match(r"[A-Za-z0-9+]+://|", address)[0]  # type: ignore[index]
    secret, _, place = address.removeprefix(scheme).rpartition("@")
    place = re.split(r"[?#]", place)[0]
    is_plain = (_PLAIN_PLACES if "+" in scheme else _PLAIN_PLACE).fullmatch(place)
    return scheme + (place if "?" not in secret and is_plain else "...")


def open_store(
    address: str | os.PathLike[str], timeout: float = 30.0, trusted: bool = False, readonly: bool = False
) -> Store:
    """Returns the store at a folder, or at a redis, rediss, s3, gs or az URL. Nothing is sent until it is used.

    ``timeout`` is for each request. ``trusted`` accepts a folder that every user can write to. With ``readonly``,
    reading does not put off the expiry of what is read.
    """
    address = os.fspath(address)
    scheme = scheme_of(address)
    if (folder := folder_of(address)) is not None:
        if "://" not in address and re.match(r"[^/]*(:\d+(/\d*)?$|:.*@)|(rediss?(\+\w+)?|s3|gs|az):", address):
            raise StoreError("it looks like a URL without its start, such as redis://")
        if os.path.exists(folder) and not os.path.isdir(folder):
            raise StoreError("it is not a folder")
        return DirectoryStore(folder, trusted, shared=True)
    if scheme not in REDIS_SCHEMES + CLOUD_SCHEMES:
        raise StoreError(f"expected a folder, or a URL of {', '.join(REDIS_SCHEMES + CLOUD_SCHEMES)}")
    try:
        if scheme in REDIS_SCHEMES:
            from preheat.store.servers.redis import RedisStore

            return RedisStore(address, timeout, readonly)
        from preheat.store.servers.cloud import CloudStore
    except ImportError:
        extra = "redis" if scheme in REDIS_SCHEMES else "cloud"
        raise StoreError(f"its client is not installed: pip install 'preheat[{extra}]'") from None
    return CloudStore(address, timeout)


def open_for(wanted: Settings, address: str, timeout: float) -> Store:
    """Opens a store under these settings, for a caller that holds each request to ``timeout`` itself."""
    # Where signatures are required, it does not matter who can write.
    trusted = wanted.trust_dir or bool(wanted.trusted_keys)
    readonly = wanted.readonly or wanted.remote_readonly
    return open_store(address, timeout + _SECONDS_FOR_LARGE_OBJECTS, trusted, readonly)
