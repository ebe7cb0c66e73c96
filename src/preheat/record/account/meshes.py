"""Accounts for what a trace with device meshes depends on besides the meshes: DTensor's rules, and maybe the rank."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from preheat.compat import dtensor
from preheat.entry.guards import Probe
from preheat.record.account.census import Census
from preheat.record.graph.builder import BuiltGraph
from preheat.record.guards.translator import Translator


def write(guards: Translator, census: Census, graphs: Sequence[BuiltGraph]) -> None:
    table, sightings = guards.table, census.sightings
    meshes = [seen for seen in census.objects.values() if dtensor.is_mesh(seen.value)]
    for path in (path for seen in meshes for path in seen.paths):
        guards.value(path)
    has_meshes = any(dtensor.is_mesh(table.values[pin.path]) for pin in guards.pins)
    if has_meshes:
        guards.requires.add("meshes")
        guards.fact(table.add("dtensor_rules()"), Probe.OPAQUE)
    if not (has_meshes or "subclasses" in guards.requires) or not torch.distributed.is_initialized():
        return
    is_asked = sightings.calls.has_read_rank or any(built.ran.has_read_rank for built in graphs)
    is_asked |= any(name in dtensor.RANK_NAMES for _, name in sightings.asked)
    names = census.names.union(*(built.facts.called for built in graphs if built.facts))
    is_asked |= dtensor.COORDINATE in names
    # A mesh in a stored graph comes back with the coordinates of the rank that stored it.
    if is_asked or any(dtensor.is_mesh(each) for built in graphs for each in built.pickled):
        guards.fact(table.add("own_rank()"), Probe.ANSWER)
