"""Watches which Python functions run on this thread while a frame is compiled.

It serves two ends: hooks on Dynamo's functions, which need no patch, and a list of the program's own code that ran
for real and so left no guard.
"""

from __future__ import annotations

import contextlib
import gc
import inspect
import traceback
import types
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch

from preheat.compat import dtensor
from preheat.record.account import call_events
from preheat.record.account.call_events import Handler, OnReturn
from preheat.replay.identity.origins import is_fixed, is_standard

# Is given a call's arguments in order, and may return a function that wants the result.
Hook = Callable[..., OnReturn | None]

# Hooks that only report on an object, and so can be run again to see if they give the same answer.
QUESTIONS = frozenset(
    f"__{name}__"
    for name in (
        *("getattribute", "getattr", "get", "dir", "repr", "str", "format", "bool", "len", "contains", "getitem"),
        *("eq", "ne", "lt", "le", "gt", "ge", "instancecheck", "subclasscheck"),
    )
)
# torch calls these for its own ends.
_TORCH_USES = frozenset(
    {"sympy", "mpmath", "numpy", "networkx", "optree", "triton", "typing_extensions", "filelock", "fsspec", "jinja2"}
    | {"markupsafe", "packaging", "psutil", "setuptools", "tabulate", "tqdm", "z3", "_distutils_hack"}
)
# Whatever these call has no part in the result: import hooks, modules' top levels, log handlers, finalizers.
_BYSTANDERS = frozenset({"importlib", "_frozen_importlib", "logging", "warnings", "_py_warnings", "linecache"})
# Bystanders that are called at every step of a trace, and that reach other code only through further bystanders.
_CALLING_NO_OTHERS = frozenset(
    {"Logger.debug", "Logger.info", "Logger.isEnabledFor", "ModuleSpec.parent", "getline", "getlines", "lazycache"}
)
# These ask for the rank only to name logs and files.
_LABEL_WITH_THE_RANK = ("torch._logging", "torch._dynamo.utils", "torch._inductor.debug", "preheat.")


@dataclass
class RealCall:
    """A call from torch into other code, and the code that ran below it."""

    frame: FrameType
    arguments: list[Any]
    # Whether a node of the graph made the call, in which case compiling the graph makes it again.
    is_in_graph: bool
    # One frame for each of the program's functions that ran, this call's own included.
    frames: dict[int, FrameType] = field(default_factory=dict)


def function_of(frame: FrameType) -> types.FunctionType | None:
    """Returns the function that a finished frame ran. Python shows it to the garbage collector alone."""
    held = gc.get_referents(frame)
    return next((it for it in held if type(it) is types.FunctionType and it.__code__ is frame.f_code), None)


def _arguments(frame: FrameType) -> list[Any]:
    code, local = frame.f_code, frame.f_locals
    count = code.co_argcount + code.co_kwonlyargcount
    found = [local.get(name) for name in code.co_varnames[:count]]
    for rest in map(local.get, code.co_varnames[count : count + (code.co_flags & 0b1100).bit_count()]):
        found += rest.values() if type(rest) is dict else rest if type(rest) is tuple else ()
    return found


def _reads_rank(code: types.CodeType) -> bool:
    return not dtensor.RANK_NAMES.isdisjoint(code.co_names) and code.co_name != dtensor.ASKS_FOR_MEMBERSHIP


def _is_interruption(frame: FrameType, arguments: list[Any]) -> bool:
    """Returns True for a destructor, a weak reference's callback or a signal handler."""
    return frame.f_code.co_name == "__del__" or any(
        type(each) is FrameType or (issubclass(type(each), weakref.ref) and each() is None) for each in arguments
    )


