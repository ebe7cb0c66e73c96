"""Stores Dynamo's rewritten bytecode, with a description of each global that Dynamo made for it."""

from __future__ import annotations

import dis
import enum
import marshal
import random
import sys
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch._dynamo.eval_frame import innermost_fn

from preheat.compat import bytecode_helpers, dynamo
from preheat.entry.records import (
    RESUME_CONSTANT,
    Code,
    ComprehensionGlobal,
    Global,
    GraphGlobal,
    ModuleGlobal,
    PathGlobal,
    RandomGlobal,
    ResumeGlobal,
)
from preheat.errors import NotReplayable
from preheat.record.graph.builder import BuiltGraph
from preheat.record.guards.paths import as_source, call_source, importable_source, numbers_in
from preheat.record.guards.translator import Translator
from preheat.record.trace.hooks import Attempt
from preheat.replay.bytecode import is_comprehension, original_of
from preheat.replay.identity.fingerprint import cells, module_name, nested_code
from preheat.replay.identity.origins import home_of, is_fixed


def _constant_source(value: Any, scope: dict[str, Any], guards: Translator) -> str:
    if value is scope:
        return "G"
    if type(value) is int and value in guards.addresses:
        guards.requires.add("addresses")
        return f"id(V[{guards.owner_of(value)}])"
    home = value.get("__name__", "") if type(value) is dict else ""
    if home in sys.modules and vars(sys.modules[home]) is value:
        source = f"module({module_name(home)!r})"
        if not is_fixed(home):
            # The name may have gone to another module by then, as it does when one is imported anew.
            guards.note_identity(guards.table.add("vars({0})", guards.table.add(source)))
        return f"vars({source})"
    if type(value) is tuple:
        return f"({''.join(f'{_constant_source(item, scope, guards)}, ' for item in value)})"
    if type(value) is slice:
        return f"slice{_constant_source((value.start, value.stop, value.step), scope, guards)}"
    if value is Ellipsis:
        return "..."
    if dynamo.is_null_popper(value):
        return "type(None)"
    try:
        return as_source(value)
    except NotReplayable:
        # The name must still give the object that the trace reached by another way.
        owner = type(value) if isinstance(value, enum.Enum) else getattr(value, "__self__", None)
        named = owner if isinstance(owner, type) else value
        if isinstance(named, type | types.FunctionType) and not is_fixed(home_of(named)):
            guards.note_identity(guards.table.of_expression(importable_source(named), root="module"))
        return importable_source(value)


def _is_annotations(value: Any, code: types.CodeType) -> bool:
    """Returns True for the dict that Dynamo makes of an inner function's annotations, to build the function again."""
    if type(value) is not dict or bytecode_helpers.MAKES_INNER_FUNCTION not in code.co_names:
        return False
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return any(value.keys() <= {*each.co_varnames, "return"} for each in inner)


def _unplaced(code: types.CodeType) -> types.CodeType:
    constants = tuple(_unplaced(each) if isinstance(each, types.CodeType) else each for each in code.co_consts)
    return code.replace(co_filename="", co_consts=constants)


def _survives_marshal(value: Any) -> bool:
    # A copy of a container with something in it would not see later changes to the original.
    if isinstance(value, dict | list | set) and value:
        return False
    try:
        return type(marshal.loads(marshal.dumps(value))) is type(value)
    except ValueError:
        return False


def _resume_constants(code: types.CodeType) -> dict[int, types.CodeType]:
    constants = enumerate(code.co_consts)
    return {index: it for index, it in constants if isinstance(it, types.CodeType) and dynamo.is_resume_code(it)}


def _without_resume_constants(code: types.CodeType) -> types.CodeType:
    apart = _resume_constants(code)
    return code.replace(co_consts=tuple(None if index in apart else it for index, it in enumerate(code.co_consts)))


def stored_code(code: types.CodeType, original: types.CodeType, scope: dict[str, Any], guards: Translator) -> Code:
    def source(value: Any) -> str:
        if _is_annotations(value, code):
            return f"dict({_constant_source(tuple(value.items()), scope, guards)})"
        return _constant_source(value, scope, guards)

    code = _unplaced(_without_resume_constants(code))
    live = {
        index: source(each)
        for index, each in enumerate(code.co_consts)
        if not _survives_marshal(each) or any(number in guards.addresses for number in numbers_in(each))
    }
    constants = tuple(None if index in live else each for index, each in enumerate(code.co_consts))
    return Code(marshal.dumps(code.replace(co_consts=constants)), original.co_firstlineno, live)


