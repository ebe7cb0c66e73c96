"""Counts the signatures that each compiled frame is called with."""

from __future__ import annotations

import dis
import functools
import threading
import time
import types
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from preheat.entry.digest import of_inputs
from preheat.notices import logger, warn_once
from preheat.profile import histogram, model
from preheat.profile.histogram import Count, Histogram, Signature
from preheat.profile.lattice import Change, Seen
from preheat.profile.model import FrameId, FrameProfile, Recompile, Run
from preheat.replay import frames
from preheat.replay.bytecode import original_of
from preheat.replay.compat import Frame
from preheat.replay.fingerprint import cells, code_digest, literal, name_of
from preheat.runtime import profiling
from preheat.runtime.signatures import Layout, Parameters, Reader, Reading, signature_of

if TYPE_CHECKING:
    from preheat.runtime.ahead import Session

_MAX_PENDING = 2048
_MAX_OBSERVERS = 1024
_LONGEST_FOLD = 1.0


class _Thread(threading.local):
    # Set while variants are built ahead of time. Those calls are made up, and are not recorded.
    session: Session | None = None


thread = _Thread()


class Observer:
    """One frame's calls in this process."""

    def __init__(self, identity: FrameId) -> None:
        self.identity = identity
        # The signatures that variants were compiled or loaded for.
        self.served: list[Signature] = []
        self.clear()

    def clear(self) -> None:
        self.pending: dict[Reading, int] = {}
        self._lock = threading.Lock()
        self._inputs: Mapping[str, Seen] = {}
        self._rows: Histogram = {}
        self._other = 0
        self._recompiles: list[Recompile] = []
        self._time = 0.0

    def fold(self) -> None:
        # A signal handler that flushes may have interrupted the thread that holds the lock.
        if not self._lock.acquire(timeout=_LONGEST_FOLD):
            return
        try:
            pending, self.pending = self.pending, {}
            if pending:
                rows = histogram.added({signature_of(it): Count(calls)} for it, calls in pending.copy().items())
                self._inputs = model.joined_inputs(self._inputs, model.seen_in(rows.keys() - self._rows.keys()))
                self._rows, dropped = histogram.bounded(histogram.added([self._rows, rows]))
                self._other += dropped
                self._time = round(time.time(), 3)
        finally:
            self._lock.release()

    def note_compile(self, varying: Mapping[str, Seen], causes: Sequence[Change]) -> None:
        with self._lock:
            self._inputs = model.joined_inputs(self._inputs, varying)
            if causes:
                recompile = Recompile(round(time.time(), 3), tuple(causes))
                self._recompiles = [*self._recompiles, recompile][-model.MAX_RECOMPILES :]
        profiling.changed()

    def snapshot(self, run: str, rank: int | None) -> FrameProfile:
        self.fold()
        runs = {run: Run(self._time, rank, self._rows, self._other)} if self._rows else {}
        return FrameProfile(self._inputs, runs, tuple(sorted(set(self._recompiles))))


def _observer(identity: FrameId) -> Observer:
    known = profiling.observers
    if identity not in known and len(known) >= _MAX_OBSERVERS:
        return Observer(identity)
    return known.setdefault(identity, Observer(identity))


def _report(name: str, error: Exception) -> None:
    logger.debug("recording a call failed", exc_info=True)
    warn_once("profile", f"a call of {name} is not in the profile ({error!r})")


