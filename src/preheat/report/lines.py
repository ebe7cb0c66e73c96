"""Follows which line of the program is running, since torch's profiler only says when an operator ran.

A trace function notes the time of each step to another *site*: the user's own line, and, under torch.compile, the
lines on the stack that a graph break may be at. Nothing here can be seen by a guard.
"""

from __future__ import annotations

import array
import bisect
import enum
import os
import sys
import sysconfig
import time
from collections.abc import Callable, Collection
from types import FrameType
from typing import Any, NamedTuple

import torch

from preheat.compat import call_stack, evaluator
from preheat.replay import frames
from preheat.replay.bytecode import is_replayed
from preheat.replay.identity.fingerprint import is_torch_name, module_name
from preheat.replay.report_hooks import ReportHooks

_STANDARD = sysconfig.get_path("stdlib") + os.sep
_DEEPEST_CHAIN = 6
# A frame that has run for this long is taken not to be a destructor or hook inside an operator.
_SETTLED_NANOSECONDS = 5_000_000


class Origin(enum.Enum):
    OWN = enum.auto()
    LIBRARY = enum.auto()
    # Holds torch's wrappers, which compiled and disabled functions are called through.
    WRAPPERS = enum.auto()
    MODULE = enum.auto()
    OTHER = enum.auto()
    # Compiled from a string: the user's in a notebook or at the prompt, and generated code elsewhere.
    STRING = enum.auto()


class Place(NamedTuple):
    file: str
    module: str
    function: str
    line: int
    # For stored code: the distance from the function's first line when it was traced. Lines may have moved since.
    offset: int | None = None


class Site(NamedTuple):
    own: Place | None = None
    compiled: bool = False
    # Under torch.compile: the lines on the stack, the innermost last.
    chain: tuple[Place, ...] = ()
    # The function under torch.compiler.disable that is running.
    disabled: str = ""
    # A library is being imported, which is no work of the program's.
    importing: bool = False
    # This frame or a caller had no entry, and was left to eager.
    missed: bool = False


def _main_package() -> str:
    """Returns the path prefix of the main program, which counts as the user's own code even if it is installed."""
    main = sys.modules.get("__main__")
    top = str(getattr(main, "__package__", None) or "").partition(".")[0]
    file = getattr(sys.modules.get(top) if top else main, "__file__", None) or "\0"
    return os.path.dirname(file) + os.sep if top and file != "\0" else file


def origin_of(frame: FrameType) -> Origin:
    """Returns whose file a frame's code is in."""
    file = frame.f_code.co_filename
    if file == call_stack.WRAPPERS_FILE:
        return Origin.WRAPPERS
    if file == call_stack.MODULE_FILE:
        return Origin.MODULE
    if file == call_stack.STAND_IN_FILE or frames.is_trampoline(frame):
        return Origin.LIBRARY
    if file.startswith((call_stack.TORCH_FOLDER, "<frozen ")) or frames.is_own_file(file):
        return Origin.OTHER
    if file.startswith("<"):
        return Origin.STRING
    if "site-packages" in file or "dist-packages" in file:
        return Origin.OWN if file.startswith(_main_package()) else Origin.LIBRARY
    return Origin.OTHER if file.startswith(_STANDARD) else Origin.OWN


def _is_typed_in(frame: FrameType) -> bool:
    scope = frame.f_globals
    return scope.get("__name__") == "__main__" and not (frame.f_code.co_filename == "<string>" and "__file__" in scope)


def _disabled_name(function: Any) -> str:
    """Returns the name of a disabled function, or "" for one that torch has disabled for its own ends."""
    owner = getattr(function, "__self__", None)
    if isinstance(owner, torch.nn.Module) and getattr(function, "__name__", "").endswith(("_call_impl", "__call__")):
        return type(owner).__qualname__
    if is_torch_name(getattr(function, "__module__", None)) and hasattr(function, "__code__"):
        return ""
    return str(getattr(function, "__qualname__", type(function).__qualname__))


def frame_name(frame: Any) -> str:
    """Returns the name that a running frame has in preheat's events."""
    try:
        return frames.identify(frame).name
    except LookupError:
        return str(frame.f_code.co_qualname)


def unwatched(function: Any) -> Any:
    """Keeps Dynamo and preheat away from a function of ours that runs in a compiled region, and from what it calls."""
    evaluator.never_compile(function.__code__, below=True)
    return function


def stack_of(frame: FrameType | None) -> list[FrameType]:
    stack = []
    while frame is not None:
        stack.append(frame)
        frame = frame.f_back
    return stack


