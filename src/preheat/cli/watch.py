"""``preheat build --watch``: builds the calls that serving machines have missed.

Each round runs the program anew. So nothing of a round outlasts it: no crash, no leak and no change to the model.
"""

from __future__ import annotations

import collections
import contextlib
import signal
import sys
import time
from collections.abc import Mapping, Sequence

from preheat import process, wording
from preheat.launch import building, supervisor
from preheat.profile import missed, planner
from preheat.profile.missed import MissedCall
from preheat.runtime.ahead.results import BuildReport, Result
from preheat.store.cache import Cache

_SECONDS_BETWEEN_LOOKS = 1.0
_SECONDS_AFTER_FAILURE = 5.0
# Rounds in which the program fails before it has built a call.
_MOST_FAILURES = 3
# The rest wait for the next round.
_MOST_CALLS_IN_A_ROUND = 64
_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


def _say(text: str) -> None:
    print(wording.printable(f"preheat: {text}"), file=sys.stderr, flush=True)


class Watcher:
    def __init__(
        self, command: Sequence[str], environment: Mapping[str, str], cache: Cache, reports: Sequence[BuildReport]
    ) -> None:
        self._command = command
        self._environment = environment
        self._cache = cache
        self._frames = {report.lookup: report.frame for report in reports}
        self._tried: set[str] = set()
        self._failures: collections.Counter[str] = collections.Counter()

    def run(self) -> int:
        """Watches until a signal ends this process or the program."""
        sys.stdout.flush()
        names = ", ".join(sorted(set(self._frames.values())))
        _say(f"watching the {'remote' if self._cache.remote else 'local'} store for missed calls of {names}")
        with contextlib.suppress(KeyboardInterrupt):
            while True:
                supervisor.resume_signals()
                with supervisor.signals_held():
                    calls = self._new_calls()
                if not calls:
                    time.sleep(_SECONDS_BETWEEN_LOOKS)
                elif -(status := self._build(calls)) in _ENDING_SIGNALS:
                    return supervisor.exit_code(status)
                elif status:
                    supervisor.resume_signals()
                    time.sleep(_SECONDS_AFTER_FAILURE)
        return supervisor.exit_code(-signal.SIGINT)

    def _new_calls(self) -> dict[str, MissedCall]:
        waiting = [key for lookup in self._frames for key in missed.listed(self._cache, lookup)]
        if self._cache.outage is None:
            # A call that was built, and is sent again, has missed again.
            self._tried.intersection_update(waiting)
        keys = [key for key in waiting if key not in self._tried][:_MOST_CALLS_IN_A_ROUND]
        calls = missed.read(self._cache, keys)
        self._tried.update(keys if self._cache.outage is None else calls)
        return calls

    def _build(self, calls: Mapping[str, MissedCall]) -> int:
        _say(f"building {wording.counted(len(calls), 'missed call')}")
        status, reports = building.run(self._command, self._environment, calls)
        self._frames |= {report.lookup: report.frame for report in reports}
        results = {key: result for report in reports for key, result in report.missed.items()}
        for key, call in calls.items():
            name = self._frames[missed.lookup_in(key)]
            shown = f"{name} ({planner.variant_for(name, call.signature).inputs})"
            if (result := results.get(key)) is None:
                # It stays in the store, for a builder with another program.
                if not status:
                    _say(f"{shown} was not built: the program makes no call with its arguments and {call.manner}")
                else:
                    self._failures[key] += 1
                    self._tried -= {key} if self._failures[key] < _MOST_FAILURES else set()
                continue
            if result.outcome == Result.FAILED:
                _say(f"{shown} was not built: {result.detail}")
            self._cache.retire(key)
        process.flush()
        _say(f"the program failed with the status {status}; watching again" if status else "watching again")
        return status
