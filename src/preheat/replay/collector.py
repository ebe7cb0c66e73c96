"""Holds Python's garbage collector back during work that makes many small objects, such as imports or a bind.

They would set off full collections, which can take longer than the work.
"""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

from preheat.process import SharedState

_OBJECTS_BETWEEN_COLLECTIONS = 1_000_000


class _Pause(SharedState):
    def __init__(self) -> None:
        self.is_on = False

    def after_fork(self) -> None:
        # The thread that would have ended the pause is not in this process.
        if self.is_on:
            self.is_on = False
            gc.enable()


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Turns the garbage collector off for the block.

    Where pauses overlap, the first to begin ends it for all, so that many threads cannot keep the collector off.
    """
    if not gc.isenabled():
        yield
        return
    pause = _Pause.get()
    pause.is_on = True
    gc.disable()
    try:
        yield
    finally:
        # Collect the youngest objects now. Otherwise the next automatic collection might be a full one.
        gc.collect(0)
        gc.enable()
        pause.is_on = False


@contextlib.contextmanager
def relaxed() -> Iterator[None]:
    """Collects less often in the block. This is for a compile, which makes too much garbage for a pause."""
    usual = gc.get_threshold()[0]
    if not 0 < usual < _OBJECTS_BETWEEN_COLLECTIONS:
        yield
        return
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        # Unless the program has set its own meanwhile.
        if gc.get_threshold()[0] == _OBJECTS_BETWEEN_COLLECTIONS:
            gc.set_threshold(usual)