def _globals_read(code: types.CodeType) -> list[str]:
    steps = (step for each in nested_code(code) for step in dis.get_instructions(each))
    return list(dict.fromkeys(step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")))


def _is_import_alias(name: str) -> bool:
    """Returns True for a global under which Dynamo keeps a module."""
    return name.startswith("__import_") and name != "__import__"


def _code_of(value: Any, is_wanted: Callable[[types.CodeType], bool]) -> types.CodeType | None:
    """Returns the code of a function that Dynamo made. For one with cells, it keeps a factory in its place."""
    if not isinstance(value, types.FunctionType):
        return None
    code = cells(value).get("code") if value.__name__ == "_make_fn" else value.__code__
    return code if isinstance(code, types.CodeType) and is_wanted(code) else None


def _scope_of(function: Any, code: types.CodeType) -> Any:
    return function.__globals__ if function.__code__ is code else cells(function)["f_globals"]


def input_names(sources: Sequence[Any]) -> list[str]:
    return [getattr(source, "name", "") for source in sources]


def _graph(function: Any, graphs: Sequence[BuiltGraph], guards: Translator) -> GraphGlobal:
    function = innermost_fn(function)
    without_modes = getattr(function, "__name__", "") == "_clear_modes_wrapper"
    if without_modes:
        function = innermost_fn(cells(function)["mode_compiled_fn"])
    for built in graphs:
        if innermost_fn(built.call) is function and built.record is not None:
            lifted = [guards.table.locate(tensor) for tensor in built.lifted]
            for path in lifted:
                guards.identity(path)
            return GraphGlobal(built.record.program, without_modes, lifted, input_names(built.sources))
    raise NotReplayable("Dynamo wrapped or split its compiled graph")


def _draws(calls: Sequence[Any]) -> RandomGlobal:
    sources = []
    for function, args, kwargs in calls:
        if getattr(function, "__self__", None) is not random.random.__self__:  # type: ignore[attr-defined]
            raise NotReplayable("it draws from a random.Random of its own")
        sources.append(f"module('random').{function.__name__}{call_source(args, kwargs)}")
    return RandomGlobal(f"[{', '.join(sources)}]")


def stored_globals(
    code: types.CodeType,
    original: types.CodeType,
    scope: dict[str, Any],
    attempt: Attempt,
    graphs: Sequence[BuiltGraph],
    guards: Translator,
) -> dict[str, Global]:
    def stored_resume(resume: types.CodeType, its_scope: dict[str, Any]) -> ResumeGlobal:
        # It must continue the frame itself, and not a function that the frame has called.
        if its_scope is not scope or original_of(resume) is not original:
            raise NotReplayable(
                f"it resumes inside {original_of(resume).co_qualname}, which it calls; "
                "turn off torch._dynamo.config.nested_graph_breaks"
            )
        read = _globals_read(resume)
        if any(each in attempt.installed for each in read):
            raise NotReplayable("the code after its graph break refers to objects of this process")
        imports = {each: module_name(scope[each].__name__) for each in read if _is_import_alias(each)}
        return ResumeGlobal(stored_code(resume, original, scope, guards), imports, dynamo.resume_metadata(resume))

    found: dict[str, Global] = {
        f"{RESUME_CONSTANT}{index}": stored_resume(resume, scope) for index, resume in _resume_constants(code).items()
    }
    for name in _globals_read(_without_resume_constants(code)):
        value: Any = attempt.installed.get(name, scope.get(name))
        if _is_import_alias(name) or (name in attempt.installed and isinstance(value, types.ModuleType)):
            found[name] = ModuleGlobal(module_name(attempt.imports.get(name) or value.__name__))
        elif name not in attempt.installed:
            continue
        elif name.startswith("__compiled_fn"):
            empty = dynamo.is_empty_graph(innermost_fn(value))
            found[name] = (
                PathGlobal(guards.table.add("lambda *inputs: ()"), False) if empty else _graph(value, graphs, guards)
            )
        elif name.startswith("__builtins_dict__"):
            found[name] = PathGlobal(guards.table.add("B"), weak=False)
        elif name.startswith("__gen_rand_values"):
            found[name] = _draws(attempt.random_calls)
        elif (resume := _code_of(value, dynamo.is_resume_code)) is not None:
            found[name] = stored_resume(resume, _scope_of(value, resume))
        elif (inner := _code_of(value, is_comprehension)) is not None and _scope_of(value, inner) is scope:
            guards.requires.add("comprehensions")
            found[name] = ComprehensionGlobal(stored_code(inner, original, scope, guards))
        elif id(value) in guards.constant_results:
            found[name] = PathGlobal(guards.constant_results[id(value)], weak=False)
        else:
            weak = isinstance(value, weakref.ref)
            path = guards.table.locate(value() if weak else value)
            if not isinstance(value, dict):
                guards.identity(path)
            found[name] = PathGlobal(path, weak)
    return found
