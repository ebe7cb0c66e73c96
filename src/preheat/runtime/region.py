"""The frame callback. torch's evaluator calls it for each frame that no variant in its own cache fits."""

from __future__ import annotations

import functools
import inspect
import os
import sys
import threading
import types
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

import preheat
from preheat import settings
from preheat.replay import compat, frames, trampoline, verdict
from preheat.replay.compat import Frame
from preheat.runtime import missing, observers, preference
from preheat.runtime.after_import import after_import
from preheat.runtime.serve import History, Visit

if TYPE_CHECKING:
    from preheat.profile.histogram import Signature
    from preheat.record.dynamo import Compiler
    from preheat.store.cache import Cache

_OWN_FOLDER = os.path.dirname(preheat.__file__) + os.sep
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR

_lock = threading.RLock()
# Apart from the first, which is held while tracing imports modules that may be waiting to compile something.
_regions_lock = threading.RLock()
_regions: list[Region] = []
# By id, since code objects compare by content.
_top_code: weakref.WeakValueDictionary[int, types.CodeType] = weakref.WeakValueDictionary()
_visited: weakref.WeakValueDictionary[int, types.CodeType] = weakref.WeakValueDictionary()


def stance() -> str:
    evaluator = sys.modules.get("torch._dynamo.eval_frame")
    chosen = getattr(evaluator, "_stance", None)
    return "default" if chosen is None else "forced back end" if chosen.backend is not None else str(chosen.stance)


def mark_top(code: types.CodeType) -> None:
    """The user asked for this code to be compiled, so it is, even with no tensor in sight."""
    _top_code[id(code)] = code


def _builds_named_tuple(frame: Frame) -> bool:
    """Dynamo skips these frames by a rule of their own, so no entry is ever stored for them."""
    home, name = str(frame.f_globals.get("__name__")), frame.f_code.co_name
    return (home, name) == ("collections", "_make") or (home.startswith("namedtuple_") and name == "<lambda>")


def _renew_lock() -> None:
    global _lock, _regions_lock
    _lock, _regions_lock = threading.RLock(), threading.RLock()


def _tell_origin(rewritten: types.CodeType, code: types.CodeType) -> None:
    """Dynamo looks this up for each variant of a frame that it compiles again, under any back end."""
    if (utilities := compat.loaded("torch._dynamo.utils")) is not None:
        utilities.orig_code_map[rewritten] = code


def _hand_over_to_dynamo() -> None:
    """torch.compiler.reset() clears the code objects that Dynamo knows of."""
    known = sys.modules["torch._dynamo.convert_frame"].input_codes
    for code in list(_visited.values()):
        known.add(code)
        for variant in compat.eval_frame._debug_get_cache_entry_list(code):
            _tell_origin(variant.code, code)


def _note_visit(code: types.CodeType) -> None:
    _visited[id(code)] = code
    if compat.loaded("torch._dynamo") is not None:
        sys.modules["torch._dynamo.convert_frame"].input_codes.add(code)
        _patch_torch()


@functools.cache
def _patch_torch() -> None:
    """torch.compile does this at once. It keeps Dynamo out of parts of the optimizers."""
    validates = torch.distributions.Distribution._validate_args
    sys.modules["torch._dynamo.eval_frame"].TorchPatcher.patch()
    torch.distributions.Distribution.set_default_validate_args(validates)


os.register_at_fork(after_in_child=_renew_lock)
after_import("torch._dynamo", _hand_over_to_dynamo)


class Compiled(BaseException):
    """Ends a call that was made only to compile its first frame."""


