"""Pauses Python's garbage collector during work that makes many small objects at once, such as imports or a bind.

They would set off a full collection, which can take longer than the work.
"""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

from preheat.process import SharedState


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
