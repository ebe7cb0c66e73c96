"""Follows the results of ``id()`` and ``hash()``, which differ in each process.

Such a number may serve as a key, and be compared with another for equality. That shows only which objects are the
same, and the entry checks that. The rewritten code may also hand on the id of an object that has a path, since a hit
can work that out anew. Any other use refuses the entry.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Any

from torch._dynamo import variables
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables.base import VariableTracker

from preheat.compat import dynamo
from preheat.errors import NotReplayable
from preheat.record.account.call_events import OnReturn
from preheat.record.account.calls import CallWatcher
from preheat.record.account.containers import method_name, program_frame, value_behind
from preheat.record.guards.paths import BY_ADDRESS
from preheat.replay.identity.fingerprint import NATIVE_CALLABLES

# A smaller number is the hash of a number.
_LEAST_ADDRESS = 2**20
_COMPUTING_STEPS = ("BINARY_OP", "UNARY_INVERT", "UNARY_NEGATIVE", "FORMAT_", "CONVERT_VALUE", "COMPARE_OP")
_HARMLESS_FUNCTIONS = (
    *(id, hash, len, bool, isinstance, type, getattr, setattr, hasattr, iter, next, zip, enumerate, reversed, any, all),
    *(dict, list, tuple, set, frozenset),
)
_TRACED_INTO = (
    variables.functions.BaseUserFunctionVariable,
    variables.UserDefinedObjectVariable,
    variables.UserDefinedClassVariable,
    variables.FunctoolsPartialVariable,
)
_IN_TEXT = re.compile(r" at 0x[0-9a-f]{6,}|<module '.*' from ")


class Addresses:
    def __init__(self, calls: CallWatcher) -> None:
        self.taken: set[int] = set()
        self._calls = calls
        self._is_misused = False
        # How many calls are under way that order by a key function. They compare its results out of sight.
        self._orderings = 0

    def note_result(self, result: Any) -> None:
        number = vars(result).get("value") if result is not None else None
        if type(number) is int and abs(number) >= _LEAST_ADDRESS:
            self.taken.add(number)
            self._is_misused |= self._orderings > 0
            # Few traces take an address, and the others are spared a hook on each step.
            self._calls.hook(InstructionTranslatorBase.step, self._stepping)

    def note_call(self, tracer: Any, callee: Any, args: Any, kwargs: Any) -> OnReturn | None:
        if self.taken and self._holds_address(tracer, (*args, *kwargs.values())):
            self._note_use(callee.unwrap())
        if method_name(callee) == "__hash__":
            return lambda _: self.note_result(tracer.stack[-1] if tracer.stack else None)
        if "key" not in kwargs or not _is_ordering(callee):
            return None
        self._orderings += 1
        return self._end_ordering

    def _end_ordering(self, result: Any) -> None:
        self._orderings -= 1

    def _note_use(self, callee: Any) -> None:
        owner = vars(callee).get("obj")
        if owner is not None:
            # A container's methods only keep and compare. A string's or a tensor's compute.
            computes = issubclass(type(owner.unwrap()), (variables.ConstantVariable, variables.TensorVariable))
        else:
            is_lazy = issubclass(type(callee), variables.LazyVariableTracker)
            function = value_behind(callee)
            is_traced = issubclass(type(callee), _TRACED_INTO) or (is_lazy and not _is_native(function))
            computes = not is_traced and not any(function is each for each in _HARMLESS_FUNCTIONS)
        self._is_misused |= computes

    def _stepping(self, tracer: Any) -> None:
        if tracer.instruction_pointer is None:
            return
        step = tracer.instructions[tracer.instruction_pointer]
        is_harmless = step.opname == "COMPARE_OP" and step.argval in ("==", "!=")
        if step.opname.startswith(_COMPUTING_STEPS) and not (is_harmless or dynamo.binary_operator(step) == "[]"):
            operands = tracer.stack[-1 if step.opname.startswith(("UNARY", "CONVERT", "FORMAT_S")) else -2 :]
            self._is_misused |= self._holds_address(tracer, operands)
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            self._is_misused |= _number(tracer.stack[-1]) in self.taken

    def _holds_address(self, tracer: Any, trackers: Iterable[Any]) -> bool:
        # What a __hash__ computes is noted as an address in its turn.
        return program_frame(tracer).f_code.co_name != "__hash__" and not self.taken.isdisjoint(_numbers(trackers))

    def check(self, numbers: Iterable[Any], texts: Iterable[str]) -> None:
        """Refuses if an address was computed with, or is among ``numbers``, or was written into one of ``texts``."""
        if self._is_misused or any(type(each) is int and each in self.taken for each in numbers):
            raise NotReplayable(BY_ADDRESS)
        if any(map(_IN_TEXT.search, texts)):
            raise NotReplayable("it turns an object into text that holds its address or its file")


def _is_ordering(callee: Any) -> bool:
    function = value_behind(callee)
    return any(function is each for each in (sorted, min, max, list.sort)) or method_name(callee) == "sort"


def _is_native(function: Any) -> bool:
    return isinstance(function, NATIVE_CALLABLES) or (type(function) is type and function.__module__ == "builtins")


def _number(tracker: Any) -> int | None:
    value = vars(tracker.unwrap()).get("value") if issubclass(type(tracker), VariableTracker) else None
    return value if type(value) is int else None


def _numbers(trackers: Iterable[Any]) -> Iterator[int | None]:
    """Yields the numbers in the trackers, and in the lists, dicts and sets among them."""
    waiting, seen = list(trackers), set()
    while waiting:
        tracker = waiting.pop()
        if issubclass(type(tracker), VariableTracker) and id(tracker) not in seen:
            seen.add(id(tracker))
            yield _number(tracker)
            held = vars(tracker.unwrap())
            items = held.get("items")
            if isinstance(items, dict):
                waiting += [*(key.vt for key in items), *items.values()]
            waiting += [*(items if isinstance(items, list) else ()), held.get("dv_dict"), held.get("_base_vt")]
