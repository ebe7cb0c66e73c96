"""Counts the signatures that each compiled frame is called with."""

from __future__ import annotations

import functools
import types
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from preheat import lazy, settings
from preheat.compat.evaluator import Frame
from preheat.entry.digest import of_inputs
from preheat.notices import logger, warn_once
from preheat.process import SharedState
from preheat.profile import live, model
from preheat.profile.counts import FrameCounts
from preheat.profile.histogram import Signature
from preheat.profile.live import LiveProfile
from preheat.profile.model import FrameId
from preheat.profile.tally import signature_of
from preheat.replay import frames
from preheat.replay.bytecode import original_of
from preheat.replay.identity.code_reading import assigned_cells
from preheat.replay.identity.fingerprint import cells, code_digest, literal, name_of
from preheat.runtime.observe.rehearsers import Rehearsers
from preheat.runtime.observe.signatures import ArgumentLayout, Parameters, SignatureReader

_ANY_FRAME = Parameters()


def _report(name: str, error: Exception) -> None:
    logger.debug("recording a call failed", exc_info=True)
    warn_once("profile", f"a call of {name} is not in the profile ({error!r})")


class CallCounter:
    """Counts the calls of one function in the profile that is in force."""

    def __init__(self, identity: FrameId, parameters: Parameters) -> None:
        self.identity = identity
        self.reader = SignatureReader(parameters)
        self._profile = LiveProfile.get()
        self._counts = self._profile.counts_of(identity)
        self._rehearsers = Rehearsers.get()

    @property
    def counts(self) -> FrameCounts:
        if (profile := LiveProfile.get()) is not self._profile:
            self._profile, self._counts = profile, profile.counts_of(self.identity)
        return self._counts

    def record(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        try:
            if not settings.current().record:
                return
            reading = self.reader.read(args, kwargs)
            self.counts.pending.add(reading)
            self._profile.note_change()
        except Exception as error:  # The boundary of recording: a call must never fail for it.
            _report(self.identity.name, error)

    def guard(self, local: Mapping[str, Any]) -> bool:
        """Counts a call and returns True. It is the last guard of each variant of an inner frame."""
        if self._rehearsers.current() is None:
            self.record((), local)
        return True


def _held(code: types.CodeType, values: Mapping[str, Any], constants: bool, depth: int = 0) -> Iterator[Any]:
    """Yields what tells a closure from others of the same code: names, and the code objects of the functions in it."""
    changing = assigned_cells(code)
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
    """Returns a frame's identity in the profile.

    Constants in cells count only for a top frame: an inner function's cells may hold this call's sizes.
    """
    code, original = frame.f_code, original_of(frame.f_code)
    held = list(_held(code, frame.f_locals, is_top)) if code.co_freevars else []
    names = [each for each in held if isinstance(each, str)]
    names += [frames.shown(owner)] if (owner := frames.owner_of(frame)) else []
    names += [code_digest(original)] if original.co_name == "<lambda>" else []
    digests = [code_digest(each) for each in (original, *held) if isinstance(each, types.CodeType)]
    part = code_digest(code)[:12] if code is not original else ""
    return FrameId(frames.identify(frame).name, of_inputs(names)[:12] if names else "", of_inputs(digests)[:12], part)


class EntryFrame:
    """The frame that a compiled function starts in. Its calls are counted on the way in, whether they hit or miss."""

    def __init__(self, function: Any, owner: Sequence[Any]) -> None:
        self.function = function
        self.owner = owner
        _Frames.get().entries.setdefault(id(function.__code__), weakref.WeakValueDictionary())[id(self)] = self

    @lazy.attribute
    def _frame(self) -> Any:
        code, scope = self.function.__code__, self.function.__globals__
        local = cells(self.function)
        if self.owner and code.co_varnames:
            local[code.co_varnames[0]] = self.owner[0] if code.co_argcount else tuple(self.owner)
        return types.SimpleNamespace(f_code=code, f_locals=local, f_globals=scope)

    @lazy.attribute
    def counter(self) -> CallCounter:
        return CallCounter(_identity(self._frame, is_top=True), Parameters(self.function, len(self.owner)))

    @lazy.attribute
    def key(self) -> str:
        """The lookup key of the frame's entries."""
        return frames.identify(self._frame).key

    def holds(self) -> list[Any]:
        """Returns the objects that the function belongs to, closes over or names."""
        scope = self.function.__globals__
        found = [*self.owner, *cells(self.function).values(), *map(scope.get, self.function.__code__.co_names)]
        inner = [[it.func, *it.args, it.keywords] if type(it) is functools.partial else it for it in found]
        return [it.__self__ if type(it) is types.MethodType else it for it in frames.leaves(inner)]

    @lazy.attribute
    def record(self) -> Callable[[Sequence[Any], Mapping[str, Any]], None]:
        try:
            return self.counter.record
        except Exception as error:
            _report(self.function.__qualname__, error)
            return lambda args, kwargs: None

    def starts(self, frame: Frame) -> bool:
        if frame.f_code is not self.function.__code__:
            return False
        own, given = self.function.__closure__ or (), frame.closure or ()
        same_cells = all(a is b for a, b in zip(own, given, strict=False))
        return same_cells and (not self.owner or frames.owner_of(frame) == frames.owner_of(self._frame))


class _Frames(SharedState):
    def __init__(self) -> None:
        # By the id of the code, and then by their own.
        self.entries: dict[int, weakref.WeakValueDictionary[int, EntryFrame]] = {}
        self.inner: dict[FrameId, CallCounter] = {}

    def entry_of(self, frame: Frame) -> EntryFrame | None:
        known = self.entries.get(id(frame.f_code))
        alive = (reference() for reference in (known.valuerefs() if known else ()))
        return next((each for each in alive if each is not None and each.starts(frame)), None)

    def inner_counter(self, frame: Frame) -> CallCounter:
        identity = _identity(frame, is_top=False)
        counter = self.inner.get(identity) or CallCounter(identity, _ANY_FRAME)
        return self.inner.setdefault(identity, counter) if len(self.inner) < live.MAX_FRAMES else counter


def entry_owner(frame: Frame) -> Sequence[Any] | None:
    """Returns the owner that the frame's ``EntryFrame`` was given, or None if no compiled function starts there."""
    entry = _Frames.get().entry_of(frame)
    return None if entry is None else entry.owner


class FrameCalls:
    """The call counts of a frame that has reached the callback, and this call's signature."""

    def __init__(self, frame: Frame) -> None:
        entry = _Frames.get().entry_of(frame)
        self._frame = frame
        self._is_inner = entry is None
        self._counter = entry.counter if entry else _Frames.get().inner_counter(frame)
        self.counts = self._counter.counts

    @lazy.attribute
    def signature(self) -> Signature:
        """This call's signature. A top frame's leaves out the cells, since they are not among its arguments."""
        free = () if self._is_inner else self._frame.f_code.co_freevars
        local = {name: value for name, value in self._frame.f_locals.items() if name not in free}
        with torch._C.DisableTorchFunction():
            return signature_of(ArgumentLayout(_ANY_FRAME, (), local).first_reading())

    def count_through(self, add_guard: Callable[[Callable[[Any], bool]], None]) -> None:
        """Counts this call, and the later ones that a new variant serves. ``add_guard`` adds to that variant."""
        self.counts.served = [*self.counts.served[-model.MAX_RECOMPILES :], self.signature]
        if self._is_inner:
            self._counter.guard(self._frame.f_locals)
            add_guard(self._counter.guard)
