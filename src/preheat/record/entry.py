"""Assembles a frame's entry from its trace, and proves that the entry fits the frame that it was made from."""

from __future__ import annotations

import contextlib
import sys
import time
import types
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import torch
from torch._guards import Guard

from preheat.compat import dynamo
from preheat.entry import hints, records
from preheat.entry.digest import ContentDigest, of_content
from preheat.entry.figures import Break
from preheat.entry.guards import Guards, Probe
from preheat.entry.records import Action, Body, Capturable, Entry, Graph, OptimizerSetup
from preheat.entry.target import Target
from preheat.errors import NotReplayable
from preheat.record.account import gpus, ledger
from preheat.record.cpu import kernels
from preheat.record.graph.builder import BuiltGraph
from preheat.record.graph.facts import walked_by_settings
from preheat.record.guards import bytecode
from preheat.record.guards.paths import PathTable, numbers_in
from preheat.record.guards.translator import Translator
from preheat.record.trace import seen_sizes
from preheat.record.trace.hooks import Attempt, Trace
from preheat.replay import explain, frames
from preheat.replay.bytecode import original_of
from preheat.replay.devices import cuda
from preheat.replay.guards import bind
from preheat.replay.guards.paths import imported_by
from preheat.replay.identity import ambient, triton_kernels
from preheat.replay.identity.fingerprint import Fingerprinter, cells, nested_code, wrapped_functions
from preheat.replay.identity.origins import is_fixed
from preheat.replay.lookup import Query

_SHORTEST_SECRET = 8
_SHOWN_INPUTS = 6


class NewEntry(NamedTuple):
    entry: Entry
    blobs: dict[ContentDigest, bytes]


def _translator(query: Query, attempt: Attempt) -> Translator:
    return Translator(PathTable(query.frame, attempt.imports, attempt.installed), query.fingerprints, attempt.ordered)


def _in_order(guards: Sequence[Any]) -> list[Any]:
    """Returns the guards, with those last that need the others' paths: on Dynamo's own globals, and on a key."""

    def rank(guard: Any) -> tuple[Any, ...]:
        is_dynamos_own = guard.name.startswith("G['_") and "__import_" not in guard.name
        return is_dynamos_own or guard.create_fn_name().endswith("_CONTAINS"), Guard.sort_key(guard)

    return sorted(guards, key=rank)


def _home(code: types.CodeType) -> Iterator[types.ModuleType]:
    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get("__file__") == code.co_filename:
            yield module


def _holds(value: Any, code: types.CodeType, depth: int = 0) -> bool:
    if isinstance(value, types.FunctionType):
        inner = list(cells(value).values())
        if any(each is code for each in nested_code(value.__code__)):
            return True
    else:
        inner = list(vars(value).values()) if isinstance(value, type) and depth < 2 else wrapped_functions(value) or []
    return depth < 6 and any(_holds(each, code, depth + 1) for each in inner)


def _is_fixed_code(code: types.CodeType) -> bool:
    """Returns true for code of torch and Python themselves, which the target identifies."""
    folders = (torch.__path__[0], types.__file__.removesuffix("types.py"), "<frozen ")
    return code.co_filename.startswith(folders) and (
        "site-packages" not in code.co_filename or code.co_filename.startswith(folders[0])
    )


def _cover(guards: Translator, query: Query, traced: Sequence[types.CodeType]) -> None:
    """Adds facts on the code of abandoned attempts. It cannot make an entry wrong, but an edit may remove a break."""
    own = (query.frame.f_code, original_of(query.frame.f_code))
    covered = {id(each) for code in (*own, *guards.fingerprints.covered) for each in nested_code(code)}
    for code in {id(code): code for code in traced if id(code) not in covered and not _is_fixed_code(code)}.values():
        top = code.co_qualname.partition(".")[0]
        owner = next((module for module in _home(code) if _holds(vars(module).get(top), code)), None)
        if owner is not None:
            guards.fact(guards.table.attribute(guards.table.locate(owner), top), Probe.CLASS)


