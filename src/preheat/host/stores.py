"""Opens the cache that the settings call for, and turns its faults into warnings."""

from __future__ import annotations

import contextlib
import threading
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from preheat import process, settings
from preheat.counters import Cause
from preheat.entry.digest import of_inputs
from preheat.errors import Damaged, Gone, NewerFormat, NewerRules, RemoteFault, SigningError, StoreError, Untrusted
from preheat.notices import logger, warn_once
from preheat.process import State
from preheat.settings import Settings
from preheat.store import journal
from preheat.store.base import Store
from preheat.store.cache import Cache
from preheat.store.directory import LAYOUT, DirectoryStore, default_folder, is_writable
from preheat.store.leases.lease import EXPIRY_SECONDS, Lease, ThreadLocks
from preheat.store.memory import MemoryStore
from preheat.store.signing import Signer, Verifier

if TYPE_CHECKING:
    from preheat.store.eviction import Trimmer
    from preheat.store.remote import Remote

# A change to any other setting keeps the cache, with its connections and what it holds in memory.
_DECIDING = ("dir", "remote", "readonly", "remote_readonly", "timeout", "trust_dir", "trusted_keys", "signing_key")


class _Replacement(NamedTuple):
    local: Store
    remote: Store | None
    locks: ThreadLocks


class _Opened(NamedTuple):
    settings: Settings
    cache: Cache | None


class Stores(State):
    """The open cache, and the work that goes on behind it."""

    def __init__(self) -> None:
        self.opened: _Opened | None = None
        self.replacement: _Replacement | None = None
        # Every remote so far, since one that the settings no longer name may have uploads under way.
        self.remotes: list[Remote] = []
        self.trimmers: dict[Path, Trimmer] = {}
        # Held while a cache is opened, which uses no network.
        self.lock = threading.RLock()

    def on_use(self, key: str) -> None:
        if self.opened is not None and self.opened.cache is not None:
            self.opened.cache.used(key)

    def wait(self, explicit: bool) -> None:
        for trimmer in tuple(self.trimmers.values()):
            trimmer.wait()
        for remote in tuple(self.remotes):
            if explicit:
                remote.uploads.finish(insist=True)
            else:
                remote.uploads.finish_at_exit()

    def after_fork(self) -> None:
        self.lock = threading.RLock()


def replace_tiers(local: Store, remote: Store | None) -> None:
    """Puts these stores in place of the real ones. Nothing is journalled, and leases stay within this process."""
    state = Stores.get()
    state.opened, state.replacement = None, _Replacement(local, remote, ThreadLocks())


def are_replaced() -> bool:
    """Returns whether the stores are a sandbox's, which no other process can see."""
    return Stores.get().replacement is not None


def folder() -> Path:
    return settings.current().dir or default_folder()


def local() -> DirectoryStore:
    return DirectoryStore(folder(), settings.current().trust_dir)


def current() -> Cache | None:
    """Returns the cache that the settings call for, or None if there is no store that can be used."""
    wanted, state = settings.current(), Stores.get()
    process.save_when_worker_ends()
    with state.lock:
        opened = state.opened
        if opened is None or opened.settings is not wanted:
            same = opened is not None and all(getattr(opened.settings, it) == getattr(wanted, it) for it in _DECIDING)
            state.opened = opened = _Opened(wanted, opened.cache if opened and same else _open(wanted))
    return opened.cache


def _open(wanted: Settings) -> Cache | None:
    if strays := settings.stray_variables():
        warn_once("variables", "\n  ".join(strays))
    remote, replacement = _open_remote(wanted), Stores.get().replacement
    store: Store
    try:
        store = local() if replacement is None else replacement.local
        # A store that exists and cannot be written is one that was shipped to be read.
        # With a remote store behind it, so is one that cannot be made.
        is_wanted = isinstance(store, DirectoryStore) and (store.root.is_dir() or remote is not None)
        shipped = is_wanted and not is_writable(store.root)  # type: ignore[attr-defined]
    except (OSError, StoreError) as error:
        warn_once("store", f"the store is not used: {error}")
        if remote is None:
            return None
        store, shipped = MemoryStore(), True
    signer, verifier = _keys(wanted)
    return Cache(store, wanted.readonly or shipped, remote=remote, signer=signer, verifier=verifier, written=_trim)


