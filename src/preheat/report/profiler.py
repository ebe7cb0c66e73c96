"""Sees operators through torch's profiler, which changes neither dispatch nor guards, and reads its events."""

from __future__ import annotations

import ctypes
import functools
import os
import re
from types import FrameType
from typing import Any

import torch
from torch._C import _autograd, _profiler

from preheat.compat import dynamo_if_loaded
from preheat.compat.call_stack import PLAIN_CALLERS, TORCH_FOLDER
from preheat.fx import GraphError, operator_flops
from preheat.fx.operators import DENSE_LAYOUTS, has_formula, has_users_formula
from preheat.replay.bytecode import is_replayed
from preheat.report.lines import stack_of

GRAPH = "preheat graph "
COMPILING = "preheat compiling"
NODE = "autograd::engine::evaluate_function: "

_CPU = {_profiler.ProfilerActivity.CPU}

mark = _profiler._RecordFunctionFast
collect = _autograd._enable_record_function
next_node_number = _autograd._get_sequence_nr
is_running = _autograd._profiler_enabled


def start(on_gpu: bool) -> None:
    """Starts the profiler. With ``on_gpu``, it records a CUDA event on the current stream at both ends of an event."""
    state = _profiler.ProfilerState.KINETO_GPU_FALLBACK if on_gpu else _profiler.ProfilerState.KINETO
    details = _profiler._ExperimentalConfig(disable_external_correlation=True)
    config = _profiler.ProfilerConfig(state, True, False, False, False, False, details)
    # Unless it is told otherwise when it is first used, Kineto prints a line at each start and stop.
    was_set = "KINETO_LOG_LEVEL" in os.environ
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    try:
        _autograd._prepare_profiler(config, _CPU)
    finally:
        if not was_set:
            del os.environ["KINETO_LOG_LEVEL"]
    # Without the user's own scopes, which may stay open for the whole of a program.
    _autograd._enable_profiler(config, _CPU, {_profiler.RecordScope.FUNCTION, _profiler.RecordScope.BACKWARD_FUNCTION})


def stop(on_gpu: bool = False) -> Batch:
    """Stops the profiler. With ``on_gpu``, the batch's times are read from the CUDA events."""
    return Batch(_autograd._disable_profiler(), on_gpu)


def let_child_exit() -> None:
    """Makes a forked child end without the C++ destructors that it inherited.

    One of the profiler's waits for a thread that only the parent has. Python's own exit is complete by then.
    """
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):
        # The last to be registered runs first: C's streams are flushed, and then _exit is given the status.
        libc.on_exit(libc["_exit"], None)
        libc["__cxa_atexit"](libc.fflush, None, None)


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def can_restart(frame: FrameType) -> bool:
    """Returns whether the profiler can be stopped and started again while ``frame`` runs.

    An event that began before a restart and ended after it would write to memory that torch has freed.
    """
    if is_in_backward():
        return False
    rewritten = dynamo_if_loaded.rewritten_code()
    for code in (each.f_code for each in stack_of(frame)):
        if code.co_filename.startswith(TORCH_FOLDER) and not code.co_filename.startswith(PLAIN_CALLERS):
            return False
        # torch keeps an event open around each frame that runs rewritten code.
        if code in rewritten or is_replayed(code):
            return False
        if code.co_name == "__torch_dispatch__":
            return False
    return True


@functools.cache
def is_operator(name: str) -> bool:
    return bool(re.fullmatch(r"\w+::\w+", name)) and not name.startswith("profiler::")


def operators_in(event: Any) -> int:
    return sum(1 if is_operator(each.name) else operators_in(each) for each in event.children)


def _has_sparse(argument: Any) -> bool:
    if isinstance(argument, list):
        return any(map(_has_sparse, argument))
    return getattr(argument, "layout", torch.strided) not in DENSE_LAYOUTS


class Batch:
    """The events between one start and stop."""

    def __init__(self, result: Any, on_gpu: bool) -> None:
        self.roots = result.experimental_event_tree()
        self.uncounted: set[str] = set()
        self._result = result
        self._on_gpu = on_gpu
        self._may_have_flops: dict[str, bool] = {}

    @functools.cached_property
    def _details(self) -> dict[int, Any]:
        """The profiler's flat events by id. They hold lists of numbers, such as strides, that the tree lacks."""
        return {each.correlation_id(): each for each in self._result.events()}

    def nanoseconds(self, event: Any) -> int:
        """Returns how long an event took. On a GPU, this waits until the work that it queued has run."""
        # It is negative if the two CUDA events cannot be compared.
        microseconds = self._details[event.correlation_id].cuda_elapsed_us() if self._on_gpu else -1
        return int(event.duration_time_ns if microseconds < 0 else microseconds * 1000)

    def _arguments(self, event: Any) -> list[Any]:
        def shape(value: Any) -> Any:
            return tuple(map(shape, value)) if isinstance(value, list) else getattr(value, "sizes", value)

        given = [shape(each) for each in event.extra_fields.inputs]
        numbers = self._details[event.correlation_id].concrete_inputs() if None in given else ()
        return [numbers[i] if each is None and i < len(numbers) else each for i, each in enumerate(given)]

    def _is_heavy(self, name: str) -> bool:
        if name not in self._may_have_flops:
            self._may_have_flops[name] = is_operator(name) and (has_formula(name) or operator_flops(name, ()) is None)
        return self._may_have_flops[name]

    def flops(self, event: Any) -> int:
        """Returns the FLOPs of the outermost operators that have a formula, at or below an event."""
        name = event.name
        if name == COMPILING:
            return 0
        if not self._is_heavy(name):
            return self.flops_below(event)
        is_sparse = _has_sparse(event.extra_fields.inputs) and not has_users_formula(name)
        try:
            flops = None if is_sparse else operator_flops(name, self._arguments(event))
        except GraphError:
            flops = None
        if flops is not None:
            return int(flops)
        before = set(self.uncounted)
        if not (below := self.flops_below(event)):
            # Name this operator as uncounted, and not the operators that it calls.
            self.uncounted = before | {f"{name} (sparse)" if is_sparse else name}
        return below

    def flops_below(self, event: Any) -> int:
        return sum(self.flops(each) for each in event.children if not each.name.startswith((GRAPH, NODE)))
