"""Accounts for the code that tensor subclasses run while a frame is traced and compiled.

Dynamo sees none of it. It is walked from the classes and contexts of the inputs, as far as it was seen to run.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from preheat.compat import dtensor
from preheat.entry.guards import Hold, Probe
from preheat.errors import NotReplayable
from preheat.record.account.calls import RealCall, function_of
from preheat.record.account.census import Census
from preheat.record.graph.builder import BuiltGraph
from preheat.record.guards.paths import importable_source
from preheat.record.guards.translator import Translator
from preheat.replay import subclasses
from preheat.replay.identity import custom_operators
from preheat.replay.identity.fingerprint import code_digest, literal


def _paths_of_wrappers(guards: Translator) -> list[int]:
    return [each.path for each in guards.tensors.values() if subclasses.is_wrapper(guards.values[each.path])]


def applies(guards: Translator, graphs: Sequence[BuiltGraph]) -> bool:
    return bool(_paths_of_wrappers(guards)) or any(built.facts and built.facts.has_subclasses for built in graphs)


def _of_inputs(guards: Translator) -> Iterator[int]:
    """Yields the paths of the wrappers' classes, and of each context. Equal contexts may reach different things."""
    for path in {type(guards.values[path]): path for path in _paths_of_wrappers(guards)}.values():
        yield guards.table.add("type({0})", path)
    for pin in guards.pins:
        if pin.hold is Hold.CONTEXT:
            yield guards.table.add("context_of({0})", pin.path)


def _paths_to(value: Any, guards: Translator, census: Census) -> list[int]:
    seen = census.objects.get(id(value))
    return list(seen.paths) if seen and seen.paths else [guards.table.locate(value)]


def _given_by_dynamo(calls: Sequence[RealCall], census: Census) -> Iterator[Any]:
    """Yields the program's objects that Dynamo itself called code with."""
    for each in (each for call in calls if call.frames and not call.is_in_graph for each in call.arguments):
        seen = census.objects.get(id(each))
        if seen and seen.paths and literal(each) is None and not isinstance(each, torch.Tensor):
            yield each


def write(
    guards: Translator,
    census: Census,
    graphs: Sequence[BuiltGraph],
    targets: Sequence[Any],
    calls: Sequence[RealCall],
    walked: set[int],
) -> None:
    """``targets`` are what the graph's nodes call, and ``walked`` holds the ids of code that is covered already."""
    table, walked = guards.table, set(walked)
    guards.requires.add("subclasses")

    def cover(path: int, probe: Probe) -> None:
        walked.update(map(id, guards.fingerprints.walked.get(guards.fact(path, probe), ())))

    cover(table.add("jagged_rules()"), Probe.OPAQUE)
    operators = [*census.sightings.calls.operators.values(), *(op for it in graphs for op in it.ran.operators.values())]
    for name in sorted({name for each in operators for name in custom_operators.names_of(each)}):
        cover(table.add(repr(name)), Probe.OPERATOR)

    ran = {code: frame.f_code for call in calls for code, frame in call.frames.items()}
    ran |= {key: code for built in graphs for key, code in built.ran.codes.items()}
    roots = list(_of_inputs(guards))
    for each in (*targets, *_given_by_dynamo(calls, census)):
        roots += _paths_to(each, guards, census)
    # A name must still lead to the class that the walk meets by another way.
    named = (each for built in graphs for each in built.pickled if not dtensor.is_mesh(each))
    roots += (table.of_expression(importable_source(each), root="module") for each in named)
    roots = list(dict.fromkeys(roots))
    digests = " ".join(sorted(set(map(code_digest, ran.values()))))
    slots = "".join(f", {{{slot}}}" for slot in range(len(roots)))
    cover(table.add(f"observed({digests!r}{slots})", *roots), Probe.OPAQUE)

    for frame in (frame for call in calls if not call.is_in_graph for frame in call.frames.values()):
        if id(frame.f_code) not in walked and (function := function_of(frame)) is not None:
            for path in _paths_to(function, guards, census):
                guards.note_identity(path)
                cover(path, Probe.OPAQUE)
    for key in ran.keys() - walked:
        raise NotReplayable(f"{ran[key].co_qualname} ran while it was compiled, and what it reads is unknown")
