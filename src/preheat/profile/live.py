"""This process's profile: counts its calls, saves them, and loads what steers it."""

from __future__ import annotations

import collections
import contextlib
import importlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from preheat import settings
from preheat.compat import torch_logs
from preheat.errors import PreheatWarning, StoreError
from preheat.host import jobs, ranks, stores
from preheat.notices import logger
from preheat.process import State
from preheat.profile import histogram, shutdown
from preheat.profile.counts import FrameCounts
from preheat.profile.model import FrameId, Profile, merge
from preheat.profile.pacing import Pace, paced
from preheat.store.cache import Cache

if TYPE_CHECKING:
    from preheat.profile.storage import ProfileStore

MAX_FRAMES = 1024
# A process may be killed, and skip its exit hooks. The pause between saves doubles from the first to the longest.
_FIRST_PAUSE = 2.0
_LONGEST_PAUSE = 30.0
# A shorter run whose hits were all local leaves the network alone.
_SECONDS_BEFORE_SHARING = 60.0
# Misses come in bursts, and one save serves a whole burst. While they go on, the wait doubles up to the longest.
_FIRST_WAIT = 0.25
_LONGEST_WAIT = 4.0


class _Written(NamedTuple):
    """This run's record in the profile of one job and tag."""

    cache: Cache
    key: str
    profile: Profile
    is_shared: bool


class _Loaded(NamedTuple):
    """What was read from the store."""

    # The settings that it was read under; and the run that read it, with the keys of the records.
    source: object
    keys: object
    is_whole: bool
    profile: Profile


class LiveProfile(State):
    def __init__(self) -> None:
        self.counts: dict[FrameId, FrameCounts] = {}
        self.loaded: _Loaded | None = None
        # This process's own calls, as far as they steer it.
        self.adopted = Profile()
        # What all ranks have agreed on.
        self.agreed: Profile | None = None
        self._follows_server = False
        self._start_run()

    def _start_run(self) -> None:
        self.run = f"{time.strftime('%Y%m%dT%H%M%S', time.gmtime())}-{os.urandom(6).hex()}"
        self.is_saved = True
        self._started = time.monotonic()
        self._saving = threading.RLock()
        self._pause = _FIRST_PAUSE
        self._timer: threading.Timer | None = None
        self._pace = Pace()
        self.importing = threading.RLock()
        self._is_asked = False
        self._wait, self._last_asked = _FIRST_WAIT, float("-inf")
        self._written: dict[tuple[str, str], _Written] = {}

    def before_fork(self) -> None:
        # A module that the saving thread is importing would stay locked in the child.
        self.importing.acquire()

    def after_fork_in_parent(self) -> None:
        # This state may have been made since the fork began.
        with contextlib.suppress(RuntimeError):
            self.importing.release()

    def after_fork(self) -> None:
        """Starts a new run, so that the parent's calls are not counted twice."""
        self._start_run()
        for counts in self.counts.values():
            counts.clear()

    def counts_of(self, identity: FrameId) -> FrameCounts:
        """Returns a frame's counts. Past the limit on frames, they are not part of the profile."""
        if identity not in self.counts and len(self.counts) >= MAX_FRAMES:
            return FrameCounts(identity)
        return self.counts.setdefault(identity, FrameCounts(identity))

    def recorded(self) -> Profile:
        with self._pace.hurried():
            frames = {name: it.snapshot(self.run, ranks.rank()) for name, it in paced(self.counts.copy().items())}
        return Profile({identity: frame for identity, frame in frames.items() if frame.runs})

    def note_change(self) -> None:
        """Has the profile saved in a while, on another thread."""
        if not self._follows_server and shutdown.MODULE in sys.modules:
            self._follows_server = shutdown.follow(_save_and_upload)
        if self.is_saved:
            self.is_saved = False
            self._timer = self._save_after(self._pause, share=False)
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)

    def save_soon(self) -> None:
        if not self._is_asked:
            self._is_asked, now = True, time.monotonic()
            goes_on = now - self._last_asked < self._wait + _LONGEST_WAIT
            self._wait, self._last_asked = min(2 * self._wait, _LONGEST_WAIT) if goes_on else _FIRST_WAIT, now
            self._save_after(self._wait, share=True)

    def _save_after(self, seconds: float, share: bool) -> threading.Timer:
        timer = threading.Timer(seconds, self._save_in_background, [share])
        timer.daemon, timer.name = True, "preheat-profile"
        try:
            timer.start()
        except RuntimeError:
            logger.info("no thread could be started, so the profile is saved only by flush() and at exit")
        return timer

    def _save_in_background(self, share: bool) -> None:
        try:
            with self._saving, self._pace.kept():
                # Only now, so that at most one more thread can be waiting for a slow save.
                self._is_asked = self._is_asked and not share
                # In a sandbox that has begun since, the stores are not this profile's.
                if LiveProfile.get() is self:
                    self.save(explicit=share)
        except PreheatWarning as warning:
            logger.warning("%s", warning)

    def save(self, explicit: bool) -> None:
        with self._pace.hurried(), self._saving:
            if self._timer is not None:
                self._timer.cancel()
            self.is_saved = True
            if not self.counts or jobs.is_caching_off() or (cache := stores.current()) is None:
                return
            # A save that was asked for and is still to come would have uploaded.
            is_due = self._is_asked or time.monotonic() - self._started > _SECONDS_BEFORE_SHARING
            share = (explicit or is_due or stores.used_remote()) and cache.remote is not None
            extra = settings.current().write_profile or jobs.torch_setting("pgo_extra_write_key")
            # Chosen first: a sandbox may begin while a paced save goes on.
            places, profile = list(_profile_stores(cache, extra)), self.recorded()
            try:
                for profiles in places if profile.frames else ():
                    self._replace_record(profiles, profile, share)
            except (OSError, StoreError) as fault:
                stores.report_fault(fault)

    def _replace_record(self, profiles: ProfileStore, profile: Profile, share: bool) -> None:
        place = (profiles.job, profiles.tag)
        old = self._written.get(place)
        if old is not None and old.cache is profiles.cache and old.profile == profile and old.is_shared >= share:
            return
        key = profiles.add(profile, self.run, share)
        _log("profile_write", "wrote", profiles, frames=[it.name for it in profile.frames])
        self._written[place] = _Written(profiles.cache, key, profile, share)
        if old is None:
            profiles.compact(share)
        elif old.key != key:
            profiles.cache.retire(old.key, share=old.is_shared)


