"""The frame callback. torch's evaluator calls it for each frame that none of its loaded variants fits."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch

from preheat import settings
from preheat.bundle import usage
from preheat.compat import dynamo_if_loaded
from preheat.compat.evaluator import Frame, Verdict
from preheat.host import stores
from preheat.replay import frames, verdict
from preheat.replay.report_hooks import ReportHooks
from preheat.runtime.observe import outermost
from preheat.runtime.serve import faults, known_code, search
from preheat.runtime.serve.answers import Eager, Hit, Miss, Ready, Skip
from preheat.runtime.serve.arrival import Arrival, CompileOptions
from preheat.runtime.serve.eager import repeats
from preheat.runtime.serve.eager.follower import Follower
from preheat.runtime.serve.eager.repeats import Repeat
from preheat.runtime.serve.frame_state import FrameState
from preheat.runtime.serve.policies import Policy
from preheat.runtime.serve.turn import Turn
from preheat.store.cache import Cache


class Region:
    """All code that is compiled with one set of arguments. The evaluator keeps variants apart by this object.

    ``policy`` and ``cache`` are asked at each lookup, since settings and stances change while a program runs.
    """

    def __init__(
        self,
        options: CompileOptions,
        policy: Callable[[], Policy],
        cache: Callable[[], Cache | None] = stores.current,
    ) -> None:
        self.options = options
        self.policy = policy
        self.cache = cache
        self._state_key = f"preheat {id(self)}"
        # By the id of the code, which outlives its state.
        self._states: weakref.WeakValueDictionary[int, FrameState] = weakref.WeakValueDictionary()

    def serve(self, arrival: Arrival) -> Verdict:
        """Looks the frame up, and lets the policy decide what comes of that. This is the main path."""
        policy = self.policy()
        found = search.find(arrival, policy.max_listing_age)
        match policy.on_miss(arrival, found) if isinstance(found, Miss) else found:
            case Hit() as hit:
                return policy.on_hit(arrival, hit)
            case Eager() as eager if isinstance(found, Miss):
                _remember(arrival, found, eager, policy)
                return _run(eager)
            case Skip(answer) | Ready(answer):
                return answer

    def __call__(self, frame: Frame, cache_entry: Any, kept_by_evaluator: dict[Any, Any]) -> Verdict:
        state: FrameState | None = kept_by_evaluator.get(self._state_key)
        if state is not None and state.repeats and (remembered := self._remembered(state, frame)):
            return _run(remembered.answer)
        code, dynamo_args = frame.f_code, (cache_entry, kept_by_evaluator)
        if known_code.is_never_compiled(frame):
            return verdict.skip(always=True)
        # Dynamo looks for this caller itself, but would find us instead.
        if sys._getframe(1).f_code.co_name == "nonrecursive_disable_wrapper":
            return verdict.skip(always=False)
        known_code.note_visit(code)
        is_top = known_code.is_top(code)
        if not is_top and not frames.may_use_tensors(frame):
            return verdict.skip(always=True)
        if torch._C._len_torch_dispatch_stack() or dynamo_if_loaded.setting("disable"):
            with Turn.get().taken():
                return self.options.compiler.unrecorded(frame, dynamo_args, is_top)
        usage.start()
        with ReportHooks.get().own_work():
            state = self._state_in(kept_by_evaluator, code)
            answer = self.serve(Arrival(frame, dynamo_args, is_top, self.options, self.cache(), state))
        if answer.guarded_code is not None:
            dynamo_if_loaded.note_origin(answer.guarded_code.code, code)
        return answer

    def _remembered(self, state: FrameState, frame: Frame) -> Repeat | None:
        try:
            with torch._C.DisableTorchFunction():
                repeat = state.repeats.get(repeats.key_of(frame))
                return repeat if repeat and repeat.holds(frame, (self.policy(), settings.current())) else None
        except Exception:  # An argument may refuse to be read in any way. Its call is then looked up.
            return None

    def is_repeated_miss(self, frame: Frame) -> bool:
        """Returns whether a frame is known to miss, so that the evaluator need not try its variants."""
        state = self._states.get(id(frame.f_code))
        if state is None or state.has_traced or not state.repeats:
            return False
        repeat = self._remembered(state, frame)
        return repeat is not None and repeat.covers_variants and repeat.answer.is_miss

    def _state_in(self, kept_by_evaluator: dict[Any, Any], code: CodeType) -> FrameState:
        key = self._state_key
        state: FrameState = kept_by_evaluator.get(key) or kept_by_evaluator.setdefault(key, FrameState())
        self._states[id(code)] = state
        return state

    def frame_states(self) -> list[FrameState]:
        return [state for reference in self._states.valuerefs() if (state := reference()) is not None]


def _run(eager: Eager) -> Verdict:
    if eager.is_miss:
        outermost.note_eager()
    return eager.verdict


def _remember(arrival: Arrival, miss: Miss, eager: Eager, policy: Policy) -> None:
    """Lets calls like this one skip the lookup, and has the stores watched for an entry that fits them."""

    def remember() -> None:
        Follower.get().watch(arrival, miss.query.code, eager.is_miss)
        if not miss.is_doubtful:
            with torch._C.DisableTorchFunction():
                terms = (policy, settings.current())
                repeat = repeats.of(miss, eager, terms, arrival.started, arrival.state.has_variants_beyond)
                arrival.state.remember(repeats.key_of(arrival.frame), repeat, arrival.started)

    # Any fault in these entries has been reported by the lookup.
    faults.caught(remember, [])
