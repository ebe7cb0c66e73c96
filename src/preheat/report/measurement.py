"""Takes a report: runs the profiler, the follower and the meter together, and keeps compiling out of all three."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

from preheat import process
from preheat.compat import dynamo_if_loaded, patches
from preheat.compat.patches import Patch
from preheat.counters import Outcome
from preheat.host import events, jobs
from preheat.notices import logger
from preheat.process import SharedState
from preheat.profile import live
from preheat.replay.report_hooks import ReportHooks
from preheat.report import gpu, profiler, result
from preheat.report.causes import Causes
from preheat.report.data import DROPPED, Histograms
from preheat.report.errors import ReportError
from preheat.report.graphs import Meter
from preheat.report.ledger import WorkLedger
from preheat.report.lines import Follower
from preheat.report.result import Report
from preheat.report.rows import Eager, Graph, Rank, added_counts
from preheat.report.timeline import Timeline

# The profiler's events are added up and dropped this often, which bounds their memory.
BATCH_NANOSECONDS = 200_000_000
_RETRY_NANOSECONDS = 1_000_000
# After this many more lines and calls with no place where that is safe, the profiler stops until there is one.
MAX_OVERDUE_STEPS = 300_000
_THREAD_MARK = "preheat thread"
_STOOD_ASIDE = "What ran under the program's own torch.profiler was not measured."
INSIDE_A_PROFILER = "a report cannot begin inside torch.profiler: a thread can have only one profiler"


class Reporting(SharedState):
    """The report that is being taken, if one is."""

    def __init__(self) -> None:
        self.active: Measurement | None = None
        self.has_profiled = False
        # A forked child has its parent's profiler running, which it must stop before it starts its own.
        self.has_inherited_profiler = False
        # It cannot if that one holds CUDA events: to free them in a child ends the process.
        self.has_inherited_events = False

    def before_fork(self) -> None:
        if self.active is not None:
            self.active.before_fork()

    def after_fork_in_parent(self) -> None:
        if self.active is not None:
            self.active.after_fork_in_parent()

    def after_fork(self) -> None:
        if self.has_profiled:
            profiler.let_child_exit()
        if self.active is not None:
            self.active.abandon()


class Measurement:
    """One stretch of measuring on one thread. It listens to preheat's events, and ends in a report."""

    def __init__(self, began: float | None = None) -> None:
        self.timeline = Timeline(time.time() if began is None else began)
        self.thread = threading.get_ident()
        self._follower = Follower(self._when_due, self.timeline.missed_frames)
        self._meter = Meter()
        self._ledger = WorkLedger(self._meter, self._follower.site_at)
        self._captures = gpu.Captures(self._while_capturing)
        self._patches = contextlib.ExitStack()
        self._histograms: Histograms = {}
        self._notes: set[str] = set()
        self._overdue_steps = self._next_attempt = self._pauses = self._traces = 0
        self._is_profiling = self._is_yielding = self._has_marks = self._watches_dynamo = False
        self._is_on_gpu = self._is_forking = False

    @property
    def stands_aside(self) -> bool:
        """Whether the program's own profiler has this thread."""
        return self._is_yielding and not self._is_profiling

    def start(self, aside: bool = False) -> None:
        """Begins to measure, or with ``aside`` to wait until the program's own profiler stops."""
        reporting = Reporting.get()
        if reporting.has_inherited_events:
            raise ReportError("a report cannot begin in this child, whose parent was timing an operator on a GPU")
        if reporting.has_inherited_profiler:
            reporting.has_inherited_profiler = False
            profiler.stop()
            profiler.collect(True)
        if profiler.is_running() and not aside:
            raise ReportError(INSIDE_A_PROFILER)
        reporting.active, reporting.has_profiled = self, True
        try:
            self._start(aside)
        except BaseException:
            self._end()
            raise

    def _start(self, aside: bool) -> None:
        self._histograms = live.histograms()
        self._patches.callback(events.subscribe(self.timeline.add_event))
        ReportHooks.get().listener = self
        self._patches.callback(setattr, ReportHooks.get(), "listener", None)
        self._make_way_for_other_profilers()
        self._patches.enter_context(self._captures.watching())
        _change_clock_once_cuda_starts()
        if dynamo_if_loaded.is_loaded():
            self.watch_dynamo()
        else:
            _watch_dynamo_once_imported()
        self._meter.wrap_new_graphs()
        if aside:
            self._is_yielding = True
            self._notes.add(_STOOD_ASIDE)
        else:
            self._resume()
        self._follower.start()

    def stop(self) -> Report:
        if not self._follower.stop():
            self._notes.add("Another trace function, such as a debugger's, took over, so some lines are wrong.")
        self._end()
        return self._report()

    def _end(self) -> None:
        self._suspend()
        self._meter.stop()
        self._patches.close()
        Reporting.get().active = None

    def abandon(self) -> None:
        """Ends the measuring in a forked child, whose copy of the measurements nobody will read."""
        self._follower.stop()
        self._meter.stop()
        self._patches.close()
        if self._is_profiling and threading.get_ident() == self.thread:
            profiler.collect(False)
            Reporting.get().has_inherited_profiler, Reporting.get().has_inherited_events = True, self._is_on_gpu
        Reporting.get().active, self._is_profiling = None, False

    def before_fork(self) -> None:
        """Ends a batch that holds CUDA events, which a child could not free when it exits."""
        if self._is_profiling and self._is_on_gpu and threading.get_ident() == self.thread and not self._pauses:
            with self._not_following():
                self._is_forking = self._can_restart(sys._getframe())
                if self._is_forking:
                    self._suspend()

    def after_fork_in_parent(self) -> None:
        if self._is_forking and threading.get_ident() == self.thread:
            self._is_forking = False
            self._resume()

    def end_batch_soon(self) -> None:
        self._follower.due = 0

    def _can_restart(self, frame: FrameType) -> bool:
        return not self._captures.is_any_open() and profiler.can_restart(frame)

    def _resume(self) -> None:
        self._is_on_gpu = gpu.is_in_use() and not self._captures.is_any_open()
        if self._is_on_gpu:
            self._notes.add("Times are the GPU's, on the current stream. Work on other streams is left out.")
        profiler.start(self._is_on_gpu)
        with profiler.mark(_THREAD_MARK):
            self._is_profiling = self._meter.is_marking = True
        self._follower.due = time.time_ns() + BATCH_NANOSECONDS

    def _suspend(self) -> None:
        was_profiling, self._is_profiling, self._meter.is_marking = self._is_profiling, False, False
        try:
            if was_profiling:
                batch = profiler.stop(self._is_on_gpu and not self._captures.is_any_open())
                thread = next((each.start_tid for each in batch.roots if each.name == _THREAD_MARK), None)
                self._ledger.add(batch, thread, self._has_marks or bool(self._meter.calls))
        except Exception as error:
            # This runs between two lines of the user's program.
            logger.debug("a batch of events was lost", exc_info=True)
            self._notes.add(f"{DROPPED}the run was not measured ({type(error).__name__}: {error}).")
        self._has_marks, self._overdue_steps = False, 0
        self._meter.calls.clear()
        self._follower.forget_steps()

    def _when_due(self, frame: FrameType | None) -> None:
        """Starts a new batch where that is safe. Until then this is called at every step."""
        self._overdue_steps += 1
        if frame is not None and not (self._is_yielding or self._is_forking) and time.time_ns() > self._next_attempt:
            self._next_attempt = time.time_ns() + _RETRY_NANOSECONDS
            if self._can_restart(frame):
                self._suspend()
                if not profiler.is_running():
                    self._resume()
        if self._overdue_steps > MAX_OVERDUE_STEPS:
            if self._is_profiling:
                self._notes.add(f"{DROPPED}a very long call was not measured, to bound memory.")
            self._suspend()

    def _make_way_for_other_profilers(self) -> None:
        def patch(place: Patch, yields: bool) -> None:
            original = getattr(place.owner, place.name)

            def call(*args: Any, **kwargs: Any) -> Any:
                self._is_yielding, self._follower.due = yields, 0
                if yields and threading.get_ident() == self.thread:
                    self._notes.add(_STOOD_ASIDE)
                    with self._not_following():
                        self._suspend()
                return original(*args, **kwargs)

            self._patches.enter_context(place.replaced(call))

        patch(patches.PREPARE_PROFILER, yields=True)
        patch(patches.ENABLE_PROFILER, yields=True)
        patch(patches.DISABLE_PROFILER, yields=False)

    @contextlib.contextmanager
    def _not_following(self) -> Iterator[None]:
        is_following = sys.gettrace() is self._follower.trace
        if is_following:
            sys.settrace(None)
        try:
            yield
        finally:
            if is_following and Reporting.get().active is self:
                sys.settrace(self._follower.trace)

    def _is_measuring_here(self) -> bool:
        # A GPU's backward runs on a thread of autograd's, which inherits the profiler while the caller waits.
        is_ours = threading.get_ident() == self.thread or (profiler.is_in_backward() and profiler.is_running())
        return is_ours and not self._pauses

    @contextlib.contextmanager
    def _while_capturing(self) -> Iterator[None]:
        """Leaves out what a thread puts into a CUDA graph, since none of it runs then."""
        if not self._is_measuring_here():
            yield
            return
        if self._meter.is_marking and not profiler.is_in_backward():
            self._notes.add("The CUDA graphs that the program captures and replays by itself were not measured.")
        profiler.collect(False)
        self._pauses = 1
        try:
            yield
        finally:
            profiler.collect(True)
            self._pauses = 0

    def on_graph_call(
        self, program: str, caller: FrameType, inputs: Sequence[Any], run: Callable[[], Sequence[Any]]
    ) -> Sequence[Any]:
        return self._meter.run(program, caller, inputs, run)

    @contextlib.contextmanager
    def on_own_work(self) -> Iterator[None]:
        """Pauses the measuring. What is run in order to trace, compile or load is not the program's work."""
        if not self._is_measuring_here():
            yield
            return
        started, traces = time.perf_counter(), self._traces
        with self._not_following(), profiler.mark(profiler.COMPILING):
            was_marking, self._meter.is_marking, self._pauses = self._meter.is_marking, False, 1
            profiler.collect(not self._is_profiling)
            try:
                yield
            finally:
                profiler.collect(True)
                self._meter.is_marking, self._pauses, self._has_marks = was_marking, 0, True
                if self._traces > traces:
                    self.timeline.compile_seconds += time.perf_counter() - started
                else:
                    self.timeline.load_seconds += time.perf_counter() - started
                self._meter.wrap_new_graphs()

    def watch_dynamo(self) -> None:
        """Makes the measuring pause for each compile by Dynamo.

        This takes a patch, since ``torch.compiler.reset()`` removes callbacks that are registered in the usual way.
        """
        if self._watches_dynamo:
            return
        from preheat.record.trace import graph_notes

        graph_notes.install()
        self._watches_dynamo = True
        announce = patches.ANNOUNCE_COMPILE.owner.install_callbacks

        @contextlib.contextmanager
        def compiling(owner: Any, trigger: Any, *args: Any, **kwargs: Any) -> Iterator[None]:
            is_stock, started = self._is_measuring_here(), time.time()
            is_trace, graphs = trigger.name == "DYNAMO", len(ReportHooks.get().figures)
            frame = ReportHooks.get().last_traced if is_trace else f"({trigger.name.lower().replace('_', ' ')})"
            try:
                with self.on_own_work(), announce(owner, trigger, *args, **kwargs):
                    self._traces += 1
                    yield
            finally:
                if is_stock:
                    outcome = (
                        Outcome.TRACED if is_trace and len(ReportHooks.get().figures) == graphs else Outcome.COMPILE
                    )
                    self.timeline.add(started, time.time() - started, frame, outcome)

        self._patches.enter_context(patches.ANNOUNCE_COMPILE.replaced(compiling))

    def _eager_rows(self) -> Iterator[Eager]:
        causes = Causes(self._meter.stored.breaks(), bool(self.timeline.missed_frames - self._follower.seen_missing))
        for number, spent in self._ledger.spent.items():
            site = self._follower.sites[number]
            if not site.importing:
                yield Eager(
                    **causes.explain(site),
                    operators=spent.calls.total(),
                    seconds=spent.nanoseconds / 1e9,
                    flops=spent.flops,
                    calls=added_counts(spent.calls),
                )

    def _graph_rows(self) -> Iterator[Graph]:
        for graph in self._meter.graphs.values():
            if graph.calls:
                yield Graph(**{name: getattr(graph, name) for name in Graph.__struct_fields__})
                self._ledger.uncounted.update(graph.figures.uncounted if graph.figures else ())
                if graph.figures is None:
                    self._notes.add(
                        "Some graphs were compiled where preheat did not see them. "
                        "Their figures are those of the operators that they call, without fused kernels."
                    )

    def _report(self) -> Report:
        if self._meter.has_other_threads:
            self._notes.add("Graphs also ran on other threads. Only the thread that takes a report is measured.")
        before = {
            frame: {label: [(value, -calls) for value, calls in pairs] for label, pairs in labels.items()}
            for frame, labels in self._histograms.items()
        }
        graphs = list(self._graph_rows())
        report = Report(
            graphs=graphs,
            uncaptured=list(self._eager_rows()),
            timeline=self.timeline.served,
            misses=added_counts(self.timeline.misses),
            histograms=result.added_histograms([live.histograms(), before]),
            uncounted=list(self._ledger.uncounted),
            notes=list(self._notes),
        )
        rank = Rank(
            job=jobs.name(),
            rank=self.timeline.rank(),
            in_graphs=report.in_graphs,
            total=report.total,
            graph_calls=report.graph_calls,
            hits=self.timeline.outcomes[Outcome.DIRECT_HIT] + self.timeline.outcomes[Outcome.GRAPH_HIT],
            compiles=self.timeline.outcomes[Outcome.COMPILE],
            compile_seconds=self.timeline.compile_seconds,
            load_seconds=self.timeline.load_seconds,
        )
        report.ranks.append(rank)
        return report


@process.once
def _change_clock_once_cuda_starts() -> None:
    def change() -> None:
        if (active := Reporting.get().active) is not None:
            active.end_batch_soon()

    gpu.when_cuda_starts(change)


@process.once
def _watch_dynamo_once_imported() -> None:
    def watch() -> None:
        if (active := Reporting.get().active) is not None:
            active.watch_dynamo()

    dynamo_if_loaded.when_loaded(watch)
