"""Says whether a trace could end in compiled code. With no compiler, it can only find a graph that is stored."""

from __future__ import annotations

from preheat.entry.records import Graph
from preheat.host import toolchain
from preheat.replay.devices import machine
from preheat.replay.guards import bind
from preheat.runtime.serve import faults
from preheat.runtime.serve.answers import Miss
from preheat.runtime.serve.arrival import Arrival


def is_trace_in_vain(arrival: Arrival, miss: Miss) -> bool:
    # Passes may change what a graph computes, so they are run even if it is not compiled.
    if miss.unconfirmed is not None or arrival.options.arguments.get("passes"):
        return False
    # Inductor's own search is not asked, since that imports most of Inductor.
    if toolchain.compiler_path():
        return False
    return bool(faults.caught(lambda: not _may_have_tools(miss) and not _may_find_graph(arrival, miss), []))


def _may_have_tools(miss: Miss) -> bool:
    """Returns whether the compile may not need the usual C++ compiler: it names another, or it is for a GPU."""
    names = (*miss.query.options, *miss.query.ambient)
    return any(name.endswith("cpp.cxx") for name in names) or bool(machine.accelerators_in_use())


def _may_find_graph(arrival: Arrival, miss: Miss) -> bool:
    cache = arrival.cache
    if cache is None:
        return False
    stored = [it for it in (miss.candidates.all if miss.candidates else ()) if it.entry.program]
    if own := [it for it in stored if it.entry.code == miss.query.code and not it.shortfalls]:
        # This code's graphs are those of its entries. An edited function's may be its earlier self's.
        usable = (it.body for it in [*own, *stored] if not it.shortfalls)
        return any(body is not None and bind.arguments_fit(body.guards, arrival.frame) for body in usable)
    # Its graph may be another function's, or be stored without an entry. A remote store cannot be searched for that.
    if cache.remote is not None:
        return cache.outage is None
    return any(not machine.shortfalls(graph.target) for _, graph in cache.every(Graph))
