"""A report as a terminal summary and as CSV. Names and source come from users' code, and stay text in both."""

from __future__ import annotations

import collections
import csv
import functools
import io
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from preheat import wording
from preheat.report.data import ReportData
from preheat.report.rows import Graph, Input, Kind, Work

_SHOWN_ROWS = 8
_SHOWN_INPUTS = 3
_LONGEST_SOURCE = 100
_COLUMNS = (
    "section,name,rank,file,line,source,kind,reason,calls,operators,seconds,flops,bytes,intensity,flops_per_second,"
    "share_operators,share_time,share_flops"
)


def percent(share: float) -> str:
    """Returns a share as a percentage. It is never rounded up to 100% or down to 0%."""
    if 0 < share < 0.001:
        return "<0.1%"
    return f"{min(share, 0.999):.1%}" if 0 < share < 1 else f"{share:.0%}"


def scaled(amount: float, unit: str) -> str:
    for prefix in ("", "k", "M", "G", "T", "P"):
        if amount < 999.5 or prefix == "P":
            break
        amount /= 1000
    return f"{amount:.3g} {prefix}{unit}"


def duration(seconds: float) -> str:
    if seconds >= 0.9995 or seconds == 0:
        return f"{seconds:.3g} s" if seconds < 100 else f"{seconds:,.0f} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 0.0009995 else f"{seconds * 1e6:.3g} us"


# In a report numbers are large, and each row is one line.
counted = functools.partial(wording.counted, grouped=True)
_printable = functools.partial(wording.printable, keep="")


def _aligned(table: Sequence[Sequence[str]], left: Sequence[int] = (0,)) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        cells = (cell.ljust(widths[i]) if i in left else cell.rjust(widths[i]) for i, cell in enumerate(row))
        yield f"  {'  '.join(cells)}".rstrip()


def _amounts(work: Work) -> list[str]:
    return [f"{work.operators:,}", duration(work.seconds), scaled(work.flops, "FLOP")]


def _coverage(report: ReportData) -> Iterator[str]:
    shares = map(percent, msgspec.structs.astuple(report.captured))
    columns = zip(
        ("operators", "time", "FLOPs"), shares, _amounts(report.in_graphs), _amounts(report.total), strict=True
    )
    yield "Captured in graphs"
    yield from _aligned([(name, share, part, "of", whole) for name, share, part, whole in columns])
    yield (
        f"  {counted(len(report.graphs), 'graph')}, {counted(report.graph_calls, 'graph call')}, "
        f"{counted(report.operators_fused, 'operator')} fused"
    )
    yield f"  apart from that: {duration(report.compile_seconds)} compiling, {duration(report.load_seconds)} loading"


