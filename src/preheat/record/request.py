"""How one frame is to be compiled."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from preheat.entry.records import Body
from preheat.record.trace.steering import Steering
from preheat.store.cache import Cache


@dataclass(frozen=True)
class CompileRequest:
    cache: Cache | None = None
    # Variants to treat as traced already.
    earlier: Sequence[Body] = ()
    steering: Steering = field(default_factory=Steering)
    # The store has nothing like it, so a graph hit is unlikely.
    is_first: bool = False
    # Off when a stored result is in doubt. torch's own caches may hold the same mistake.
    reuse: bool = True
    # The trace confirms an entry of an older recorder, so Inductor may run with no compiler, on stored kernels.
    is_confirming: bool = False
    # Off where on_miss forbids a compile. A graph that needs a new kernel then runs eagerly, and is not stored.
    may_build: bool = True
    # May put another function in the place of each graph that is built.
    inspect: Callable[[Any], Any] | None = None
    # Held, by a graph's key, while it is compiled and published. Entering it waits for a process that holds it.
    lease: Callable[[str], AbstractContextManager[Any]] = contextlib.nullcontext
    # Called once it is clear that processes which wait for this frame will get nothing from it.
    stop_sharing: Callable[[], None] = lambda: None