class CallWatcher:
    """``is_of_interest`` picks the objects for which the standard library's answers count as well."""

    def __init__(self, is_of_interest: Callable[[Any], bool] = lambda value: False) -> None:
        self.real_calls: dict[tuple[Any, ...], RealCall] = {}
        self.is_in_graph = False
        # The operators that were called from Python, by their ids.
        self.operators: dict[int, Any] = {}
        # Whether code ran that can tell this process from the other ranks of its job.
        self.has_read_rank = False
        self._is_of_interest = is_of_interest
        self._events = call_events.listener(self._classify)
        self.paused = self._events.paused
        self._alive: list[types.CodeType] = []
        self._current: RealCall | None = None
        self._ignored = 0
        for kind in (torch._ops.OpOverload, torch._ops.OpOverloadPacket):
            self._handle(kind.__call__.__code__, self._operator_call)

    def hook(self, function: Any, hook: Hook) -> None:
        """Calls ``hook`` for each call of the function that torch itself makes."""

        def handle(frame: FrameType) -> Any:
            if self._current or self._ignored:
                return None
            return hook(*map(frame.f_locals.get, parameters))

        code = inspect.unwrap(function).__code__
        parameters = code.co_varnames[: code.co_argcount]
        self._handle(code, handle)

    def ignore_below(self, function: Any) -> None:
        self._handle(function.__code__, self._ignore)

    def _handle(self, code: types.CodeType, handler: Handler) -> None:
        self._alive.append(code)
        self._events.handle(code, handler)

    @property
    def is_in_torch(self) -> bool:
        """Whether this thread is being watched, and is running torch's code for torch's own ends."""
        return self._events.is_on and not (self._current or self._ignored)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        # On both sides of the program's own callbacks, which have no part in the result either.
        gc.callbacks[:] = [self._collection_starts, *gc.callbacks, self._collection_ends]
        try:
            with self._events.listening():
                yield
        finally:
            gc.callbacks.remove(self._collection_starts)
            gc.callbacks.remove(self._collection_ends)

    def check(self) -> None:
        """Raises if some call may have gone unseen."""
        if self._events.failure is not None:
            raise self._events.failure

    def release(self) -> None:
        self.real_calls.clear()
        self._events.handlers.clear()

    def _collection_starts(self, phase: str, info: Any) -> None:
        self._ignored += phase == "start" and self._events.is_on

    def _collection_ends(self, phase: str, info: Any) -> None:
        self._ignored -= phase == "stop" and self._events.is_on

    def _classify(self, frame: FrameType) -> Any:
        code, home = frame.f_code, frame.f_globals.get("__name__")
        package = str(home).partition(".")[0]
        handler: Handler | None = self._program_call
        if package in _BYSTANDERS and is_standard(package):
            handler = self._standard_question if code.co_name == "__repr__" else self._ignore
            if code.co_qualname in _CALLING_NO_OTHERS:
                handler = None
        elif code.co_name == "<module>":
            # An expression that Dynamo evaluates to follow a source, or a generated module of Inductor's.
            handler = None
        elif home is None or package.startswith("namedtuple_"):
            if code.co_filename.startswith("<"):
                handler = self._generated_call if home is None else None
        elif package in _TORCH_USES:
            handler = None
        elif is_fixed(str(home)):
            is_question = code.co_name in QUESTIONS and code.co_name != "__getitem__" and is_standard(package)
            handler = self._standard_question if is_question else None
            if str(home).startswith("torch.distributed") and _reads_rank(code):
                handler = self._rank_question
        else:
            self.has_read_rank |= _reads_rank(code)
        self._alive.append(code)
        self._events.handlers[id(code)] = handler
        return handler and handler(frame)

    def _ignore(self, frame: FrameType) -> Any:
        def end(result: Any) -> None:
            self._ignored -= 1

        if self._ignored:
            return None
        self._ignored += 1
        return end

    def _rank_question(self, frame: FrameType) -> None:
        asker = frame.f_back.f_code if frame.f_back else frame.f_code
        # Where Dynamo or a node of the graph asks on the program's behalf, meshes.py sees the name.
        if frame.f_code.co_name == dtensor.COORDINATE and dtensor.COORDINATE not in (*asker.co_names, *asker.co_consts):
            return
        callers = (str(each.f_globals.get("__name__")) for each, _ in traceback.walk_stack(frame))
        caller = next((name for name in callers if name != "torch.distributed.distributed_c10d"), "")
        self.has_read_rank |= not caller.startswith(_LABEL_WITH_THE_RANK)

    def _operator_call(self, frame: FrameType) -> None:
        if self._current is not None:
            operator = frame.f_locals["self"]
            self.operators[id(operator)] = operator

    def _standard_question(self, frame: FrameType) -> Any:
        if self._current or self._ignored or self.is_in_graph:
            return None
        arguments = _arguments(frame)
        return self._begin(frame, arguments)[1] if any(map(self._is_of_interest, arguments)) else None

    def _generated_call(self, frame: FrameType) -> Any:
        """Handles code from ``exec`` that names no module. It is the program's if it meets the program's objects."""
        given = (each for each in _arguments(frame) if not issubclass(type(each), torch.Tensor))
        is_program = self._current is None and any(map(self._is_of_interest, (frame.f_code, *given)))
        return self._program_call(frame) if is_program else None

    def _program_call(self, frame: FrameType) -> Any:
        if self._ignored:
            return None
        if self._current is not None:
            self._current.frames.setdefault(id(frame.f_code), frame)
            return None
        arguments = _arguments(frame)
        # Dynamo hashes an object only to look for it in tables of its own.
        if _is_interruption(frame, arguments) or (frame.f_code.co_name == "__hash__" and not self.is_in_graph):
            return self._ignore(frame)
        call, on_return = self._begin(frame, arguments)
        call.frames.setdefault(id(frame.f_code), frame)
        return on_return

    def _begin(self, frame: FrameType, arguments: list[Any]) -> tuple[RealCall, Any]:
        def end(result: Any) -> None:
            self._current = None

        given = (*arguments, *map(frame.f_locals.get, frame.f_code.co_freevars))
        key = (id(frame.f_code), self.is_in_graph, *(it if type(it) is str else id(it) for it in given))
        call = self._current = self.real_calls.setdefault(key, RealCall(frame, arguments, self.is_in_graph))
        return call, end
