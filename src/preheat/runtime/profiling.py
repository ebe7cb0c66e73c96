"""This process's profile: saving what it records, and loading what steers it."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from preheat import settings
from preheat.errors import PreheatWarning, StoreError
from preheat.notices import logger
from preheat.profile import histogram
from preheat.profile.model import FrameId, Profile, merge
from preheat.runtime import jobs, stores
from preheat.store.cache import Cache

if TYPE_CHECKING:
    from preheat.profile.storage import Shelf
    from preheat.runtime.observers import Observer

# Servers often end on a signal that skips atexit. The pause between saves doubles from the first to the longest.
_FIRST_PAUSE = 2.0
_LONGEST_PAUSE = 30.0
# A shorter run whose hits were all local leaves the network alone.
_SECONDS_BEFORE_SHARING = 60.0

observers: dict[FrameId, Observer] = {}
is_saved = True


@dataclass
class _State:
    run: str = field(default_factory=lambda: f"{time.strftime('%Y%m%dT%H%M%S', time.gmtime())}-{os.urandom(6).hex()}")
    started: float = field(default_factory=time.monotonic)
    lock: threading.RLock = field(default_factory=threading.RLock)
    pause: float = _FIRST_PAUSE
    timer: threading.Timer | None = None
    # By job and tag: where this run's record is, what it holds, and whether the remote has it.
    written: dict[tuple[str, str], tuple[Cache, str, Profile, bool]] = field(default_factory=dict)
    loaded: tuple[object, Profile] | None = None
    # What all ranks have agreed on.
    agreed: Profile | None = None


_state = _State()


def is_off() -> bool:
    return bool(settings.current().disable or jobs.torch_setting("force_disable_caches"))


def _shelves(cache: Cache, extra: str | None) -> Iterator[Shelf]:
    from preheat.profile.storage import Shelf

    for name in dict.fromkeys(filter(None, (jobs.name(), extra))):
        yield Shelf(cache, name, jobs.tag())


def recorded() -> Profile:
    snapshots = {identity: it.snapshot(_state.run, jobs.rank()) for identity, it in observers.copy().items()}
    return Profile({identity: frame for identity, frame in snapshots.items() if frame.runs})


def stored(refresh: bool = False) -> Profile:
    """What earlier runs and other ranks have recorded. It is read once, unless asked for again."""
    cache = stores.current()
    if is_off():
        return Profile()
    if _state.agreed is not None:
        return _state.agreed
    extra = settings.current().read_profile or jobs.torch_setting("pgo_extra_read_key")
    wanted = (cache, jobs.name(), jobs.tag(), extra)
    if refresh or _state.loaded is None or _state.loaded[0] != wanted:
        _state.loaded = (wanted, Profile())
        for shelf in _shelves(cache, extra) if cache else ():
            try:
                _state.loaded = (wanted, merge(_state.loaded[1], shelf.load(without_run=_state.run)))
            except (OSError, StoreError) as fault:
                shelf.faults.append(StoreError(str(fault)))
            for each in shelf.faults:
                stores.report_fault(each)
    return _state.loaded[1]


def everything() -> Profile:
    return replace(merge(stored(refresh=True), recorded()), job=jobs.name(), tag=jobs.tag())


def adopt_recorded() -> Profile:
    """From now on this process is steered by its own calls so far as well. Ranks that have agreed keep to that."""
    if _state.agreed is None and not is_off():
        whole = everything()
        assert _state.loaded is not None
        _state.loaded = (_state.loaded[0], whole)
    return stored()


def is_agreed() -> bool:
    return _state.agreed is not None


def agree_on(profile: Profile | None) -> None:
    _state.agreed = profile


def histograms() -> dict[str, dict[str, list[tuple[float, int]]]]:
    """For each frame and each size that varied in this process: its values, with the calls that had each."""
    from preheat.profile.names import axis_name

    rows: dict[str, histogram.Histogram] = {}
    for identity, frame in recorded().frames.items():
        rows[identity.name] = histogram.added([rows.get(identity.name, {}), frame.rows])
    return {
        name: {axis_name(axis): sorted(it.items()) for axis, it in histogram.marginals(each).items() if len(it) > 1}
        for name, each in rows.items()
    }


def changed() -> None:
    global is_saved
    if is_saved:
        is_saved = False
        timer = _state.timer = threading.Timer(_state.pause, _save_in_background)
        _state.pause = min(2 * _state.pause, _LONGEST_PAUSE)
        timer.daemon, timer.name = True, "preheat-profile"
        try:
            timer.start()
        except RuntimeError:
            logger.info("no thread could be started, so the profile is saved only by flush() and at exit")


def _save_in_background() -> None:
    try:
        save(explicit=False)
    except PreheatWarning as warning:
        logger.warning("%s", warning)


def save(explicit: bool) -> None:
    global is_saved
    state = _state
    with state.lock:
        if state.timer is not None:
            state.timer.cancel()
        is_saved = True
        if not observers or is_off() or (cache := stores.current()) is None:
            return
        profile = recorded()
        share = explicit or stores.used_remote() or time.monotonic() - state.started > _SECONDS_BEFORE_SHARING
        extra = settings.current().write_profile or jobs.torch_setting("pgo_extra_write_key")
        try:
            for shelf in _shelves(cache, extra) if profile.frames else ():
                _replace_record(state, shelf, profile, share and cache.remote is not None)
        except (OSError, StoreError) as fault:
            stores.report_fault(fault)


def _replace_record(state: _State, shelf: Shelf, profile: Profile, share: bool) -> None:
    place = (shelf.job, shelf.tag)
    cache, old_key, old_profile, was_shared = state.written.get(place, (None, "", None, False))
    if cache is shelf.cache and profile == old_profile and was_shared >= share:
        return
    key = shelf.add(profile, state.run, share)
    state.written[place] = (shelf.cache, key, profile, share)
    if old_key and old_key != key:
        shelf.cache.retire(old_key, share=was_shared)
    if not old_key:
        shelf.compact(share)


def forget() -> None:
    """Starts a new run. A forked child does, so that its parent's calls are not counted twice."""
    global _state, is_saved
    _state, is_saved = _State(), True
    for observer in observers.copy().values():
        observer.clear()


def _after_fork() -> None:
    loaded, agreed = _state.loaded, _state.agreed
    forget()
    _state.loaded, _state.agreed = loaded, agreed


stores.before_flush.append(save)
os.register_at_fork(after_in_child=_after_fork)
