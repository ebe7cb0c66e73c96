"""Lets a background thread work in slices so short that no call feels it.

A busy Python thread keeps the interpreter's lock for 5 ms each time that it gets it, and a call gives that lock up at
every kernel. So long loops call ``rest()``, which sleeps now and then on a paced thread and does nothing on any other.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

_SLICE = 0.00025
_REST = 0.003


class Pace:
    """The pace of some background work, which goes at full speed while another thread waits for it."""

    def __init__(self) -> None:
        self._waiting: list[None] = []
        self._next_rest = 0.0

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """Paces this thread for the time of the block."""
        token = _of_thread.set(self)
        try:
            yield
        finally:
            _of_thread.reset(token)

    @contextlib.contextmanager
    def hurried(self) -> Iterator[None]:
        """Has the paced threads go without rests for the time of the block, unless this is one of them."""
        if _of_thread.get() is self:
            yield
            return
        self._waiting.append(None)
        try:
            yield
        finally:
            self._waiting.pop()

    def rest_if_due(self) -> None:
        if time.perf_counter() > self._next_rest and not self._waiting:
            time.sleep(_REST)
            self._next_rest = time.perf_counter() + _SLICE


_of_thread: ContextVar[Pace | None] = ContextVar("pace", default=None)


def rest() -> None:
    if (pace := _of_thread.get()) is not None:
        pace.rest_if_due()


def paced(items: Iterable[T]) -> Iterable[T]:
    """Returns the items, with rests between them if this thread is paced."""
    pace = _of_thread.get()
    return items if pace is None else _with_rests(items, pace)


def _with_rests(items: Iterable[T], pace: Pace) -> Iterator[T]:
    for item in items:
        pace.rest_if_due()
        yield item
