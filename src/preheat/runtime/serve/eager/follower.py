"""Follows the stores on a thread of its own, for frames whose calls must not wait for a server.

It downloads their new entries, and sends the calls that have missed to any builder that shares the store.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
import time
import weakref
from collections.abc import Callable

from preheat import settings
from preheat.entry.records import Entry
from preheat.errors import PreheatWarning
from preheat.notices import logger
from preheat.process import State
from preheat.profile import missed
from preheat.profile.histogram import Signature
from preheat.profile.missed import MissedCall
from preheat.replay.devices import machine
from preheat.runtime.observe import outermost
from preheat.runtime.serve import faults
from preheat.runtime.serve.arrival import Arrival
from preheat.runtime.serve.frame_state import FrameState
from preheat.store.cache import Cache

# The pause between two looks at a frame's entries grows with the time since its last new miss.
_SHORTEST_PAUSE = 1.0
_LONGEST_PAUSE = 5.0
_PAUSE_PER_SECOND = 0.05
# A frame is followed for this long after its last miss.
_PATIENCE = 600.0
# For each function and manner of calling it. Two sizes make a dimension dynamic, so a builder needs few of them.
_MOST_SENT = 64


class Watch:
    """The entries under one frame's key."""

    def __init__(self, state: FrameState, cache: Cache, key: str, code: str) -> None:
        self._state = weakref.ref(state)
        self.cache = cache
        self._key = key
        self._code = code
        self._lock = threading.Lock()
        self.until = 0.0
        self.since = time.monotonic()
        self.due: float | None = self.since + _SHORTEST_PAUSE

    def look(self) -> None:
        """Brings new entries to the local store, and has the frame looked up again if there are any."""
        now, cache = time.monotonic(), self.cache
        pause = min(max(_SHORTEST_PAUSE, _PAUSE_PER_SECOND * (now - self.since)), _LONGEST_PAUSE)
        self.due = now + pause if now < self.until else None
        if (state := self._state()) is None:
            self.due = None
            return
        with self._lock:
            if cache.fetch(Entry, self._key) or not state.is_followed(self._key):
                for key, entry in cache.find(Entry, self._key).records.items():
                    if entry.code == self._code and not machine.HOST.shortfalls(entry.target):
                        cache.download(key)
            state.follow(self._key, filter(cache.is_at_hand, cache.store.list(f"{Entry.kind}/{self._key}")))


class Follower(State):
    def __init__(self) -> None:
        self._sent: dict[tuple[str, str], set[Signature]] = {}
        self.after_fork()

    def after_fork(self) -> None:
        self._watches: weakref.WeakKeyDictionary[FrameState, dict[str, Watch]] = weakref.WeakKeyDictionary()
        self._errands: collections.deque[Callable[[], None]] = collections.deque()
        self._changed = threading.Condition()
        self._is_running = False

    def watch(self, arrival: Arrival, code: str, has_missed: bool) -> Watch | None:
        """Has a frame's entries looked at once. After a miss, they are looked at again and again for a while."""
        cache, key, now = arrival.cache, arrival.identity.key, time.monotonic()
        if cache is None or (cache.remote is None and not has_missed):
            return None
        with self._changed:
            watches = self._watches.setdefault(arrival.state, {})
            if (watch := watches.get(key)) is None or watch.cache is not cache:
                watch = watches[key] = Watch(arrival.state, cache, key, code)
            if has_missed:
                is_idle, watch.until = watch.until < now, now + _PATIENCE
                if is_idle or watch.due is None:
                    watch.since = watch.due = now
            if watch.due is not None:
                self._wake()
        return watch

    def send_call(self, cache: Cache | None) -> None:
        """Sends the sizes of this thread's outermost call, which has missed, if it returns and was not sent before."""
        if cache is None or cache.keeps_nothing or not settings.current().record or not (call := outermost.current()):
            return
        # Read now, since the call may change its arguments.
        lookup, record = call.lookup, MissedCall.of(call.manner, call.signature)
        sent = self._sent.setdefault((lookup, record.manner), set())

        def send(has_returned: bool) -> None:
            if has_returned and len(sent) < _MOST_SENT and record.signature not in sent:
                sent.add(record.signature)
                with self._changed:
                    self._errands.append(functools.partial(missed.send, cache, lookup, record))
                    self._wake()

        outermost.at_end(send)

    def look_at_all(self) -> None:
        """Looks, on the caller's thread, at the entries of every frame that has missed lately."""
        with self._changed:
            watches = [it for each in self._watches.values() for it in each.values() if it.until > time.monotonic()]
        for watch in watches:
            _contained(watch.look)

    def save(self, explicit: bool) -> None:
        with contextlib.suppress(IndexError):
            while True:
                _contained(self._errands.popleft())

    def _wake(self) -> None:
        if self._is_running:
            self._changed.notify()
            return
        # No thread can be started at exit, or at the system's limit. The next miss tries again.
        with contextlib.suppress(RuntimeError):
            threading.Thread(target=self._run, name="preheat-follower", daemon=True).start()
            self._is_running = True

    def _due(self) -> list[Watch] | None:
        """Waits for something to do, and returns the watches that are due. Returns None to end the thread."""
        with self._changed:
            while Follower.get() is self:
                active = {it: it.due for each in self._watches.values() for it in each.values() if it.due is not None}
                now = time.monotonic()
                if (due := [watch for watch, when in active.items() if when <= now]) or self._errands:
                    return due
                if not active:
                    break
                self._changed.wait(min(active.values()) - now)
            self._is_running = False
            return None

    def _run(self) -> None:
        while (due := self._due()) is not None:
            self.save(explicit=False)
            for watch in due:
                _contained(watch.look)


def _contained(step: Callable[[], None]) -> None:
    try:
        faults.or_warn(step)
    except PreheatWarning as warning:
        logger.warning("%s", warning)
