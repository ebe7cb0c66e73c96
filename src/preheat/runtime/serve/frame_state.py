"""What this process has done with one code object in one region."""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Container, Hashable, Iterable
from typing import NamedTuple

from preheat.entry.records import Body
from preheat.process import SharedState
from preheat.profile.histogram import Signature
from preheat.replay.lookup import Candidates, Explanation
from preheat.runtime.serve import static_first
from preheat.runtime.serve.answers import Eager
from preheat.runtime.serve.eager.repeats import Repeat
from preheat.runtime.serve.static_first import DynamicVariant
from preheat.store.base import Pick
from preheat.store.cache import Cache

# Like Dynamo's own overall limit: a frame whose guards keep failing must not collect variants for ever.
_MAX_VARIANTS = 256
_MAX_REMEMBERED_MISSES = 1024


class _DatedCandidates(NamedTuple):
    candidates: Candidates
    time: float


class FrameState:
    """The entries that one code object has listed, loaded and missed.

    The evaluator keeps it beside the code's variants, so ``torch.compiler.reset()`` discards it.

    Its lock is held for a few operations on its own tables, and never while a store is read or other code runs.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.loaded_variants = 0
        self.has_traced = False
        self.dynamic: tuple[DynamicVariant, ...] = ()
        # Calls that were refused after a trace, each under the key of the older entry that it did not confirm.
        self.refused: dict[Hashable, Explanation] = {}
        # By lookup key: one code object, such as a decorator's wrapper, can be the frame of many models.
        self._listings: dict[str, _DatedCandidates] = {}
        # By entry key. An entry that this process traced has no body here, since Dynamo knows its sizes.
        self._served: dict[str, Body | None] = {}
        self._missed: set[Hashable] = set()
        self.repeats: dict[Hashable, Repeat] = {}
        # When the stores were last found to have changed. What was listed or missed before then is out of date.
        self.changed_at = 0.0
        # By lookup key: the entries that another thread has last found, and downloaded.
        self._followed: dict[str, frozenset[str]] = {}
        # The answer to every miss, once Dynamo has refused to compile more variants.
        self.at_limit: Eager | None = None
        _FrameStates.get().all.add(self)

    @property
    def is_full(self) -> bool:
        return self.loaded_variants >= _MAX_VARIANTS

    def candidates(self, cache: Cache, key: str, max_age: float, pick: Pick | None = None) -> tuple[Candidates, bool]:
        """Returns the entries under a key for one lookup to use, and whether it should ask the remote store too.

        With a ``max_age``, a recent listing is used again, and a followed key's entries are only those at hand.
        """
        known, now = self._listings.get(key), time.perf_counter()
        is_known = known is not None and known.candidates.cache is cache
        candidates = Candidates(cache, key, known.candidates.all if known and is_known else ())
        is_recent = known is not None and is_known and known.time > max(now - max_age, self.changed_at)
        if not is_recent or (known and known.candidates.is_partial):
            candidates.refresh(pick)
        if known and not is_known:
            self._followed.pop(key, None)
        if is_followed := bool(max_age) and key in self._followed:
            candidates.all = [each for each in candidates.all if cache.is_at_hand(each.key)]
        self._listings[key] = _DatedCandidates(candidates, known.time if known and is_recent else now)
        return candidates, not (is_recent or is_followed)

    def is_followed(self, key: str) -> bool:
        return key in self._followed

    def follow(self, key: str, at_hand: Iterable[str]) -> None:
        """Takes the keys of the entries that another thread has found under a lookup key."""
        listing, found = self._listings.get(key), frozenset(at_hand)
        known = self._followed.get(key) or {each.key for each in (listing.candidates.all if listing else ())}
        self._followed[key] = found
        if not found <= known:
            self.look_again()

    def stop_following(self) -> None:
        self._followed, self.repeats = {}, {}

    def look_again(self) -> None:
        self.changed_at, self.repeats = time.perf_counter(), {}

    def remember(self, call: Hashable, repeat: Repeat, started: float) -> None:
        """Remembers a miss, unless the stores have changed since its lookup was ``started``."""
        repeats = self.repeats
        if len(repeats) >= _MAX_REMEMBERED_MISSES:
            repeats.clear()
        if started > self.changed_at:
            repeats[call] = repeat

    def note_served(self, key: str, body: Body | None) -> bool:
        """Notes that an entry serves this frame. Returns False if it has before, for the same or other objects."""
        with self.lock:
            is_new = key not in self._served
            self._served[key] = body
        return is_new

    def note_loaded(self) -> None:
        with self.lock:
            self.loaded_variants += 1
        # The entry may be newer than these misses.
        self.repeats = {}

    def note_dynamic(self, variant: DynamicVariant) -> None:
        with self.lock:
            self.dynamic += (variant,)

    def note_miss(self, call: Hashable) -> bool:
        """Notes that a kind of call has missed. Returns False if it has before, or if too many have."""
        with self.lock:
            is_new = call not in self._missed and len(self._missed) < _MAX_REMEMBERED_MISSES
            if is_new:
                self._missed.add(call)
        return is_new

    @property
    def has_missed(self) -> bool:
        return bool(self._missed)

    def has_variants_beyond(self, keys: Container[str]) -> bool:
        """Returns whether any variant here is not the entry of one of these keys."""
        return self.has_traced or any(key not in keys for key in self._served.copy())

    def leave_to_follower(self, key: str) -> None:
        self._followed.setdefault(key, frozenset())

    def served_bodies(self) -> list[Body]:
        with self.lock:
            return [body for body in self._served.values() if body is not None]

    def has_static_variant(self, signature: Signature) -> bool:
        return any(variant.excludes(signature) for variant in self.dynamic)

    def has_unconfirmed_static(self, signature: Signature) -> bool:
        listings = self._listings.copy().values()
        return any(static_first.has_unconfirmed_static(each.candidates, signature) for each in listings)

    def notice_new_entries(self) -> None:
        """Makes the dynamic variants turn down the sizes of static ones that were stored since they were loaded."""
        for key, listing in self._listings.copy().items():
            candidates, _ = self.candidates(listing.candidates.cache, key, max_age=0)
            for variant in self.dynamic:
                variant.exclude_sizes_of(candidates.all)


class _FrameStates(SharedState):
    def __init__(self) -> None:
        self.all: weakref.WeakSet[FrameState] = weakref.WeakSet()

    def after_fork(self) -> None:
        for state in self.all:
            state.lock = threading.RLock()
            state.stop_following()
