"""Watches passes, AOTAutograd and Inductor for code of the program's that no fingerprint covers."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch._inductor.graph import GraphLowering

from preheat.compat import patches
from preheat.errors import NotReplayable
from preheat.record.account.calls import CallWatcher
from preheat.record.containment import Containment
from preheat.record.graph.facts import walked_by_settings
from preheat.replay.identity import ambient
from preheat.replay.lookup import Query


@dataclass
class Ran:
    """The program's code and the operators that it called, each by its id."""

    codes: dict[int, types.CodeType] = field(default_factory=dict)
    operators: dict[int, Any] = field(default_factory=dict)
    has_read_rank: bool = False


class UntracedCode:
    def __init__(self, query: Query, containment: Containment) -> None:
        self._query = query
        self._containment = containment
        # While this holds, the graph's key says all that went into the graph.
        self.is_covered = True
        # What ran while a graph with tensor subclasses was compiled. The frame's entry has to account for it.
        self.observed = Ran()

    @contextlib.contextmanager
    def watching(self, walked: set[int], is_observed: bool = False) -> Iterator[None]:
        """Refuses the entry if the block runs code that is neither in ``walked`` nor covered by the settings.

        Watching is slow, so it is done only where some of the program's code is known to run.
        """
        is_likely = False
        with self._containment.step():
            walked = walked | walked_by_settings(self._query)
            is_likely = is_observed or bool(walked) or ambient.OVERRIDES in self._query.ambient
        if not is_likely:
            yield
            return
        calls = CallWatcher()
        generate = GraphLowering.compile_to_module

        def generating(*args: Any, **kwargs: Any) -> Any:
            # Generating code takes longest, and calls nothing of the program's.
            with calls.paused():
                return generate(*args, **kwargs)

        with patches.GENERATE_CODE.replaced(generating), calls.watching():
            yield
        was_covered, self.is_covered = self.is_covered, False
        with self._containment.step():
            calls.check()
            ran = (frame for call in calls.real_calls.values() for frame in call.frames.values())
            if is_observed:
                self.observed.codes |= {id(frame.f_code): frame.f_code for frame in ran}
                self.observed.operators |= calls.operators
                self.observed.has_read_rank |= calls.has_read_rank
            elif unknown := [frame.f_code.co_qualname for frame in ran if id(frame.f_code) not in walked]:
                raise NotReplayable(f"{unknown[0]} ran while it was compiled, and what it reads is unknown")
            self.is_covered = was_covered
        calls.release()