class Recorder:
    """Feeds the calls of one function to its observer."""

    def __init__(self, identity: FrameId, parameters: Parameters) -> None:
        self.observer = _observer(identity)
        self.reader = Reader(parameters)

    def record(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        try:
            reading = self.reader.read(args, kwargs)
            pending = self.observer.pending
            pending[reading] = pending.get(reading, 0) + 1
            if len(pending) > _MAX_PENDING:
                self.observer.fold()
        except Exception as error:  # The boundary of recording: a call must never fail for it.
            _report(self.observer.identity.name, error)
        if profiling.is_saved:
            profiling.changed()

    def guard(self, local: Mapping[str, Any]) -> bool:
        """The last guard of each variant of a frame that is not called directly. It always holds."""
        if thread.session is None:
            self.record((), local)
        return True


def _held(code: types.CodeType, values: Mapping[str, Any], constants: bool, depth: int = 0) -> Iterator[Any]:
    """What tells a closure from its siblings: names, and the code objects of the functions in it."""
    changing = {step.argval for step in dis.get_instructions(code) if step.opname == "STORE_DEREF"} if constants else ()
    for name in code.co_freevars:
        value: Any = values.get(name)
        value = value.__self__ if type(value) is types.MethodType else value
        if type(value) is types.FunctionType:
            yield code_digest(value.__code__) if value.__name__ == "<lambda>" else frames.shown(name_of(value))
            yield value.__code__
            if depth < 4 and value.__closure__:
                yield from _held(value.__code__, cells(value), constants, depth + 1)
        elif issubclass(type(value), type | types.BuiltinFunctionType | torch.nn.Module):
            yield frames.shown(name_of(type(value) if isinstance(value, torch.nn.Module) else value))
        elif constants and name not in changing:
            yield literal(value)


def _identity(frame: Frame, is_top: bool) -> FrameId:
    """An inner function's cells may hold this call's sizes, so constants count only where the user made the closure."""
    code, original = frame.f_code, original_of(frame.f_code)
    held = list(_held(code, frame.f_locals, is_top)) if code.co_freevars else []
    names = [each for each in held if isinstance(each, str)]
    names += [frames.shown(owner)] if (owner := frames.owner_of(frame)) else []
    names += [code_digest(original)] if original.co_name == "<lambda>" else []
    digests = [code_digest(each) for each in (original, *held) if isinstance(each, types.CodeType)]
    part = code_digest(code)[:12] if code is not original else ""
    return FrameId(frames.identify(frame).name, of_inputs(names)[:12] if names else "", of_inputs(digests)[:12], part)


class Top:
    """The frame that a compiled function starts in. Its calls are recorded before they enter it, however they fare."""

    def __init__(self, function: Any, owner: Sequence[Any]) -> None:
        self.function = function
        self._owner = owner
        _tops.setdefault(id(function.__code__), weakref.WeakSet()).add(self)

    @functools.cached_property
    def _frame(self) -> Any:
        code, scope = self.function.__code__, self.function.__globals__
        local = cells(self.function)
        if self._owner and code.co_varnames:
            local[code.co_varnames[0]] = self._owner[0] if code.co_argcount else tuple(self._owner)
        return types.SimpleNamespace(f_code=code, f_locals=local, f_globals=scope)

    @functools.cached_property
    def recorder(self) -> Recorder:
        return Recorder(_identity(self._frame, is_top=True), Parameters(self.function, len(self._owner)))

    def holds(self) -> list[Any]:
        scope = self.function.__globals__
        found = [*self._owner, *cells(self.function).values(), *map(scope.get, self.function.__code__.co_names)]
        inner = [[it.func, *it.args, it.keywords] if type(it) is functools.partial else it for it in found]
        return [it.__self__ if type(it) is types.MethodType else it for it in frames.leaves(inner)]

    @functools.cached_property
    def record(self) -> Callable[[Sequence[Any], Mapping[str, Any]], None]:
        try:
            return self.recorder.record
        except Exception as error:
            _report(self.function.__qualname__, error)
            return lambda args, kwargs: None

    def starts(self, frame: Frame) -> bool:
        if frame.f_code is not self.function.__code__:
            return False
        own, given = self.function.__closure__ or (), frame.closure or ()
        same_cells = all(a is b for a, b in zip(own, given, strict=False))
        return same_cells and (not self._owner or frames.owner_of(frame) == frames.owner_of(self._frame))


_tops: dict[int, weakref.WeakSet[Top]] = {}
_inner: dict[FrameId, Recorder] = {}
_ANY_FRAME = Parameters()


class Watch:
    """What a visit knows of its frame's recording."""

    def __init__(self, frame: Frame) -> None:
        top = next((each for each in list(_tops.get(id(frame.f_code), ())) if each.starts(frame)), None)
        self._frame = frame
        self._recorder: Recorder | None = None
        if top is None:
            identity = _identity(frame, is_top=False)
            self._recorder = _inner.get(identity) or Recorder(identity, _ANY_FRAME)
            if len(_inner) < _MAX_OBSERVERS:
                _inner[identity] = self._recorder
        self.observer = (self._recorder or top.recorder).observer  # type: ignore[union-attr]

    @functools.cached_property
    def signature(self) -> Signature:
        """Without the cells, which a call of the top frame does not show."""
        free = () if self._recorder else self._frame.f_code.co_freevars
        local = {name: value for name, value in self._frame.f_locals.items() if name not in free}
        with torch._C.DisableTorchFunction():
            return signature_of(Layout(_ANY_FRAME, (), local).first_reading())

    def served_by(self, add_guard: Callable[[Callable[[Any], bool]], None]) -> None:
        """Records this call, and the later ones that the variant serves."""
        self.observer.served = [*self.observer.served[-model.MAX_RECOMPILES :], self.signature]
        if self._recorder is not None:
            self._recorder.guard(self._frame.f_locals)
            add_guard(self._recorder.guard)