def _add_graph(guards: Translator, built: BuiltGraph) -> None:
    assert built.facts is not None and built.record is not None
    for name in sorted(built.facts.operators):
        guards.fact(guards.table.add(repr(name)), Probe.OPERATOR)
    pinned = {id(triton_kernels.function_of(guards.values[pin.path])) for pin in guards.pins}
    for kernel in map(triton_kernels.function_of, built.facts.triton_kernels):
        if id(kernel) not in pinned:
            raise NotReplayable(f"the Triton kernel {kernel.__name__} cannot be found again")
    guards.requires.update(built.record.requires)
    for index, digest in built.record.frozen.items():
        if guards.fact(guards.table.locate(built.lifted[index]), Probe.VALUES) != digest:
            raise NotReplayable("a frozen weight changed while the frame was compiled")
    if built.record.mutated_inputs:
        guards.no_overlap(built.sources, built.record.mutated_inputs)


def _optimizer_setup(guards: Translator, trace: Trace) -> list[OptimizerSetup]:
    calls = []
    for optimizer, (group, *lists), named in trace.optimizer_setup:
        if named or any(each != [] for each in lists):
            raise NotReplayable(f"{type(optimizer).__name__} creates its state in a way that cannot be repeated")
        # Dynamo fetches the tensors by name, for real, and then reaches each by one of its positions, with no guard.
        guards.fact(guards.table.add("optimizer_layout({0})", guards.table.locate(optimizer)), Probe.WHOLE)
        index = next(index for index, each in enumerate(optimizer.param_groups) if each is group)
        capturable = Capturable.UNCHANGED
        if not all(parameter.is_cpu for each in optimizer.param_groups for parameter in each["params"]):
            capturable = Capturable.WHILE_STATE_IS_MADE if dynamo.RESTORES_CAPTURABLE else Capturable.FOR_GOOD
        calls.append(OptimizerSetup(guards.table.locate(optimizer), index, len(lists), capturable))
    return list(dict.fromkeys(calls))


def _imports(guards: Translator) -> list[str]:
    """Returns the modules of torch and Python that paths lead through. A warm process may not have imported them."""
    return sorted(filter(is_fixed, filter(None, map(imported_by, guards.table.paths))))


def _numbers(code: types.CodeType, graphs: Sequence[BuiltGraph]) -> set[int]:
    """Returns the whole numbers that the graph and the rewritten code's inner functions hold as constants.

    An id() among the code's own constants is worked out anew by a hit.
    """
    constants = [inner.co_consts for inner in nested_code(code) if inner is not code]
    return set(numbers_in(constants)).union(*(it.facts.numbers for it in graphs if it.facts))


def _shown_inputs(guards: Translator, stored: Guards) -> list[str]:
    arguments = [each for each in stored.tensors if each.is_argument][:_SHOWN_INPUTS]
    return [
        f"{guards.table.name(it.path)}: {it.dtype.removeprefix('torch.')}{bind.sizes_text(it.sizes)}"
        for it in arguments
    ]


def _dynamic_dims(body: Body) -> int:
    numbers = list(body.seen_sizes.values()).count(seen_sizes.VARYING_NUMBER)
    return sum(each.sizes.count(None) for each in body.guards.tensors) + numbers


def _prove(body: Body, query: Query, fingerprints: Fingerprinter) -> None:
    """Raises ``NotReplayable`` unless the entry's guards hold for the frame that it was made from."""
    if bind.bind(body, query.frame, fingerprints) is None:
        found = explain.differences(
            body.guards, query.frame, explain.Comparison(query.fingerprints.parts, fingerprints)
        )
        raise NotReplayable(f"its guards do not hold twice in a row{f': {found[0].text}' if found else ''}")


def _without_secrets(found: Break, guards: Translator) -> Break:
    """Returns a graph break, without its texts if they quote the value of an environment variable."""
    packed = records.pack(found)
    if any(len(secret) >= _SHORTEST_SECRET and secret in packed for secret in guards.secrets()):
        return msgspec.structs.replace(found, reason="Graph break", detail="", hint="")
    return found


def _target(
    action: Action, guards: Translator, body: Body, graph: Graph | None, trace: Trace, proof: Fingerprinter
) -> Target:
    needs = graph.target if graph else kernels.current_target([])
    used = gpus.of_tensors(guards.table) | {
        torch.cuda.current_device() if it.index is None else it.index for it in needs.gpus
    }
    # Skipping a frame is right on any GPU.
    if not used or action is not Action.RUN:
        return needs
    assert trace.sightings is not None
    reason = gpus.tie(used, trace.sightings, guards.table, body, proof)
    return cuda.tied(needs, reason) if reason else needs


