"""Notes how a trace used each dict and set.

All of a container counts, order included, unless every access to its tracker's items was of a kind that is known to
show less. That keeps the hit when a registry or the environment gains an entry that the code never asked for, and when
a set of strings that is only searched comes in another order.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from types import BuiltinMethodType, FrameType
from typing import Any

from torch._dynamo import variables
from torch._dynamo.symbolic_convert import InstructionTranslator

from preheat.compat import dynamo

# Methods of a dict's tracker that look at one key.
_LOOKUPS = frozenset(
    {"__contains__", "getitem_const", "getitem_const_raise_exception_if_absent", "maybe_getitem_const", "dict_get"}
    | {"realize_key_vt", "install_dict_contains_guard", "mp_subscript_impl", "sq_contains_impl"}
)
# Methods of the tracker of a ``__dict__`` that look at one attribute. The owner's shape covers those.
_BY_NAME = frozenset({"contains", "getitem", "setitem", "delitem", "getitem_or_default"})
# The steps, operators, functions and methods whose result does not depend on a set's order.
_BLIND_STEPS = (
    *("CONTAINS_OP", "COMPARE_OP", "BUILD_SET", "SET_ADD", "SET_UPDATE", "POP_JUMP", "JUMP_IF", "UNARY_NOT"),
    *("IS_OP", "TO_BOOL", "LOAD_", "STORE_FAST"),
)
_SET_OPERATORS = frozenset({"|", "&", "-", "^", "|=", "&=", "-=", "^="})
_SET_OPERANDS: tuple[type, ...] = (set, frozenset, type({}.keys()), type({}.items()))
_BLIND_FUNCTIONS = (set, frozenset, len, bool, isinstance, sorted, min, max, any, all)
_BLIND_METHODS = frozenset(
    {"union", "intersection", "difference", "symmetric_difference", "issubset", "issuperset", "isdisjoint", "copy"}
    | {"add", "discard", "remove", "clear", "update", "intersection_update", "difference_update", "__contains__"}
    | {"symmetric_difference_update"}
)
# Dynamo's functions that turn a tracker into a real object, by how their names begin.
_MAKING_A_CONSTANT = ("<", "as_python_c", "guarded_method", "set_items", "get_function", "_get_function_impl")
# The second makes an inner function with its cells, such as a comprehension, only to ask whether to trace into it.
_DROPPING_THE_CONSTANT = ("is_python_constant", "check_verbose")


@dataclass
class DictUse:
    tracker: Any
    keys: list[Any] = field(default_factory=list)
    is_opened: bool = False


def program_frame(tracer: Any) -> Any:
    """Returns the traced frame that the current step belongs to. Dynamo does some built-ins' work in Python."""
    while tracer.parent is not None and str(tracer.f_globals.get("__name__")).startswith("torch._dynamo.polyfills"):
        tracer = tracer.parent
    return tracer


def _only_asks_if_constant(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_code.co_name.startswith(_MAKING_A_CONSTANT):
        frame = frame.f_back
    return frame is not None and frame.f_code.co_name in _DROPPING_THE_CONSTANT


def value_behind(tracker: Any) -> Any:
    """Returns the real function or constant of a tracker. Reading an attribute of a lazy one would add a guard."""
    tracker = tracker.unwrap()
    if issubclass(type(tracker), variables.LazyVariableTracker):
        return tracker.peek_value()
    held = vars(tracker)
    return held.get("fn", held.get("value", getattr(type(tracker), "_fn", None)))


def method_name(callee: Any) -> Any:
    held = vars(callee.unwrap())
    return held.get("name") or held.get("method_name") or getattr(held.get("descriptor"), "__name__", "")


def _is_blind_call(callee: Any, has_keywords: bool) -> bool:
    function, owner = value_behind(callee), vars(callee.unwrap()).get("obj")
    if any(function is each for each in _BLIND_FUNCTIONS):
        return not has_keywords  # With a key function, the order decides between equals.
    if type(function) is BuiltinMethodType and type(function.__self__) in (set, frozenset):
        return function.__name__ in _BLIND_METHODS  # Bound before the trace, as keyword.iskeyword is.
    is_blind = method_name(callee) in _BLIND_METHODS
    return is_blind and owner is not None and issubclass(owner.python_type(), set | frozenset)


class ContainerUses:
    def __init__(self) -> None:
        # All by the id of the tracker.
        self.dicts: dict[int, DictUse] = {}
        self.sets_in_order: dict[int, Any] = {}
        # Sets whose members Dynamo put through a real set, which orders them by hash.
        self.rehashed: dict[int, Any] = {}
        # Sets that the rewritten code builds anew from their members.
        self.handed_on: dict[int, Any] = {}
        self.is_finishing = False
        self._calls: dict[int, tuple[Any, bool]] = {}
        self._operands: dict[int, list[Any]] = {}

    def note_call(self, tracer: Any, callee: Any, args: Any, kwargs: Any) -> None:
        self._calls[id(tracer)] = (callee, bool(kwargs))

    def note_operator(self, tracer: Any, step: Any) -> None:
        self._operands[id(tracer)] = tracer.stack[-2:]

    def note_copy(self, tracker: Any) -> None:
        if issubclass(type(tracker), variables.ConstDictVariable) and not issubclass(type(tracker), dynamo.SetTracker):
            self._use(tracker).is_opened = True

    def _use(self, tracker: Any) -> DictUse:
        return self.dicts.get(id(tracker)) or self.dicts.setdefault(id(tracker), DictUse(tracker))

    def dict_read(self, tracker: Any, reader: FrameType) -> None:
        name, use = reader.f_code.co_name, self._use(tracker)
        if use.is_opened or name == "__init__" or name in _BY_NAME or _only_asks_if_constant(reader):
            return
        if name in _LOOKUPS and (key := dynamo.looked_up_key(reader)) is not None:
            use.keys.append(key)
        else:
            use.is_opened = True

    def set_read(self, tracker: Any, reader: FrameType) -> None:
        if self.is_finishing:
            self.handed_on[id(tracker)] = tracker
        if self.is_finishing or reader.f_code.co_name == "__init__" or _only_asks_if_constant(reader):
            return
        tracer = program_frame(InstructionTranslator.current_tx().output.current_tx)
        step = tracer.current_instruction
        if reader.f_code.co_name == "set_items" and step.opname not in ("CONTAINS_OP", "COMPARE_OP", "IS_OP"):
            self.rehashed[id(tracker)] = tracker
        if step.opname in ("CALL", "CALL_KW") and id(tracer) in self._calls:
            is_blind = _is_blind_call(*self._calls[id(tracer)])
        elif dynamo.binary_operator(step) in _SET_OPERATORS:
            # A dict or an ordered set on the other side takes the members in their order.
            is_blind = all(issubclass(each.python_type(), _SET_OPERANDS) for each in self._operands[id(tracer)])
        else:
            is_blind = step.opname.startswith(_BLIND_STEPS)
        if not is_blind:
            self.sets_in_order[id(tracker)] = tracker


def watched_items(on_read: Callable[[Any, FrameType], None]) -> property:
    """Returns a property for a tracker's field ``items`` that says who reads it. The field stays in ``__dict__``."""

    def read(tracker: Any) -> Any:
        on_read(tracker, sys._getframe(1))
        try:
            return tracker.__dict__["items"]
        except KeyError:
            raise AttributeError("items") from None

    return property(read, lambda tracker, items: vars(tracker).update(items=items))