def _eager(report: ReportData) -> Iterator[str]:
    yield "Outside graphs, by time"
    total = report.total
    # Setting a model up often takes longest, and must not crowd out what a graph break costs.
    shown = [row for row in report.uncaptured if row.kind is not Kind.OUTSIDE][:_SHOWN_ROWS]
    shown += [row for row in report.uncaptured if row.kind is Kind.OUTSIDE][: _SHOWN_ROWS // 2]
    for row in sorted(shown, key=lambda row: -row.seconds):
        cost = f"{duration(row.seconds)}, {counted(row.operators, 'operator')}"
        cost += f", {scaled(row.flops, 'FLOP')}" if row.flops else ""
        yield f"  {percent(row.work.of(total).time):>6}  {row}{f' in {row.function}' if row.function else ''} ({cost})"
        if row.source:
            yield f"          {row.source[:_LONGEST_SOURCE]}"
        yield f"          why: {row.reason}{f', at {row.cause}' if row.cause else ''}"
    if hidden := len(report.uncaptured) - len(shown):
        yield f"  and {counted(hidden, 'more line')}"


def variant_sizes(graphs: Sequence[Graph]) -> dict[str, str]:
    """Returns, by a graph's id, the inputs in which it differs from the other variants of its frame."""
    frames = collections.defaultdict(list)
    for graph in graphs:
        frames[graph.name, graph.file, graph.line].append(graph)
    found = {}
    for variants in frames.values():
        columns = list(itertools.zip_longest(*(graph.inputs for graph in variants)))
        differing = [column for column in columns if len(set(column)) > 1][:_SHOWN_INPUTS]
        for index, graph in enumerate(variants):
            found[graph.id] = " ".join(_among(each, column) for column in differing if (each := column[index]))
    return found


def _among(shown: Input, others: Sequence[Input | None]) -> str:
    has_other_dtypes = any(each and each.dtype != shown.dtype for each in others)
    return f"{shown.dtype if has_other_dtypes else ''}{shown}"


def _graphs(report: ReportData) -> Iterator[str]:
    yield "Graphs, by time"
    table = [["", "calls", "operators", "time", "work", "moved", "FLOP/B", "speed"]]
    sizes = variant_sizes(report.graphs)
    for graph in report.graphs[:_SHOWN_ROWS]:
        name = f"{graph.label} {sizes[graph.id]}".rstrip()
        calls = f"{graph.calls:,}" + (f" + {graph.backward_calls:,} back" if graph.backward_calls else "")
        traffic = ["", ""] if graph.intensity is None else [scaled(graph.bytes, "B"), f"{graph.intensity:.1f}"]
        table.append([name, calls, *_amounts(graph.work), *traffic, scaled(graph.flops_per_second, "FLOP/s")])
    yield from _aligned(table)
    if len(report.graphs) > _SHOWN_ROWS:
        yield f"  and {counted(len(report.graphs) - _SHOWN_ROWS, 'more graph')}"


def _ranks(report: ReportData) -> Iterator[str]:
    yield "By rank"
    table = [["job", "rank", "runs", "operators", "time", "FLOPs", "hits", "compiles", "compiling"]]
    for rank in report.ranks:
        names = [rank.job, "" if rank.rank is None else str(rank.rank), str(rank.runs)]
        shares = map(percent, msgspec.structs.astuple(rank.captured))
        table.append([*names, *shares, str(rank.hits), str(rank.compiles), duration(rank.compile_seconds)])
    yield from _aligned(table)


def remarks(report: ReportData) -> list[str]:
    uncounted = f"The FLOPs of {', '.join(report.uncounted)} are uncounted; preheat.fx.register_flops adds a formula."
    return [*([uncounted] if report.uncounted else []), *report.notes]


def summary(report: ReportData) -> str:
    sections = [
        list(_coverage(report)),
        list(_ranks(report)) if len(report.ranks) > 1 else [],
        list(_eager(report)) if report.uncaptured else [],
        list(_graphs(report)) if report.graphs else [],
        remarks(report),
    ]
    return "\n\n".join("\n".join(map(_printable, lines)) for lines in sections if lines)


def _cell(value: Any) -> Any:
    """Returns a value for a CSV cell. Text that a spreadsheet would run as a formula gets a leading quote."""
    if not isinstance(value, str):
        return value
    return f"'{_printable(value)}" if value.lstrip().startswith(tuple("=+-@")) else _printable(value)


def _records(report: ReportData) -> Iterator[dict[str, Any]]:
    def amounts(work: Work, whole: Work) -> dict[str, Any]:
        shares = msgspec.structs.asdict(work.of(whole))
        return msgspec.structs.asdict(work) | {f"share_{name}": share for name, share in shares.items()}

    def fields(row: Any, names: str) -> dict[str, Any]:
        return {name: getattr(row, name) for name in names.split()}

    total = report.total
    yield {"section": "total", **amounts(total, total)}
    yield {"section": "captured", "calls": report.graph_calls, **amounts(report.in_graphs, total)}
    yield {"section": "compiling", "seconds": report.compile_seconds}
    yield {"section": "loading", "seconds": report.load_seconds}
    for rank in report.ranks:
        named = {"section": "rank", "name": rank.job, "rank": rank.rank, "calls": rank.graph_calls}
        yield named | amounts(rank.in_graphs, rank.total)
    for graph in report.graphs:
        named = {"section": "graph", **fields(graph, "name file line bytes intensity flops_per_second")}
        yield named | {"calls": graph.calls + graph.backward_calls} | amounts(graph.work, total)
    for row in report.uncaptured:
        named = {"section": "uncaptured", "name": row.function, **fields(row, "file line source kind reason")}
        yield named | amounts(row.work, total)


def table(report: ReportData) -> str:
    output = io.StringIO()
    writer = csv.DictWriter(output, _COLUMNS.split(","), lineterminator="\n")
    writer.writeheader()
    writer.writerows({name: _cell(value) for name, value in record.items()} for record in _records(report))
    return output.getvalue()