class Region:
    """All code that is compiled with one set of arguments. The evaluator keeps variants apart by this object."""

    def __init__(self, arguments: Mapping[str, Any], on_miss: str | None) -> None:
        self.arguments = arguments
        self.chosen_on_miss = on_miss
        self._compiler: Compiler | None = None
        # The recompile limit that a plan has called for.
        self.room = 0
        self.histories: weakref.WeakSet[History] = weakref.WeakSet()
        # A trial has static variants only, and writes them here.
        self.trial_cache: Cache | None = None
        # A trial that only confirms the static variants of an older recorder, and compiles none.
        self.only_confirms = False
        self.variants_served = self.compiled = 0
        self._stops_at: types.CodeType | None = None

    def for_trial(self, cache: Cache) -> Region:
        twin = self._twin()
        twin.trial_cache = cache
        return twin

    def for_confirming(self, cache: Cache) -> Region:
        twin = self.for_trial(cache)
        twin.only_confirms = True
        return twin

    def for_compiling(self, top: types.CodeType) -> Region:
        """A region that raises ``Compiled`` in place of running ``top``, or any variant before it."""
        twin = self._twin()
        twin._stops_at = top
        return twin

    def _twin(self) -> Region:
        twin = Region(self.arguments, self.chosen_on_miss)
        twin.room, twin._compiler = self.room, self._compiler
        return twin

    def has_static_variant(self, signature: Signature) -> bool:
        return any(variant.gives_way(signature) for history in list(self.histories) for variant in history.dynamic)

    def has_unconfirmed_static(self, signature: Signature) -> bool:
        with _lock:
            listed = [each for history in list(self.histories) for each in history.candidates.values()]
            return any(preference.has_unconfirmed_static(each, signature) for each in listed)

    def notice_new_entries(self) -> None:
        with _lock:
            for history in list(self.histories):
                history.notice_new_entries()

    @classmethod
    def of(cls, arguments: Mapping[str, Any], on_miss: str | None) -> Region:
        with _regions_lock:
            for region in _regions:
                if repr(region.arguments) == repr(arguments) and (region.arguments, region.chosen_on_miss) == (
                    arguments,
                    on_miss,
                ):
                    return region
            _regions.append(cls(arguments, on_miss))
            return _regions[-1]

    def on_miss(self) -> str:
        by_stance = {"eager_on_recompile": "eager", "fail_on_recompile": "stance"}
        if (session := observers.thread.session) is not None and session.is_build:
            return "compile"
        return by_stance.get(stance()) or self.chosen_on_miss or settings.current().on_miss

    def compiler(self) -> Compiler:
        if self._compiler is None:
            from preheat.record.dynamo import Compiler

            _patch_torch()
            self._compiler = Compiler(self.arguments)
        return self._compiler

    def __call__(self, frame: Frame, cache_entry: Any, frame_state: dict[Any, Any]) -> Any:
        code = frame.f_code
        is_top = _top_code.get(id(code)) is code
        is_own = code.co_filename.startswith(_OWN_FOLDER) and frame.f_globals is not vars(trampoline)
        if is_own or code.co_flags & _RESUMABLE or not code.co_flags & inspect.CO_OPTIMIZED:
            return verdict.skip(always=True)
        if not is_top and _builds_named_tuple(frame):
            return verdict.skip(always=True)
        # Dynamo looks for this caller itself, but would find us instead.
        if sys._getframe(1).f_code.co_name == "nonrecursive_disable_wrapper":
            return verdict.skip(always=False)
        with _lock:
            _note_visit(code)
            if not is_top and not frames.may_use_tensors(frame):
                return verdict.skip(always=True)
            rest = (cache_entry, frame_state)
            if torch._C._len_torch_dispatch_stack() or getattr(compat.loaded("torch._dynamo.config"), "disable", False):
                return self.compiler().unrecorded(frame, rest, is_top)
            history = frame_state.setdefault(("preheat", id(self)), History())
            self.histories.add(history)
            return self.serve(Visit(self, frame, rest, history, is_top))

    def serve(self, visit: Visit) -> Any:
        answer = visit.stored_answer() or missing.answer(visit)
        if answer.guarded_code is not None:
            _tell_origin(answer.guarded_code.code, visit.frame.f_code)
            self.variants_served += 1
        if self._stops_at is not None and (answer.guarded_code is not None or visit.frame.f_code is self._stops_at):
            raise Compiled
        return answer
