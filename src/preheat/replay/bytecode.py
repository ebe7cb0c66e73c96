"""Loads Dynamo's rewritten bytecode from an entry, with the globals that it refers to."""

from __future__ import annotations

import itertools
import marshal
import re
import types
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from preheat.compat import bytecode_helpers, dynamo_if_loaded, evaluator
from preheat.compat.evaluator import Frame
from preheat.entry.records import (
    RESUME_CONSTANT,
    Body,
    Code,
    ComprehensionGlobal,
    GraphGlobal,
    ModuleGlobal,
    PathGlobal,
    RandomGlobal,
    ResumeGlobal,
)
from preheat.process import SharedState
from preheat.replay.guards import helpers
from preheat.replay.guards.paths import Values

_PREFIX = "__preheat_"
_COMPREHENSION = re.compile(r"__comprehension_.+_at_\d+_\d+")


class Resumed(NamedTuple):
    """A resume function that was loaded from the store."""

    code: types.CodeType
    original: types.CodeType
    metadata: Mapping[str, bool | list[int]]


class _Revived(SharedState):
    def __init__(self) -> None:
        self.serial = itertools.count()
        # By id, since code objects compare by content.
        self.resumed: dict[int, Resumed] = {}
        # One code object serves every variant that resumes at the same place.
        self.resume_code: dict[tuple[int, bytes], dict[int, Resumed]] = {}


def as_resumed(code: types.CodeType) -> Resumed | None:
    """Returns what is known of a resume function that was loaded from the store, or None for any other code."""
    return _Revived.get().resumed.get(id(code))


def note_resumed(resumed: Resumed) -> None:
    """Makes a resume function known that another process has loaded."""
    _Revived.get().resumed[id(resumed.code)] = resumed


def original_of(code: types.CodeType) -> types.CodeType:
    """Returns the user's own code object that a resume function continues. Any other code is its own original."""
    stored = as_resumed(code)
    return stored.original if stored else dynamo_if_loaded.resumed_code(code) or code


def is_replayed(code: types.CodeType) -> bool:
    """Returns whether this is rewritten code that came from the store."""
    return any(name.startswith(_PREFIX) for name in code.co_names)


def is_comprehension(code: types.CodeType) -> bool:
    """Returns whether Dynamo made this code of a comprehension that has a graph break in it."""
    return _COMPREHENSION.fullmatch(code.co_name) is not None


def _revive(
    stored: Code, original: types.CodeType, names: Mapping[str, str], frame: Frame, values: Values | None = None
) -> types.CodeType:
    def placed(code: types.CodeType) -> types.CodeType:
        return code.replace(
            co_filename=original.co_filename,
            co_firstlineno=max(1, code.co_firstlineno + original.co_firstlineno - stored.line_offset),
            co_names=tuple(names.get(name, name) for name in code.co_names),
            co_consts=tuple(placed(each) if isinstance(each, types.CodeType) else each for each in code.co_consts),
        )

    code = placed(marshal.loads(stored.marshalled))
    constants = list(code.co_consts)
    scope = helpers.NAMESPACE | {"module": helpers.import_module, "G": frame.f_globals, "V": values}
    for index, source in stored.constants.items():
        constants[index] = eval(source, scope)
    code = code.replace(co_consts=tuple(constants))
    # torch 2.11 keeps a comprehension that has cells among the constants.
    for each in (code, *constants):
        if isinstance(each, types.CodeType) and is_comprehension(each):
            evaluator.never_compile(each)
    return code


def _resume_code(stored: ResumeGlobal, frame: Frame, original: types.CodeType) -> types.CodeType:
    scope = frame.f_globals
    # Dynamo may trace this function later, and expects its own names for the modules that it uses.
    scope.update({alias: helpers.import_module(name) for alias, name in stored.imports.items()})
    fresh = Resumed(_revive(stored.code, original, {}, frame), original, stored.metadata)
    known = _Revived.get().resume_code.setdefault((id(original), stored.code.marshalled), {})

    def is_same(other: Resumed) -> bool:
        # Constants such as autocast's dtype are not in the marshalled code.
        pairs = ((other.code.co_consts[index], fresh.code.co_consts[index]) for index in stored.code.constants)
        return other.metadata == stored.metadata and all(a is b or helpers.same(a, b) for a, b in pairs)

    # A place is looked at and claimed in one step, so threads that load side by side agree on the code.
    places = (known.setdefault(place, fresh) for place in itertools.count())
    first = next(each for each in places if each is fresh or is_same(each))
    note_resumed(first)
    return first.code


def _function_or_factory(code: types.CodeType, scope: dict[str, Any]) -> Any:
    if not code.co_freevars:
        return types.FunctionType(code, scope)
    return lambda closure: types.FunctionType(code, scope, None, None, closure)


def _remove(scope: dict[str, Any], names: list[str]) -> None:
    for name in names:
        scope.pop(name, None)


def install(body: Body, frame: Frame, values: Values, load_graph: Callable[[GraphGlobal], Any]) -> types.CodeType:
    """Returns the code to run in place of the frame's. Its globals get names that no compile can collide with."""
    assert body.code is not None
    original = original_of(frame.f_code)
    prefix = f"{_PREFIX}{next(_Revived.get().serial)}"
    installed: dict[str, Any] = {}
    constants: dict[int, types.CodeType] = {}
    for name, stored in body.globals.items():
        match stored:
            case ModuleGlobal() if stored.name in bytecode_helpers.HELPERS:
                value: Any = bytecode_helpers.StandIn(stored.name, helpers.import_module)
            case ModuleGlobal():
                value = helpers.import_module(stored.name)
            case PathGlobal():
                value = weakref.ref(values[stored.path]) if stored.weak else values[stored.path]
            case GraphGlobal():
                value = load_graph(stored)
            case ResumeGlobal() if name.startswith(RESUME_CONSTANT):
                constants[int(name.removeprefix(RESUME_CONSTANT))] = _resume_code(stored, frame, original)
                continue
            case ResumeGlobal():
                value = _function_or_factory(_resume_code(stored, frame, original), frame.f_globals)
            case ComprehensionGlobal():
                value = _function_or_factory(_revive(stored.code, original, {}, frame), frame.f_globals)
            case RandomGlobal():
                value = eval(f"lambda: {stored.calls}", helpers.NAMESPACE)
                evaluator.never_compile(value.__code__)
        installed[prefix + name] = value
    code = _revive(body.code, original, {name: prefix + name for name in body.globals}, frame, values)
    if constants:
        code = code.replace(co_consts=tuple(constants.get(index, it) for index, it in enumerate(code.co_consts)))
    evaluator.never_compile(code)
    frame.f_globals.update(installed)
    weakref.finalize(code, _remove, frame.f_globals, list(installed)).atexit = False
    return code
