"""When a report can be timed by the GPU's clock, which takes a CUDA event before and after each operator."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from preheat.compat import patches
from preheat.report.lines import unwatched


def is_in_use() -> bool:
    """Returns whether the program has used the current GPU. Before that, an event would take memory on it.

    It would also start CUDA, after which the program could not use CUDA in a child that it forks.
    """
    return bool(torch.cuda.is_initialized() and torch._C._cuda_hasPrimaryContext(torch.cuda.current_device()))


def when_cuda_starts(action: Callable[[], None]) -> None:
    torch.cuda._lazy_call(action)


class Captures:
    """Knows whether a CUDA graph is being captured, on any thread.

    To wait for an event then spoils the capture. An event that is recorded in one has no time, since nothing runs.
    """

    def __init__(self, around: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
        self._around = around
        self._open: dict[int, contextlib.ExitStack] = {}

    def is_any_open(self) -> bool:
        # A capture that began before the report, or in C++, shows only on its own stream.
        return bool(self._open) or (is_in_use() and bool(torch.cuda.is_current_stream_capturing()))

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Runs each capture in the block inside the context ``around()``."""
        begin, end = (getattr(each.owner, each.name) for each in (patches.BEGIN_CAPTURE, patches.END_CAPTURE))

        @unwatched
        def begin_capture(graph: Any, *args: Any, **kwargs: Any) -> None:
            with contextlib.ExitStack() as stack:
                stack.enter_context(self._around())
                stack.callback(self._open.pop, id(graph), None)
                self._open[id(graph)] = stack
                begin(graph, *args, **kwargs)
                self._open[id(graph)] = stack.pop_all()

        @unwatched
        def end_capture(graph: Any, *args: Any, **kwargs: Any) -> None:
            with self._open.get(id(graph), contextlib.nullcontext()):
                end(graph, *args, **kwargs)

        with (
            patches.BEGIN_CAPTURE.replaced(functools.wraps(begin)(begin_capture)),
            patches.END_CAPTURE.replaced(functools.wraps(end)(end_capture)),
        ):
            try:
                yield
            finally:
                for stack in list(self._open.values()):
                    stack.close()