def _log(name: str, verb: str, profiles: ProfileStore, **details: object) -> None:
    torch_logs.note(
        name, f"{verb} the profile of the job {profiles.job}", {"job": profiles.job, "tag": profiles.tag, **details}
    )


def _save_and_upload() -> None:
    LiveProfile.get().save(explicit=False)
    stores.Stores.get().wait(explicit=False)


def _profile_stores(cache: Cache, extra: str | None) -> Iterator[ProfileStore]:
    with LiveProfile.get().importing:
        from preheat.profile.storage import ProfileStore

        # Any write to a folder needs it.
        importlib.import_module("preheat.store.eviction")

    for name in dict.fromkeys(filter(None, (jobs.name(), extra))):
        yield ProfileStore(cache, name, jobs.tag(), stores.report_fault)


def _load(cache: Cache, extra: str | None, source: object, whole: bool) -> _Loaded:
    state, places = LiveProfile.get(), list(_profile_stores(cache, extra))
    from preheat.profile.storage import open_lazily

    old, keys = state.loaded, (state.run, [it.keys() for it in places])
    if old is not None and old[:3] == (source, keys, whole):
        return old
    for each, found in zip(places, keys[1], strict=True):
        _log("profile_read", "read", each, records=len(found))
    # Whoever reads it whole is in no hurry.
    for each in places if whole and not cache.readonly else ():
        each.abridge_older()
    return _Loaded(source, keys, whole, open_lazily(places, whole, without_run=state.run))


def stored(refresh: bool = False, whole: bool = False) -> Profile:
    """Returns what earlier runs and other ranks have recorded. It is read once, unless asked for again.

    A large profile is read only in part, until the process asks for the whole of it.
    """
    state, cache = LiveProfile.get(), stores.current()
    if jobs.is_caching_off():
        return Profile()
    if state.agreed is not None:
        return state.agreed
    extra = settings.current().read_profile or jobs.torch_setting("pgo_extra_read_key")
    source, loaded = (cache, jobs.name(), jobs.tag(), extra), state.loaded
    if refresh or loaded is None or loaded.source != source or whole > loaded.is_whole:
        whole = whole or (loaded is not None and loaded.is_whole)
        loaded = _Loaded(source, None, whole, Profile())
        try:
            loaded = _load(cache, extra, source, whole) if cache else loaded
        except (OSError, StoreError) as fault:
            stores.report_fault(StoreError(str(fault)))
        finally:
            state.loaded = loaded
    if not state.adopted.frames:
        return loaded.profile
    frames: Any = loaded.profile.frames
    own = merge(Profile({it: frames[it] for it in state.adopted.frames if it in frames}), state.adopted)
    return Profile(collections.ChainMap(dict(own.frames), frames))


def reload() -> Profile:
    """Reads the whole of the job's stored profile anew, from the remote store too, and steers by it from now on.

    It returns the same object for as long as the store's records are the same.
    """
    return stored(refresh=True, whole=True)


def save_soon() -> None:
    """Has this process's profile saved and uploaded shortly, on another thread. It never blocks."""
    LiveProfile.get().save_soon()


def current() -> Profile:
    """Returns this job's profile: what the store holds, and what this process has recorded since."""
    return replace(merge(reload(), LiveProfile.get().recorded()), job=jobs.name(), tag=jobs.tag())


def adopt_recorded() -> None:
    """Steers this process by its own calls so far as well. Ranks that have agreed on a profile keep to that."""
    state = LiveProfile.get()
    if state.agreed is None and not jobs.is_caching_off():
        stored(refresh=True)
        state.adopted = state.recorded()


def is_agreed() -> bool:
    return LiveProfile.get().agreed is not None


def agree_on(profile: Profile | None) -> None:
    LiveProfile.get().agreed = profile


def histograms() -> dict[str, dict[str, list[tuple[float, int]]]]:
    """Returns, for each frame and each of its sizes in this process, its values and the calls that had each."""
    from preheat.profile.names import axis_name

    rows: dict[str, histogram.Histogram] = {}
    for identity, frame in LiveProfile.get().recorded().frames.items():
        rows[identity.name] = histogram.added([rows.get(identity.name, {}), frame.rows])
    return {
        name: {axis_name(axis): sorted(it.items()) for axis, it in histogram.marginals(each).items()}
        for name, each in rows.items()
    }
