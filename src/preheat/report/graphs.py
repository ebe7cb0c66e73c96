"""Marks each call of a compiled graph in the profile, and works out its figures from the sizes of its inputs."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any, TypeVar

import torch

from preheat.compat import dynamo_if_loaded
from preheat.entry.digest import of_inputs
from preheat.entry.figures import Break, Figures
from preheat.entry.records import Entry
from preheat.errors import StoreError
from preheat.host import stores
from preheat.replay.identity.fingerprint import name_of
from preheat.replay.report_hooks import ReportHooks
from preheat.report import profiler
from preheat.report.lines import frame_name, unwatched
from preheat.report.rows import Input, Work, added_inputs
from preheat.store.objects import open_record
from preheat.wording import short_path

T = TypeVar("T")

# The sizes of these are read at each call.
_MAX_INPUTS = 8


@dataclass
class Totals:
    """The calls of one graph, and their work added up."""

    id: str
    name: str
    file: str
    line: int
    figures: Figures | None
    calls: int = 0
    backward_calls: int = 0
    bytes: int = 0
    forward: Work = Work()  # noqa: RUF009  (It is frozen.)
    backward: Work = Work()  # noqa: RUF009
    inputs: tuple[Input, ...] = ()
    # Where those are among the graph's inputs, and their shapes at the last call.
    _positions: list[int] | None = None
    _shapes: list[tuple[int, ...]] | None = None

    def note_sizes(self, inputs: Sequence[Any]) -> None:
        with torch._C.DisableTorchFunction():
            if self._positions is None:
                self._positions = [index for index, each in enumerate(inputs) if _is_data(each)][:_MAX_INPUTS]
            tensors = [inputs[index] for index in self._positions]
            if (shapes := [tuple(each.shape) for each in tensors]) != self._shapes:
                dtypes = (str(each.dtype).removeprefix("torch.") for each in tensors)
                self.inputs, self._shapes = added_inputs(self.inputs, tuple(map(Input, dtypes, shapes, shapes))), shapes


def _is_data(value: Any) -> bool:
    """Returns whether a value is a tensor whose shape is worth showing."""
    if not isinstance(value, torch.Tensor) or isinstance(value, torch.nn.Parameter) or value.is_nested:
        return False
    return bool(value.shape) and all(type(size) is int for size in value.shape)


@dataclass(slots=True)
class MarkedCall:
    """One call of a graph, which is a marked range in the profiler's events."""

    graph: Totals
    flops: int | None
    bytes: int | None
    backward_flops: int | None
    # The numbers of the nodes that it added to autograd's graph.
    nodes: range = range(0)
    backward_starts_at: int | None = None
    # The part of backward_flops that no operator in the profile has accounted for yet.
    unseen_flops: int = 0


@functools.lru_cache(maxsize=4096)
def _evaluate(formula: str, names: tuple[str, ...], sizes: tuple[Any, ...]) -> int | None:
    """Returns a formula's value for these sizes, or None. Formulas come from entries, which are trusted as code."""
    try:
        return int(eval(formula, {"math": math, "torch": torch}, dict(zip(names, sizes, strict=True))))
    except Exception:
        return None


def _amounts(figures: Figures | None, inputs: Sequence[Any]) -> tuple[int | None, int | None, int | None]:
    """Returns the FLOPs, bytes and backward FLOPs of one call. Each is None if it is not known."""
    sizes = tuple(inputs[i] if i < len(inputs) else None for i in figures.sizes.values()) if figures else ()
    if figures is None or not all(type(size) is int for size in sizes):
        return None, None, None
    at = functools.partial(_evaluate, names=tuple(figures.sizes), sizes=sizes)
    return at(figures.flops), at(figures.bytes), at(figures.backward_flops)


def _name(frame: Any) -> str:
    with contextlib.suppress(LookupError):
        if frame.f_globals.get("__name__") == dynamo_if_loaded.STAND_INS:
            # Dynamo starts one of torch's own modules from a wrapper.
            model = frame.f_locals["fn"]
            return name_of(model if hasattr(model, "__qualname__") else type(model))
    return frame_name(frame)


