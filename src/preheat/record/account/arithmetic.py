"""Checks what a trace assumed of the Python numbers whose values it left open.

Dynamo guards only on the type of a dynamic number, and of a number that the code computes with and then passes on.
Yet it takes a dynamic number as finite, and it runs each operation on the values of the traced call. An operation that
raises there, such as a division by zero, sends the trace down another path.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch._dynamo import variables
from torch.fx.experimental.symbolic_shapes import ShapeGuardPythonPrinter

from preheat.errors import NotReplayable
from preheat.record.account import trackers
from preheat.record.account.census import Census
from preheat.record.guards.paths import as_source, escaped
from preheat.record.guards.translator import Translator

_DIVISIONS = ("truediv", "floordiv", "mod", "itruediv", "ifloordiv", "imod")
_POWERS_AND_SHIFTS = ("pow", "ipow", "lshift", "ilshift", "rshift", "irshift")
_WITH_A_DOMAIN = ("sqrt", "log2", "asin", "acos", "sinh", "cosh")
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def write(guards: Translator, census: Census) -> None:
    """Adds the checks. They run on every call, since each call brings other numbers."""
    for source, value, tracker in census.sightings.wrapped:
        is_dynamic = type(value) is int and issubclass(type(tracker), variables.SymNodeVariable)
        if is_dynamic and (path := census.path_of_source(source)) is not None:
            guards.answer("{0}.bit_length() < 64", path)
    for number in census.sightings.symbolic_floats:
        if number.node.hint is not None and number.node.expr.is_Symbol:
            guards.answer("math.isfinite({0})", _symbolic(guards, number))
    for function, operands in census.sightings.symbolic_calls:
        if (spelled := _partial_function(function, operands)) is not None:
            _raises_alike(guards, _call(guards, spelled, [_symbolic(guards, each) for each in operands]))
    for tracker in filter(_is_deferred, census.sightings.trackers):
        if not tracker.is_realized() and _converts(tracker._cache):
            _raises_alike(guards, _deferred(guards, census, tracker))


def _call(guards: Translator, function: str, operands: Sequence[int]) -> int:
    """Returns the path of a call's outcome, which is a tuple if the call raises."""
    slots = ", ".join(f"{{{slot}}}" for slot in range(len(operands)))
    return guards.table.add(f"outcome({function}, {slots})", *operands)


def _raises_alike(guards: Translator, outcome: int) -> None:
    guards.answer("isinstance({0}, tuple)", outcome)


def _partial_function(function: Any, operands: Sequence[Any]) -> str | None:
    """Returns the source of an operation that can raise for some values of these operands, or else None."""
    if any(isinstance(each, _SYMBOLIC) and each.node.hint is None for each in operands):
        return None  # The number comes from a tensor's data, so the trace could not compute with it.
    name = getattr(function, "__name__", "").lstrip("_").removeprefix("sym_")
    if name in _POWERS_AND_SHIFTS or (name in _DIVISIONS and _may_be_zero(operands[-1])):
        return f"module('operator').{name}"
    return f"math.{name}" if name in _WITH_A_DOMAIN else None


def _may_be_zero(number: Any) -> bool:
    if not isinstance(number, torch.SymInt):
        return isinstance(number, _SYMBOLIC)
    return 0 in number.node.shape_env.bound_sympy(number.node.expr)


def _symbolic(guards: Translator, number: Any) -> int:
    """Returns the path that computes a number from the frame's inputs."""
    if not isinstance(number, _SYMBOLIC):
        return guards.table.add(escaped(as_source(number)))
    expression, known = number.node.expr, number.node.shape_env.var_to_sources
    sources = {it: [each for each in known.get(it, ()) if not each.is_ephemeral()] for it in expression.free_symbols}
    if not all(sources.values()):
        raise NotReplayable("it computes with a dynamic number that cannot be traced back to an input")
    text = ShapeGuardPythonPrinter(sources, operator.attrgetter("name"), sources).doprint(expression)
    template, parents = guards.table.split(text)
    return guards.table.add(template, *parents)


def _is_deferred(tracker: Any) -> bool:
    """Returns True for the result of an operation that the rewritten code, and not the trace, is to compute."""
    return trackers.short_name(type(tracker)) == "ComputedLazyConstant"


def _converts(operation: Any) -> bool:
    """Returns True if a deferred operation turns an integer into a float, a text or a length. That can overflow."""
    return operation.op is str or (type(operation.value) not in (int, bool) and _has_integer(operation))


def _has_integer(operation: Any) -> bool:
    return any(it.is_realized() or type(it.peek_value()) is int for it in operation.lazy_vars)


def _deferred(guards: Translator, census: Census, tracker: Any) -> int:
    """Returns the path that computes a deferred result, or one of its operands."""
    if _is_deferred(tracker):
        function, operands = tracker._cache.op, tracker._cache.args
        home = "module('operator')." if getattr(operator, function.__name__, None) is function else ""
        return _call(guards, home + function.__name__, [_deferred(guards, census, each) for each in operands])
    path = census.path_of_source(tracker.source)
    return guards.table.add(escaped(as_source(census.real(tracker)))) if path is None else path
