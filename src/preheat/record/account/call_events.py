"""Two ways to be told of the Python calls on one thread.

A trace function works on every Python, but slows all code severalfold. From Python 3.12, ``sys.monitoring`` stops
reporting a function once it is known to be of no interest, and that is nearly every function of a trace.
"""

from __future__ import annotations

import abc
import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

from preheat.compat import evaluator, patches
from preheat.errors import NotReplayable
from preheat.process import SharedState

# Is given the call's result, or None if it raised. A generator is called and returns at each of its steps.
OnReturn = Callable[[Any], None]
Handler = Callable[[FrameType], OnReturn | None]

_monitoring: Any = getattr(sys, "monitoring", None)
# Python sets the others aside for debuggers, coverage, profilers and optimizers.
_FREE_TOOLS = (4, 3)
_NOT_WATCHED = "a debugger kept preheat from watching the trace"


def _probe() -> None:
    """Is called only to see whether the call is reported."""


class Listener(abc.ABC):
    """``handlers`` has one for each known code object, or None if it is of no interest."""

    def __init__(self) -> None:
        # By id: a code object's hash is computed from all its content, each time.
        self.handlers: dict[int, Handler | None] = {}
        # Why some call may have gone unseen. Raised from a handler, an error would end up inside Dynamo.
        self.failure: BaseException | None = None
        self._has_run = False
        self._outer: Any = None
        self.handlers[id(_probe.__code__)] = self._started

    @property
    @abc.abstractmethod
    def is_on(self) -> bool:
        """Whether calls on this thread are being reported to it."""

    @abc.abstractmethod
    def _on(self) -> contextlib.AbstractContextManager[None]: ...

    @abc.abstractmethod
    def paused(self, briefly: bool = False) -> contextlib.AbstractContextManager[None]: ...

    def handle(self, code: CodeType, handler: Handler) -> None:
        self.handlers[id(code)] = handler

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """A debugger or a coverage tool is set aside meanwhile."""
        self._outer, self._has_run = sys.gettrace(), False
        with self._on():
            _probe()
            try:
                yield
            finally:
                # Python reports no call inside a trace function, and removes one that raises.
                if not (self._has_run and self.is_on):
                    self.failure = self.failure or NotReplayable(_NOT_WATCHED)

    def _started(self, frame: FrameType) -> None:
        self._has_run = True

    def _returned(self, on_return: OnReturn, result: Any) -> None:
        try:
            on_return(result)
        except Exception as error:
            self.failure = self.failure or error


@contextlib.contextmanager
def _traced_by(function: Any) -> Iterator[None]:
    prior = sys.gettrace()
    sys.settrace(function)
    try:
        yield
    finally:
        sys.settrace(prior)


class _ByTraceFunction(Listener):
    def __init__(self, unknown: Handler) -> None:
        super().__init__()
        handlers = self.handlers

        def on_call(frame: FrameType, event: str, argument: Any) -> Any:
            # This runs some million times in a trace, and nearly always finds None.
            handler = handlers.get(id(frame.f_code), unknown)
            if handler is None:
                return None
            try:
                on_return = handler(frame)
            except Exception as error:
                self.failure = self.failure or error
                return None
            return on_return and self._until_return(frame, on_return)

        self._on_call = on_call

    def _until_return(self, frame: FrameType, on_return: OnReturn) -> Any:
        def on_event(frame: FrameType, event: str, result: Any) -> None:
            if event == "return":
                # A generator would keep it for its next step.
                frame.f_trace = None
                self._returned(on_return, result)

        frame.f_trace_lines = False
        return on_event

    @property
    def is_on(self) -> bool:
        return sys.gettrace() is self._on_call

    def _on(self) -> contextlib.AbstractContextManager[None]:
        return _traced_by(self._on_call)

    def paused(self, briefly: bool = False) -> contextlib.AbstractContextManager[None]:
        return _traced_by(self._outer if self.is_on else sys.gettrace())


