"""A frame that has reached the callback, and the options that it is to be compiled with."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from preheat import lazy, process
from preheat.compat import dynamo_if_loaded
from preheat.compat.evaluator import Frame
from preheat.replay import collector, frames
from preheat.replay.lookup import Query
from preheat.runtime.observe.calls import FrameCalls
from preheat.runtime.serve.frame_state import FrameState
from preheat.runtime.serve.turn import Turn
from preheat.store.cache import Cache

if TYPE_CHECKING:
    from preheat.record.compiler import Compiler


@process.once
def load_dynamo() -> None:
    """Imports and prepares Dynamo, without waiting for the turn."""
    with Turn.get().changing_torch(), collector.relaxed():
        dynamo_if_loaded.load()
        import preheat.record.compiler  # noqa: F401

        dynamo_if_loaded.prepare_optimizers()


class CompileOptions:
    """The arguments of one ``torch.compile``, and Dynamo set up with them."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self.arguments = arguments
        # The least number of variants that Dynamo must allow a frame, for a plan to fit.
        self.recompile_limit = 0

    @lazy.attribute
    def compiler(self) -> Compiler:
        """Dynamo, set up with the arguments. Its first use imports Dynamo, and raises for bad arguments."""
        load_dynamo()
        from preheat.record.compiler import Compiler

        # This patches Inductor's settings for a moment, which torch 2.11 would show to another thread's compile.
        with Turn.get().taken(), collector.relaxed():
            return Compiler(self.arguments)


@dataclass(frozen=True)
class Arrival:
    """One frame at the callback, because none of the variants that are loaded fits it."""

    frame: Frame
    # What the evaluator passes after the frame. Dynamo's own callback needs it.
    dynamo_args: Sequence[Any]
    # Whether this is the function that the user compiled, and not one that it calls.
    is_top: bool
    options: CompileOptions
    cache: Cache | None
    state: FrameState
    started: float = field(default_factory=time.perf_counter)

    @lazy.attribute
    def identity(self) -> frames.Identity:
        return frames.identify(self.frame)

    @property
    def name(self) -> str:
        return self.identity.name

    @lazy.attribute
    def calls(self) -> FrameCalls:
        return FrameCalls(self.frame)

    def query(self) -> Query:
        """Returns a new query, which reads the state of the process as it is from now on."""
        return Query(self.frame, self.options.arguments)

    def seconds(self) -> float:
        return time.perf_counter() - self.started
