"""Reports each run of Inductor that preheat has no part in. It would need a compiler on every machine."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from preheat import process
from preheat.compat import dynamo_if_loaded, patches
from preheat.compat.imports import after_import
from preheat.counters import Outcome, Reason
from preheat.host import events, jobs
from preheat.process import SharedState

_BYPASSED = (
    "it did not come through preheat: Dynamo or Inductor was called directly, or torch.compile was taken before "
    "preheat was installed"
)
_LEFT_TO_DYNAMO = "it was called under a dispatch mode, a stance or a tracer, which preheat leaves to torch"


class _Depth(threading.local):
    compiles = 0


class _Unserved(SharedState):
    def __init__(self) -> None:
        self.depth = _Depth()
        # Dynamo's contexts of the functions that were reported when they were left to torch.compile.
        self.announced: weakref.WeakSet[Any] = weakref.WeakSet()


@contextlib.contextmanager
def accounted_for() -> Iterator[None]:
    """Marks a block whose compiles are reported by the caller."""
    depth = _Unserved.get().depth
    depth.compiles += 1
    try:
        yield
    finally:
        depth.compiles -= 1


def note_announced(compiled: Any) -> None:
    """Takes what torch.compile has returned, for a function whose miss has been reported already."""
    if (context := dynamo_if_loaded.context_of(compiled)) is not None:
        _Unserved.get().announced.add(context)


def _home(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _report(stack: list[FrameType], seconds: float) -> None:
    callers = [frame for frame in stack if _home(frame) not in ("torch", "contextlib")]
    own = next((frame for frame in callers if _home(frame) != "preheat"), stack[-1])
    name = (dynamo_if_loaded.code_being_traced() or own.f_code).co_qualname
    if any(context in _Unserved.get().announced for context in dynamo_if_loaded.contexts_in(stack)):
        events.report(events.make(name, Outcome.COMPILE, seconds=seconds))
        return
    why = _LEFT_TO_DYNAMO if callers and _home(callers[0]) == "preheat" else _BYPASSED
    events.report(events.make(name, Outcome.COMPILE, Reason.UNSUPPORTED, unstored=why, seconds=seconds))


def _reporting(compile: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(compile)
    def compile_fx(*args: Any, **kwargs: Any) -> Any:
        if _Unserved.get().depth.compiles or jobs.is_switched_off():
            return compile(*args, **kwargs)
        started = time.perf_counter()
        try:
            with accounted_for():
                return compile(*args, **kwargs)
        finally:
            stack = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
            _report(stack, round(time.perf_counter() - started, 3))

    return compile_fx


@process.once
def watch() -> None:
    """Starts the reports. It imports nothing: Inductor is patched if and when the program imports it."""
    patch = patches.RUN_INDUCTOR
    after_import(patch.module, lambda: patch.install(_reporting(getattr(patch.owner, patch.name))))
