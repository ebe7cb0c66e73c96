"""The context manager that ``measure()`` returns."""

from __future__ import annotations

import threading
from types import TracebackType
from typing import TYPE_CHECKING

from msgspec.structs import replace

from preheat.process import SharedState
from preheat.report.errors import ReportError
from preheat.report.result import Report, combine, varying

if TYPE_CHECKING:
    from preheat.report.measurement import Measurement


class _OpenSessions(SharedState):
    def __init__(self) -> None:
        self.outermost_first: list[Session] = []


class Session:
    """Measures a block. A nested session pauses the outer one, and adds its result to that one's when it ends."""

    def __init__(self, began: float | None = None) -> None:
        self._began = began
        self._report = Report()
        self._parts: list[Report] = []
        self._measurement: Measurement | None = None

    def _start(self, aside: bool = False) -> None:
        from preheat.report.measurement import Measurement

        self._measurement = Measurement(self._began)
        self._began = self._measurement.timeline.began
        self._measurement.start(aside)

    def __enter__(self) -> Report:
        from preheat.compat import version

        if untested := version.why_untested():
            raise ReportError(f"{untested}, so no report can be taken")
        from preheat.report import measurement

        active, sessions = measurement.Reporting.get().active, _OpenSessions.get().outermost_first
        if active is None:
            # Any that are left belong to the process that this one was forked from.
            sessions.clear()
        elif active.thread != threading.get_ident():
            raise ReportError("a report is being taken on another thread, and a process can take only one at a time")
        elif active.stands_aside:
            raise ReportError(measurement.INSIDE_A_PROFILER)
        else:
            sessions[-1]._parts.append(active.stop())
        self._report, self._parts = Report(), []
        try:
            self._start()
        except BaseException:
            if sessions:
                sessions[-1]._start()
            raise
        sessions.append(self)
        return self._report

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        from preheat.report import measurement

        active, sessions = measurement.Reporting.get().active, _OpenSessions.get().outermost_first
        if active is None or active is not self._measurement:
            return
        aside = active.stands_aside
        whole = combine([*self._parts, active.stop()])
        whole.ranks = [replace(rank, runs=1) for rank in whole.ranks]
        for name in Report.__struct_fields__:
            setattr(self._report, name, getattr(whole, name))
        # The outer report gets every size, since one that is fixed in this block may vary in that one.
        self._report.histograms = varying(whole.histograms)
        sessions.remove(self)
        if sessions:
            sessions[-1]._parts.append(whole)
            sessions[-1]._start(aside)
