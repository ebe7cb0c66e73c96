"""Calls a compiled function with made-up sizes."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any

from preheat.compat import evaluator
from preheat.compat.evaluator import Verdict
from preheat.profile.histogram import Signature
from preheat.replay.devices import machine
from preheat.runtime.ahead.made_up_inputs import resized
from preheat.runtime.observe.calls import EntryFrame
from preheat.runtime.observe.outermost import OuterCall
from preheat.runtime.serve.answers import Answer, Hit, Miss
from preheat.runtime.serve.arrival import Arrival
from preheat.runtime.serve.policies import Policy
from preheat.runtime.serve.region import Region
from preheat.store.cache import Cache


class _Stop(BaseException):
    """Ends a call that was made only to compile its first graph."""


class _StoppingRegion(Region):
    """Raises ``_Stop`` in place of running the code ``top``, or any variant before it."""

    def __init__(self, region: Region, top: CodeType) -> None:
        super().__init__(region.options, region.policy, region.cache)
        self._top = top

    def serve(self, arrival: Arrival) -> Verdict:
        answer = super().serve(arrival)
        if answer.guarded_code is not None or arrival.frame.f_code is self._top:
            raise _Stop
        return answer


class _NoteMiss(Policy):
    has_missed = False

    def on_hit(self, arrival: Arrival, hit: Hit) -> Verdict:
        return hit.verdict

    def confirm(self, arrival: Arrival, miss: Miss) -> Answer:
        raise _Stop

    def decide(self, arrival: Arrival, miss: Miss) -> Answer:
        self.has_missed = True
        raise _Stop


@dataclass(frozen=True)
class ExampleCall:
    """A real call of a compiled function, whose arguments are resized for made-up calls."""

    top: EntryFrame
    region: Region
    entry: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    @property
    def outer(self) -> OuterCall:
        return OuterCall(self.top, self.args, self.kwargs)

    def again(self, signature: Signature, region: Region | None = None) -> float:
        """Makes the call with another signature, and returns the seconds that it took."""
        return self._timed(signature, region or self.region)

    def eagerly(self, signature: Signature) -> float:
        return self._timed(signature, None)

    def _timed(self, signature: Signature, region: Region | None) -> float:
        args, kwargs = resized(self.top.counter.reader.parameters, self.args, self.kwargs, signature)
        started = _clock()
        prior = evaluator.eval_frame.set_eval_frame(region)
        try:
            self.entry(*args, **kwargs)
        finally:
            evaluator.eval_frame.set_eval_frame(prior)
        return _clock() - started

    def compile_only(self, signature: Signature, region: Region | None = None) -> None:
        """Compiles or loads the first graph of the call, and runs none of it."""
        with contextlib.suppress(_Stop):
            self.again(signature, _StoppingRegion(region or self.region, self.top.function.__code__))

    def lacks_entry(self, signature: Signature, cache: Cache) -> bool:
        """Returns whether the call's first frame would miss. Nothing is compiled or run, and nothing counts."""
        policy = _NoteMiss()
        self.compile_only(signature, Region(self.region.options, lambda: policy, lambda: cache))
        return policy.has_missed


def _clock() -> float:
    machine.synchronize()
    return time.perf_counter()
