"""The cache that the settings call for, and the one place where its faults become warnings."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from preheat import settings
from preheat.errors import Damaged, NewerFormat, StoreError
from preheat.notices import warn_once
from preheat.settings import Settings
from preheat.store import journal
from preheat.store.cache import Cache
from preheat.store.directory import DirectoryStore, default_folder

_opened: tuple[Settings, Cache | None] | None = None


def folder() -> Path:
    return settings.current().dir or default_folder()


def local() -> DirectoryStore:
    return DirectoryStore(folder(), settings.current().trust_dir)


def is_writable(path: Path) -> bool:
    nearest = next(each for each in (path, *path.parents) if os.path.exists(each))
    return os.access(nearest, os.W_OK)


def current() -> Cache | None:
    """None if there is no store that can be used."""
    global _opened
    wanted = settings.current()
    if _opened is None or _opened[0] != wanted:
        try:
            store = local()
            # A store that exists and cannot be written is one that was shipped to be read.
            shipped = store.root.is_dir() and not is_writable(store.root)
            _opened = (wanted, Cache(store, wanted.readonly or shipped))
        except (OSError, StoreError) as error:
            warn_once("store", f"the store is not used: {error}")
            _opened = (wanted, None)
    return _opened[1]


def report_fault(error: Exception) -> None:
    if isinstance(error, Damaged):
        warn_once("store", f"the store is damaged ({error}); what is affected will be built again")
    elif isinstance(error, NewerFormat):
        warn_once("store", f"a stored record was passed over: {error}")
    elif isinstance(error, OSError | StoreError):
        warn_once("store", f"the store at {folder()} failed ({error}); carrying on without it")
    else:
        warn_once("internal", f"an internal error cost a compile ({error!r}); please report it")


def write_event(event: journal.Event) -> None:
    cache = current()
    if cache is not None and not cache.readonly:
        # The journal is a convenience. Whatever keeps us from writing it is reported when an entry is written.
        with contextlib.suppress(OSError, StoreError):
            store = local()
            store.create()
            journal.append(store.root, event)


def flush() -> None:
    """Return once all that was compiled is saved. The folder store writes each entry as it is made, so that is now."""