class Follower:
    """Notes the time of each step to another site.

    ``when_due`` is called once the clock has passed ``due``. It gets the running frame if no operator can be under way
    there, which makes it safe to restart the profiler, and else None. ``missed`` holds the names of the frames that
    were left to eager so far.
    """

    def __init__(self, when_due: Callable[[FrameType | None], None], missed: Collection[str]) -> None:
        self.due = 0
        self._missed = missed
        self.seen_missing: set[str] = set()
        self._hooks = ReportHooks.get()
        self.sites = [Site()]
        self._when_due = when_due
        self._numbers = {Site(): 0}
        self._origins: dict[str, Origin] = {}
        self._lines: dict[tuple[int, str, str, bool, bool], dict[int, int]] = {}
        self._current = 0
        self._times = array.array("q", [0])
        self._visits = array.array("q", [0])
        self._displaced: dict[int, Any] = {}
        self._earlier: Any = None
        self.trace = self._on_call

    def start(self) -> None:
        self._earlier = sys.gettrace()
        sys.settrace(None)
        for frame in reversed(stack_of(sys._getframe())):
            if frame.f_trace is not None:
                self._displaced[id(frame)] = frame.f_trace
            frame.f_trace = self._follow(frame)
        sys.settrace(self.trace)

    def stop(self) -> bool:
        """Stops following. Returns False if another trace function had taken the place of ours."""
        if sys.gettrace() not in (self.trace, None):
            return False
        was_ours = sys.gettrace() is not None
        sys.settrace(None)
        for frame in stack_of(sys._getframe()):
            frame.f_trace = self._displaced.get(id(frame))
        sys.settrace(self._earlier)
        return was_ours

    def site_at(self, nanoseconds: int) -> int:
        return self._visits[max(0, bisect.bisect(self._times, nanoseconds) - 1)]

    def forget_steps(self) -> None:
        del self._times[:-1], self._visits[:-1]

    def _number(self, site: Site) -> int:
        if site not in self._numbers:
            self._numbers[site] = len(self.sites)
            self.sites.append(site)
        return self._numbers[site]

    def _step(self, site: int) -> None:
        self._current = site
        self._times.append(time.time_ns())
        self._visits.append(site)

    @unwatched
    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        code = frame.f_code
        is_wrapper = code is self._hooks.call_wrapper
        # This runs for every call in the program, and most are of no interest.
        if self._origins.get(code.co_filename) is Origin.OTHER and code.co_name != "<module>" and not is_wrapper:
            return None
        if time.time_ns() > self.due and not self.sites[self._current].importing:
            is_safe = is_wrapper or code.co_name in (call_stack.MODULE_CALL, call_stack.COMPILE_WRAPPER)
            self._when_due(frame.f_back if is_safe else None)
            if frame.f_back is not None and frame.f_back.f_trace is None:
                self._wait_for_safe_line(frame.f_back)
        return self._follow(frame)

    def _wait_for_safe_line(self, frame: FrameType) -> None:
        """Watches a library's frame for a line at which the profiler can be restarted.

        The program's main loop may be in a library, whose lines are not followed otherwise.
        """
        began = time.time_ns()

        @unwatched
        def on_event(frame: FrameType, event: str, argument: Any) -> None:
            if (now := time.time_ns()) < self.due:
                frame.f_trace = None
            elif event == "line" and now - began > _SETTLED_NANOSECONDS:
                self._when_due(frame)

        frame.f_trace = on_event

    def _follow(self, frame: FrameType) -> Any:
        file, name = frame.f_code.co_filename, frame.f_code.co_name
        origin = self._origins.get(file) or self._origins.setdefault(file, origin_of(frame))
        site = self.sites[self._current]
        if origin is Origin.OWN or (origin is Origin.STRING and _is_typed_in(frame)):
            return None if site.importing and name != "<module>" else self._by_line(frame, is_own=True)
        if name == "<module>" and origin is not Origin.STRING and frame.f_globals.get("__name__") != "__main__":
            return self._until_return(frame, Site(importing=True))
        if origin is Origin.LIBRARY and site.compiled:
            return self._by_line(frame, is_own=False)
        if frame.f_code is self._hooks.call_wrapper or (
            origin is Origin.WRAPPERS and name == call_stack.COMPILE_WRAPPER
        ):
            return self._until_return(frame, site._replace(compiled=True, disabled="", missed=False))
        if (
            origin is Origin.WRAPPERS
            and name == call_stack.DISABLE_WRAPPER
            and (disabled := _disabled_name(frame.f_locals.get("fn")))
        ):
            return self._until_return(frame, site._replace(disabled=site.disabled or disabled))
        return None

    def _until_return(self, frame: FrameType, site: Site) -> Any:
        outer = self._current

        @unwatched
        def on_event(frame: FrameType, event: str, argument: Any) -> None:
            if event == "return":
                frame.f_trace = None
                self._step(outer)

        frame.f_trace_lines = False
        self._step(self._number(site))
        return on_event

    def _has_missed(self, frame: FrameType) -> bool:
        if self._missed and (name := frame_name(frame)) in self._missed:
            self.seen_missing.add(name)
            return True
        return False

    def _by_line(self, frame: FrameType, is_own: bool) -> Any:
        outer, code, began = self._current, frame.f_code, time.time_ns()
        # Outside torch.compile the callers do not matter, which keeps the number of sites small.
        around = outer if self.sites[outer].compiled or self.sites[outer].disabled else 0
        is_stored = self.sites[outer].compiled and is_replayed(code)
        missed = self.sites[outer].compiled and not is_stored and (self._has_missed(frame) or self.sites[outer].missed)
        lines = self._lines.setdefault((around, code.co_filename, code.co_qualname, is_stored, missed), {})

        def arrive(frame: FrameType) -> None:
            line = frame.f_lineno or code.co_firstlineno
            if line not in lines:
                names = (code.co_filename, module_name(frame.f_globals.get("__name__")), code.co_qualname)
                place = Place(*names, line, line - code.co_firstlineno if is_stored else None)
                site = self.sites[around]
                chain = (*site.chain[1 - _DEEPEST_CHAIN :], place) if site.compiled else ()
                lines[line] = self._number(site._replace(own=place if is_own else site.own, chain=chain, missed=missed))
            self._step(lines[line])

        @unwatched
        def on_event(frame: FrameType, event: str, argument: Any) -> None:
            if event == "line":
                arrive(frame)
                if (now := self._times[-1]) > self.due:
                    self._when_due(frame if now - began > _SETTLED_NANOSECONDS else None)
            elif event == "return":
                # A generator that goes on is followed afresh, from where it is called then.
                frame.f_trace = None
                self._step(outer)

        arrive(frame)
        return on_event
