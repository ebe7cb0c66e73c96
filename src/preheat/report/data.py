"""What a report holds, and the totals that follow from that. ``Report`` adds the ways to show and save it."""

from __future__ import annotations

from msgspec import Struct

from preheat.report import rows
from preheat.report.rows import Eager, Graph, Kind, Rank, Served, Shares, Work

MAX_TIMELINE = 2000
# Each note on work that was dropped begins with this. Saved reports are known by it too.
DROPPED = "Part of "

# By frame, then by a label such as "x.size(0)": each value with its number of calls.
Histograms = dict[str, dict[str, list[tuple[int | float, int]]]]


class ReportData(Struct, kw_only=True):
    graphs: list[Graph] = []
    uncaptured: list[Eager] = []
    ranks: list[Rank] = []
    timeline: list[Served] = []
    misses: dict[str, int] = {}
    histograms: Histograms = {}
    # Heavy operators that have no FLOP formula.
    uncounted: list[str] = []
    # What the measurement left out.
    notes: list[str] = []

    def __post_init__(self) -> None:
        self.graphs = sorted(rows.added(self.graphs), key=lambda row: (-row.work.seconds, row.key))
        self.uncaptured = sorted(rows.added(self.uncaptured), key=lambda row: (-row.seconds, row.key))
        self.ranks = sorted(rows.added(self.ranks), key=lambda row: row.key)
        self.timeline = sorted(self.timeline, key=lambda each: (each.start, each.frame))[:MAX_TIMELINE]
        self.uncounted, self.notes = sorted(set(self.uncounted)), sorted(set(self.notes))

    @property
    def in_graphs(self) -> Work:
        return sum((graph.work for graph in self.graphs), Work())

    @property
    def outside(self) -> Work:
        """The part of the eager work that was not under torch.compile at all."""
        return sum((row.work for row in self.uncaptured if row.kind is Kind.OUTSIDE), Work())

    @property
    def total(self) -> Work:
        return sum((row.work for row in self.uncaptured), self.in_graphs)

    @property
    def captured(self) -> Shares:
        return self.in_graphs.of(self.total)

    @property
    def is_partial(self) -> bool:
        """Whether work was dropped. That is mostly eager work, so the captured shares may be too high."""
        return any(note.startswith(DROPPED) for note in self.notes)

    @property
    def graph_calls(self) -> int:
        return sum(graph.calls + graph.backward_calls for graph in self.graphs)

    @property
    def operators_fused(self) -> int:
        """The calls from Python that the graphs saved: their operators, less one for each call of a graph."""
        return max(0, self.in_graphs.operators - self.graph_calls)

    @property
    def compile_seconds(self) -> float:
        return sum(rank.compile_seconds for rank in self.ranks)

    @property
    def load_seconds(self) -> float:
        return sum(rank.load_seconds for rank in self.ranks)