class _Tool(SharedState):
    """preheat's place in ``sys.monitoring``. Its events come from all threads, and only one thread traces at a time."""

    def __init__(self) -> None:
        self.number: int | None = None
        self.listener: _ByMonitoring | None = None

    def claim(self) -> bool:
        if self.number is None:
            self.number = next((each for each in _FREE_TOOLS if _monitoring.get_tool(each) is None), None)
            if self.number is not None:
                _monitoring.use_tool_id(self.number, "preheat")
        return self.number is not None

    def hand_to(self, listener: _ByMonitoring | None) -> None:
        _monitoring.set_events(self.number, 0)
        for name in self.listener.callbacks if self.listener else ():
            _monitoring.register_callback(self.number, getattr(_monitoring.events, name), None)
        self.listener = listener
        if listener is None:
            return
        events = {getattr(_monitoring.events, name): each for name, each in listener.callbacks.items()}
        for event, callback in events.items():
            _monitoring.register_callback(self.number, event, callback)
        # What one listener had no interest in, another may have.
        _monitoring.restart_events()
        _monitoring.set_events(self.number, sum(events))

    @contextlib.contextmanager
    def handed_to(self, listener: _ByMonitoring | None) -> Iterator[None]:
        prior = self.listener
        self.hand_to(listener)
        try:
            yield
        finally:
            self.hand_to(prior)

    def after_fork(self) -> None:
        if self.listener is not None and not self.listener.is_on:
            self.hand_to(None)


class _ByMonitoring(Listener):
    callbacks: dict[str, Callable[..., Any]]

    def __init__(self, unknown: Handler) -> None:
        super().__init__()
        self._thread: int | None = None
        self._waiting: dict[FrameType, OnReturn] = {}
        handlers, waiting, no_more = self.handlers, self._waiting, _monitoring.DISABLE

        def on_start(code: CodeType, offset: int, thrown: Any = None) -> Any:
            handler = handlers.get(id(code), unknown)
            if handler is None:
                # Events of exceptions cannot be turned off.
                return no_more if thrown is None else None
            if threading.get_ident() == self._thread:
                try:
                    if on_return := handler(frame := sys._getframe(1)):
                        waiting[frame] = on_return
                except Exception as error:
                    self.failure = self.failure or error
            return None

        def on_end(code: CodeType, offset: int, result: Any) -> Any:
            if handlers.get(id(code), unknown) is None:
                return no_more
            if waiting and (on_return := waiting.pop(sys._getframe(1), None)):
                self._returned(on_return, result)
            return None

        def on_unwind(code: CodeType, offset: int, error: BaseException) -> None:
            if waiting and (on_return := waiting.pop(sys._getframe(1), None)):
                self._returned(on_return, None)

        self.callbacks = {
            "PY_START": on_start,
            "PY_RESUME": on_start,
            "PY_THROW": on_start,
            "PY_RETURN": on_end,
            "PY_YIELD": on_end,
            "PY_UNWIND": on_unwind,
        }
        # They also run on threads that are inside compiled functions.
        for callback in (on_start, on_end, on_unwind):
            evaluator.never_compile(callback.__code__, below=True)

    @property
    def is_on(self) -> bool:
        return self._thread == threading.get_ident() and _Tool.get().listener is self

    def handle(self, code: CodeType, handler: Handler) -> None:
        was_dropped = self.handlers.get(id(code), handler) is None
        super().handle(code, handler)
        if was_dropped:
            _monitoring.restart_events()

    @contextlib.contextmanager
    def _on(self) -> Iterator[None]:
        self._thread = threading.get_ident()
        try:
            with _traced_by(None), _Tool.get().handed_to(self):
                yield
        finally:
            self._thread = None
            if self._waiting:
                self.failure = self.failure or NotReplayable(_NOT_WATCHED)
                self._waiting.clear()

    @contextlib.contextmanager
    def paused(self, briefly: bool = False) -> Iterator[None]:
        """Turning the events off makes Python rewrite all the code that runs next, which a brief pause is spared."""
        if not self.is_on:
            yield
        elif briefly:
            thread, self._thread = self._thread, None
            try:
                yield
            finally:
                self._thread = thread
        else:
            with _Tool.get().handed_to(None), _traced_by(self._outer):
                yield


def listener(unknown: Handler) -> Listener:
    """``unknown`` is the handler of all code that has none yet."""
    return (_ByMonitoring if _monitoring and _Tool.get().claim() else _ByTraceFunction)(unknown)


@contextlib.contextmanager
def sparing_pure_functions() -> Iterator[None]:
    """Turns the trace function off within ``patches.UNWATCHED``, on a Python that has no other way."""

    def unwatched(function: Any) -> Any:
        def run(*args: Any, **kwargs: Any) -> Any:
            prior = sys.gettrace()
            sys.settrace(None)
            try:
                return function(*args, **kwargs)
            finally:
                sys.settrace(prior)

        return run

    with contextlib.ExitStack() as stack:
        for patch in patches.UNWATCHED.values() if _monitoring is None else ():
            stack.enter_context(patch.replaced(unwatched(getattr(patch.owner, patch.name))))
        yield