def _keys(wanted: Settings) -> tuple[Signer | None, Verifier | None]:
    signer = verifier = None
    try:
        signer = Signer.load(wanted.signing_key) if wanted.signing_key else None
    except SigningError as error:
        warn_once("signing", f"nothing is signed: {error}")
    try:
        # An entry vouches for the stored kernels and graphs that go into it, so a signer loads only what is signed.
        verifier = Verifier.of([*wanted.trusted_keys, *([signer.public_key] if signer else [])])
    except SigningError as error:
        warn_once("untrusted", f"nothing stored is loaded: {error}")
        verifier = Verifier(())
    return signer, verifier


def _open_remote(wanted: Settings) -> Remote | None:
    replacement = Stores.get().replacement
    given = replacement and replacement.remote
    if given is None and (replacement is not None or wanted.remote is None):
        return None
    from preheat.store import address, deadline
    from preheat.store.remote import Remote

    place = wanted.remote or ""
    name = "the remote store" + (f" {address.shown(place)}" if given is None else "")
    # Now, since the program may change its working folder before the first miss.
    place = place if ":" in place else address.folder_of(place) or ""

    def open_folder() -> Store:
        store = address.open_for(wanted, place, wanted.timeout)
        assert isinstance(store, DirectoryStore)
        remote.readonly = remote.readonly or not is_writable(store.root)
        if remote.readonly and not store.folder.is_dir():
            raise RemoteFault(Cause.REFUSED, "does not exist")
        return store

    def connect() -> Store:
        if given is not None:
            return given
        if address.folder_of(place) is None:
            return address.open_for(wanted, place, wanted.timeout)
        # A mount can hang.
        return deadline.within(open_folder, wanted.timeout)

    def on_fault(fault: RemoteFault) -> None:
        warn_once("remote", f"{name} {fault}; carrying on without it")

    remote = Remote(connect, wanted.timeout, wanted.readonly or wanted.remote_readonly, on_fault)
    Stores.get().remotes.append(remote)
    return remote


def used_remote() -> bool:
    """Returns whether this process has contacted the remote store yet."""
    return any(remote.contacted for remote in Stores.get().remotes)


def report_fault(error: Exception) -> None:
    """Turns a fault into a warning, or into a log line where nothing is wrong with a store."""
    if isinstance(error, Gone | RemoteFault):
        # An eviction is no fault, and the remote store's are reported where they happen.
        logger.info("a stored record could not be read: %s", error)
    elif isinstance(error, Damaged):
        warn_once("store", f"the store is damaged ({error}); what is affected will be built again")
    elif isinstance(error, Untrusted) and not settings.current().trusted_keys:
        logger.info("stored code is built again, to be signed: %s", error)
    elif isinstance(error, Untrusted):
        warn_once("untrusted", f"stored code was not loaded: {error}. Build it with signing_key set")
    elif isinstance(error, NewerRules):
        # Releases may share a store. Where this costs a miss, it is given as the reason.
        logger.info("a stored record was passed over: %s", error)
    elif isinstance(error, NewerFormat):
        warn_once("store", f"a stored record was passed over: {error}")
    elif isinstance(error, OSError | StoreError):
        warn_once("store", f"the store at {folder()} failed ({error}); carrying on without it")
    else:
        warn_once("internal", f"an internal error cost a compile ({error!r}); please report it")


def _writable_folder() -> DirectoryStore | None:
    cache = current()
    if not are_replaced() and cache is not None and not cache.readonly and isinstance(cache.local, DirectoryStore):
        return cache.local
    return None


def write_event(event: journal.Event) -> None:
    store = _writable_folder()
    # The journal is a convenience. Whatever keeps us from writing it is reported when an entry is written.
    with contextlib.suppress(OSError, StoreError):
        if store is not None:
            store.create()
            journal.append(store.root, event)
            return
    with contextlib.suppress(OSError):
        if not are_replaced():
            journal.append(journal.aside(folder() / LAYOUT, create=True), event)


def _trim() -> None:
    if (store := _writable_folder()) is not None:
        from preheat.store.eviction import Trimmer

        Stores.get().trimmers.setdefault(store.root, Trimmer(store)).check(settings.current().max_size)


def lease(key: str, wait: float | None = None, expiry: float = EXPIRY_SECONDS) -> Lease:
    """Returns the right to compile what ``key`` names, among all processes that would find the result.

    Look the result up again on entry, even if the lease is held: another holder may have just come and gone.
    """
    from preheat.store.leases import placement

    name, cache = of_inputs(key), current()
    wait = settings.current().lease_wait if wait is None else wait
    remote = None if cache is None else cache.remote
    if (replacement := Stores.get().replacement) is not None:
        finish = remote.uploads.finish if remote else lambda: None
        return Lease(name, replacement.locks.lock(name), wait, expiry, before_release=finish)
    return placement.lease(name, _writable_folder(), remote, wait, expiry)
