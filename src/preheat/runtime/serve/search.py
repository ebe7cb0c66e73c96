"""The lookup: finds a stored entry that fits a frame, and loads it. It imports no Dynamo, and waits for no compile."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from preheat import process
from preheat.entry.records import Action
from preheat.errors import StoreError
from preheat.replay import collector, lookup, variant, verdict
from preheat.replay.lookup import Candidate, Candidates, Shortlist
from preheat.runtime.observe import outermost
from preheat.runtime.serve import faults
from preheat.runtime.serve.answers import Answer, Found, Hit, Miss, Ready, Skip
from preheat.runtime.serve.arrival import Arrival
from preheat.runtime.serve.turn import Turn

# A doubtful miss is looked up again while it waits for the turn. The pause doubles from the first to the longest.
_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 2.0


def find(arrival: Arrival, max_listing_age: float = 0.0) -> Found:
    """Looks in the local store, and then in the remote one. A recent listing of the stores is used as it is."""
    search = _Search(arrival)
    return search.outcome(lambda: search.among_all(max_listing_age))


def find_new(arrival: Arrival, miss: Miss) -> Found:
    """Looks again if another process has stored an entry for the frame since the miss."""
    search = _Search(arrival, miss)
    return search.outcome(search.among_new)


@contextlib.contextmanager
def turn_to_trace(arrival: Arrival, miss: Miss) -> Iterator[Found]:
    """Waits until no other thread traces, and yields what a lookup finds by then.

    If that is a miss, this thread holds the turn for the block.
    """
    turn, pause = Turn.get(), _FIRST_PAUSE
    found: Found = miss
    while isinstance(found, Miss):
        with turn.taken(pause if found.is_doubtful else -1) as is_taken:
            if is_taken:
                yield _find_again(arrival, found) if turn.was_disturbed_since(found.changes_before) else found
                return
        found, pause = _find_again(arrival, found), min(2 * pause, _LONGEST_PAUSE)
    yield found


def _find_again(arrival: Arrival, miss: Miss) -> Found:
    search = _Search(arrival, miss)
    return search.outcome(lambda: search.among_all(0.0))


class _Search:
    """One pass over a frame's entries. ``earlier`` is the miss of the pass before it."""

    def __init__(self, arrival: Arrival, earlier: Miss | None = None) -> None:
        self._arrival = arrival
        self._changes_before = Turn.get().changes
        self._query = arrival.query()
        self._candidates: Candidates | None = earlier.candidates if earlier else None
        # Damage is removed when it is met, so only the earlier pass knows of it.
        self._earlier_faults = earlier.faults if earlier else ()
        self._is_quarantined = bool(earlier and earlier.is_quarantined)
        self._unconfirmed: Candidate | None = earlier.unconfirmed if earlier else None

    def outcome(self, look: Callable[[], Answer | None]) -> Found:
        met: list[Exception] = []
        answer = faults.caught(look, met)
        is_doubtful = answer is None and Turn.get().was_disturbed_since(self._changes_before) and self._came_near()
        if is_doubtful:
            # A table that another thread changes under the lookup is no fault of preheat's or of the store.
            met = [each for each in met if isinstance(each, OSError | StoreError)]
        met += self._candidates.take_faults() if self._candidates else []
        faults.report(met)
        return answer or Miss(
            query=self._query,
            candidates=self._candidates,
            faults=[*self._earlier_faults, *met],
            is_quarantined=self._is_quarantined,
            unconfirmed=self._unconfirmed,
            is_doubtful=is_doubtful,
            changes_before=self._changes_before,
        )

    def among_all(self, max_listing_age: float) -> Answer | None:
        arrival, may_fetch = self._arrival, False
        if arrival.cache is not None and not arrival.state.is_full:
            if max_listing_age and outermost.is_changing_over():
                # The frames past a graph break are new to a process that has been serving for a while.
                arrival.state.leave_to_follower(arrival.identity.key)
            for pick in self._picks():
                self._candidates, is_fresh = arrival.state.candidates(
                    arrival.cache, arrival.identity.key, max_listing_age, pick
                )
                may_fetch |= is_fresh
                if answer := self._first_fit():
                    return answer
        elif answer := self._first_fit():
            return answer
        if answer := self._readmitted():
            return answer
        # The remote store is asked only after a local miss, and no more often than the local one.
        for pick in self._picks() if may_fetch else ():
            if self._candidates and self._candidates.fetch(pick) and (answer := self._first_fit()):
                return answer
        return None

    def _picks(self) -> Iterator[Shortlist | None]:
        """Yields ever wider choices among the entries, for as long as the one before has left any out."""
        for sizes in (True, False):
            yield (pick := Shortlist(self._query, sizes))
            if not pick.has_left_any:
                return
        yield None

    def among_new(self) -> Answer | None:
        if self._candidates is None:
            return None
        known = {candidate.key for candidate in self._candidates.all}
        if not self._candidates.fetch():
            self._candidates.refresh()
        return self._first_fit() if any(it.key not in known for it in self._candidates.all) else None

    def _came_near(self) -> bool:
        """Returns whether any entry got as far as a test that reads the state of the process."""
        return self._candidates is not None and self._query.has_read_state

    def _readmitted(self) -> Ready | None:
        arrival = self._arrival
        verdicts = (each.readmit(arrival.frame, arrival.name) for each in arrival.state.dynamic)
        return next((Ready(each) for each in verdicts if each is not None), None)

    def _first_fit(self) -> Answer | None:
        self._unconfirmed = None
        if (candidates := self._candidates) is None:
            return None
        with collector.paused():
            for match in candidates.matches(self._query):
                candidate, entry = match.candidate, match.candidate.entry
                if entry.dynamic_dims and (loaded := self._readmitted()):
                    return loaded
                # An older recorder's decision to skip holds too: a frame that runs as it is cannot be wrong.
                if entry.action is not Action.RUN:
                    process.note_use(candidate.key)
                    return Skip(verdict.skip(always=True, below=entry.action is Action.SKIP_ALL_BELOW))
                if entry.program and lookup.is_quarantined(candidate.cache, entry.program):
                    self._is_quarantined = True
                    continue
                if candidate.is_older:
                    self._unconfirmed = candidate
                    return None
                # Before the load, so that an eviction which runs beside it spares the entry.
                process.note_use(candidate.key)
                try:
                    return Hit(variant.load(match, self._arrival.frame, self._arrival.name), candidate, candidates)
                except StoreError as fault:
                    candidates.reject(candidate, fault)
        return None