def _assemble(
    query: Query, action: Action, guards: Translator, body: Body, built: BuiltGraph | None, seconds: float, trace: Trace
) -> NewEntry:
    _prove(body, query, proof := Fingerprinter())
    packed, parts = records.pack(body), records.pack(query.fingerprints.parts)
    if any(len(secret) >= _SHORTEST_SECRET and secret in packed for secret in guards.secrets()):
        raise NotReplayable("the value of an environment variable would be stored with it")
    graph = built.record if built else None
    portable = bool(kernels.build_settings())
    entry = Entry(
        blobs=[of_content(packed), of_content(parts), *(graph.blobs if graph else ())],
        name=frames.identify(query.frame).name,
        action=action,
        code=query.code,
        target=_target(action, guards, body, graph, trace, proof),
        created=int(time.time()),
        recorder=records.RECORDER,
        requires=sorted(guards.requires),
        options=dict(query.options),
        ambient={name: value for name, value in query.ambient.items() if not (portable and name == ambient.THREADS)},
        inputs=_shown_inputs(guards, body.guards),
        dynamic_dims=_dynamic_dims(body),
        seconds=round(seconds, 2),
        program=graph.program if graph else None,
        body=of_content(packed),
        parts=of_content(parts),
        sketch=query.sketch,
        figures=trace.notes.figures if graph else None,
        breaks=[_without_secrets(each, guards) for each in trace.notes.breaks],
    )
    return NewEntry(hints.hinted(entry, query.hint), {of_content(packed): packed, of_content(parts): parts})


def for_compiled(
    query: Query, trace: Trace, code: types.CodeType, graphs: Sequence[BuiltGraph], seconds: float
) -> NewEntry:
    attempt, frame = trace.final, query.frame
    assert attempt is not None
    if len(graphs) > 1:
        raise NotReplayable("Dynamo split its graph")
    if ambient.DUAL_LEVEL in query.ambient:
        # Dynamo asks whether each input has a tangent, and leaves no guard on the answer.
        raise NotReplayable("it was called inside forward_ad.dual_level(), where an input may carry a tangent")
    guards = _translator(query, attempt)
    assert trace.sightings is not None
    guards.addresses = trace.sightings.addresses.taken
    # Rewritten code that takes a member by its position needs guards that do.
    guards.table.names_members = not any("set_getitem" in each.co_names for each in nested_code(code))
    for guard in _in_order(attempt.guards):
        guards.guard(guard, attempt.sizes)
    for relation in attempt.relations:
        guards.relation(relation)
    ledger.account(guards, trace.sightings, attempt.traced, graphs, walked_by_settings(query))
    for built in graphs:
        _add_graph(guards, built)
    original = original_of(frame.f_code)
    names = bytecode.stored_globals(code, original, frame.f_globals, attempt, graphs, guards)
    setup = _optimizer_setup(guards, trace)
    _cover(guards, query, [code for each in trace.attempts.values() for code in each.traced])
    trace.sightings.addresses.check(_numbers(code, graphs), ())
    rewritten = bytecode.stored_code(code, original, frame.f_globals, guards)
    stored = guards.finished(_imports(guards))
    body = Body(stored, rewritten, names, seen_sizes.read(frame), setup)
    return _assemble(query, Action.RUN, guards, body, graphs[0] if graphs else None, seconds, trace)


def for_abandoned(query: Query, trace: Trace, action: Action) -> NewEntry:
    """Returns the entry of a frame that Dynamo traced and gave up on.

    Skipping is always right, so its guards only say when to try again.
    """
    attempt = max(trace.attempts.values(), key=lambda each: len(each.guards))
    guards = _translator(query, attempt)
    for guard in _in_order(attempt.guards):
        if guard.create_fn_name() not in ("TENSOR_MATCH", "SHAPE_ENV"):
            with contextlib.suppress(NotReplayable):
                guards.guard(guard, {})
    _cover(guards, query, attempt.traced)
    body = Body(guards.finished(_imports(guards)))
    return _assemble(query, action, guards, body, None, 0, trace)


def for_untraced(query: Query) -> Entry:
    """Returns the entry of code that Dynamo never traces, whatever it is called with."""
    name = frames.identify(query.frame).name
    target = kernels.current_target([])
    return Entry(name=name, action=Action.SKIP, code=query.code, target=target, created=0, recorder=records.RECORDER)