class EntryFigures:
    """What the entries that this process has used say of their graphs and breaks."""

    def __init__(self) -> None:
        self._read: set[str] = set()
        self._figures: dict[str, Figures] = {}
        self._breaks: list[Break] = []

    def _catch_up(self) -> None:
        cache = stores.current()
        for key in [key for key in list(ReportHooks.get().entries) if key not in self._read] if cache else ():
            assert cache is not None
            self._read.add(key)
            with contextlib.suppress(OSError, StoreError):
                entry = open_record(cache.store.get(key) or b"", key, Entry)
                self._breaks += entry.breaks
                if entry.program and entry.figures:
                    self._figures[entry.program] = entry.figures

    def figures(self, program: str) -> Figures | None:
        self._catch_up()
        return self._figures.get(program)

    def breaks(self) -> list[Break]:
        self._catch_up()
        return [*self._breaks, *ReportHooks.get().breaks]


class Meter:
    """Marks and counts the calls of graphs.

    A graph that Dynamo compiled is wrapped in the global that holds it. A stored graph reports its own calls.
    """

    def __init__(self) -> None:
        self.stored = EntryFigures()
        self.graphs: dict[tuple[str, int], Totals] = {}
        # By the name of their mark, until the ledger takes them.
        self.calls: dict[str, MarkedCall] = {}
        self.is_marking = False
        self.has_other_threads = False
        self._thread = threading.get_ident()
        self._serial = itertools.count()
        self._wrapped: dict[str, tuple[dict[str, Any], Any]] = {}

    def stop(self) -> None:
        self.is_marking = False
        for name, (scope, wrapper) in list(self._wrapped.items()):
            if name in scope and scope[name] is wrapper:
                scope[name] = wrapper._torchdynamo_orig_callable
        self._wrapped.clear()

    def wrap_new_graphs(self) -> None:
        for scope, name in dynamo_if_loaded.graph_globals():
            if name not in self._wrapped:
                scope[name] = self._wrapper(name, scope[name])
                self._wrapped[name] = (scope, scope[name])

    def _wrapper(self, name: str, graph: Callable[..., Any]) -> Any:
        @unwatched
        def measured(*inputs: Any) -> Any:
            return self.run(name, sys._getframe(1), inputs, functools.partial(graph, *inputs))

        # Dynamo and preheat find the wrapped graph by these attributes.
        vars(measured).update(_torchdynamo_orig_callable=graph, _torchdynamo_wrapper_id=id(measured))
        return measured

    def _graph(self, source: str, frame: FrameType) -> Totals:
        """Returns the totals of a graph that ``frame`` calls.

        ``source`` is the name of Dynamo's global, or the digest of a stored graph, which functions may share.
        """
        key = (source, id(frame.f_code))
        if key not in self.graphs:
            is_live = source.startswith(dynamo_if_loaded.GRAPH_PREFIX)
            figures = ReportHooks.get().figures.get(source) if is_live else self.stored.figures(source)
            name = _name(frame)
            file, line = short_path(frame.f_code.co_filename), frame.f_code.co_firstlineno
            identity = of_inputs(name, line, figures.identity if figures else source)[:16]
            self.graphs[key] = Totals(identity, name, file, line, figures)
        return self.graphs[key]

    def run(self, source: str, caller: FrameType, inputs: Sequence[Any], run: Callable[[], T]) -> T:
        """Runs a graph under a mark in the profile. ``caller`` is the rewritten code that calls it."""
        if threading.get_ident() != self._thread:
            self.has_other_threads = True
            return run()
        if not self.is_marking:
            return run()
        # A graph's own Python needs no following, and a graph inside it is part of it.
        trace, self.is_marking = sys.gettrace(), False
        is_ours = getattr(trace, "__module__", None) == unwatched.__module__
        if is_ours:
            sys.settrace(None)
        try:
            graph, name = self._graph(source, caller), f"{profiler.GRAPH}{next(self._serial)}"
            graph.note_sizes(inputs)
            call = self.calls[name] = MarkedCall(graph, *_amounts(graph.figures, inputs))
            first = profiler.next_node_number()
            with profiler.mark(name):
                result = run()
            call.nodes = range(first, profiler.next_node_number())
            return result
        finally:
            self.is_marking = True
            if is_ours:
                sys.settrace(trace)
