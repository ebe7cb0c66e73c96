"""Loads an entry that fits a frame as a variant: rewritten code, its graph and its guards."""

from __future__ import annotations

import torch

from preheat.compat.evaluator import Frame, Verdict
from preheat.entry.guards import Hold
from preheat.entry.records import GraphGlobal
from preheat.replay import bytecode, verdict
from preheat.replay.lookup import Match
from preheat.replay.program import programs


def load(match: Match, frame: Frame, name: str) -> Verdict:
    """Returns the verdict that runs the entry, for this call and for later ones that pass its guards."""
    body, bound = match.candidate.body, match.bound
    assert body is not None and bound is not None

    def load_graph(stored: GraphGlobal) -> programs.GraphCall:
        lifted = [bound.values[path] for path in stored.lifted]
        return programs.load(match.candidate.cache, stored.program, lifted, stored.without_modes)

    code = bytecode.install(body, frame, bound.values, load_graph)
    pinned = {id(bound.values[pin.path]) for pin in body.guards.pins if pin.hold is Hold.WEAK}
    modules = {key: it for key, it in frame.f_locals.items() if id(it) in pinned and isinstance(it, torch.nn.Module)}
    return verdict.run(code, verdict.ReplayedGuards(bound.check, frame, modules), name)
