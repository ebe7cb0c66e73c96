"""Leaves the remote store alone for a while after it has failed."""

from __future__ import annotations

from collections.abc import Callable

from preheat.errors import RemoteFault

FIRST_REST_SECONDS = 60.0
LONGEST_REST_SECONDS = 600.0


class Rest:
    """The time after a failure in which nothing is asked. It doubles with each failure in a row."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._fault: RemoteFault | None = None
        self._until = self._length = 0.0

    @property
    def fault(self) -> RemoteFault | None:
        return self._fault if self._clock() < self._until else None

    def begin(self, fault: RemoteFault) -> None:
        if self.fault is None:
            self._length = min(2 * self._length or FIRST_REST_SECONDS, LONGEST_REST_SECONDS)
        self._fault, self._until = fault, self._clock() + self._length

    def end(self) -> None:
        self._fault, self._length = None, 0.0
