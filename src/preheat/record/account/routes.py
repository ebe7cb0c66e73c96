"""Finds paths to the objects that Dynamo wrapped without a source.

It got each from an object that it had already: a class's member, a function's default or cell, an item of one of
those. Which of them it used is not known, so every way to the object is reported.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import types
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from preheat.errors import NotReplayable
from preheat.record.guards.paths import PathTable, as_source, escaped
from preheat.replay.identity.fingerprint import annotations_of, by_name, cells, is_wrapper, literal
from preheat.replay.identity.origins import home_of, is_compiler, is_fixed
from preheat.replay.identity.outline import SEQUENCES, attributes, typing_parts

_MAX_OBJECTS = 50_000
# The tables of a class that Dynamo reads with no traced line naming them.
_READ_DIRECTLY = ("__dataclass_fields__", "_member_map_", "_field_defaults")
_PARTS = {
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__",),
    types.MethodWrapperType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    collections.defaultdict: ("default_factory",),
    slice: ("start", "stop", "step"),
}


@dataclass
class Step:
    """An object, and how it is reached: by a path that exists, or from its holder by a template."""

    value: Any
    path: int | None = None
    holder: Step | None = None
    template: str = ""

    def added_to(self, table: PathTable) -> int:
        if self.path is None:
            assert self.holder is not None
            self.path = table.add(self.template, self.holder.added_to(table))
        return self.path

    def holders(self) -> Iterator[Step]:
        if self.holder is not None:
            yield self.holder
            yield from self.holder.holders()


def _item(name: str, container: str = "attributes") -> str:
    return f"{container}({{0}})[{escaped(repr(name))}]"


def _items(value: Any) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    if issubclass(kind, dict | types.MappingProxyType):
        fetch = "dict_item({{0}}, {})" if issubclass(kind, dict) else "{{0}}[{}]"
        for index, (key, held) in enumerate(dict.items(value) if issubclass(kind, dict) else value.items()):
            try:
                yield fetch.format(escaped(as_source(key))), held
            except NotReplayable:
                yield f"list({{0}})[{index}]", key
                yield f"list({{0}}.values())[{index}]", held
    elif issubclass(kind, (*SEQUENCES, set, frozenset)):
        base: Any = next(each for each in (*SEQUENCES, set, frozenset) if issubclass(kind, each))
        fetch = "{{0}}[{}]" if kind in SEQUENCES else "list({{0}})[{}]"
        yield from ((fetch.format(index), held) for index, held in enumerate(base.__iter__(value)))


def parts_of(value: Any, names: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Yields what an object holds, each with the template that fetches it. A class yields the members in ``names``."""
    kind = type(value)
    if issubclass(kind, type):
        yield "type({0})", kind
        for index, base in enumerate(value.__mro__[1:], 1):
            yield f"{{0}}.__mro__[{index}]", base
        for name, member in vars(value).items():
            # Python 3.14 computes annotations at the first reading, with a function that counts only if it ran.
            if name in ("__annotate_func__", "__annotations_cache__"):
                if name == "__annotations_cache__" and "__annotations__" in names:
                    yield "{0}.__annotations__", member
                elif name == "__annotate_func__" and "__annotate__" in names:
                    yield _item(name, "vars"), member
            elif (
                name in names
                or name in _READ_DIRECTLY
                or (name.startswith("__") and (callable(member) or hasattr(member, "__get__")))
            ):
                yield _item(name, "vars"), member
        return
    if kind is not dataclasses.Field and by_name(value) is not None:
        yield from ((f"{{0}}.{name}", part) for name, part in typing_parts(value).items())
        return
    if kind is types.FunctionType:
        for name in ("__defaults__", "__kwdefaults__", "__code__"):
            yield f"{{0}}.{name}", getattr(value, name)
        if "__annotations__" in names:
            yield "{0}.__annotations__", annotations_of(value)
        if "__annotate__" in names and hasattr(value, "__annotate__"):
            yield "{0}.__annotate__", value.__annotate__
        # Dynamo goes around a compiled function's wrapper, by the marks in its __dict__.
        for name, held in () if is_wrapper(value) else cells(value).items():
            # Through this cell an annotation sees its class's members. The class itself leads to those that count.
            if name != "__classdict__" or value.__name__ != "__annotate__":
                yield f"{{0}}.__closure__[{value.__code__.co_freevars.index(name)}].cell_contents", held
    else:
        yield "type({0})", kind
    for base, fields in _PARTS.items():
        yield from ((f"{{0}}.{name}", getattr(value, name)) for name in fields if issubclass(kind, base))
    yield from _items(value)
    if not issubclass(kind, staticmethod | classmethod):
        yield from ((_item(name), held) for name, held in attributes(value).items() if type(name) is str)


def search(
    roots: Iterable[Step], wanted: Collection[int], closed: Collection[int], names: Collection[str]
) -> Iterator[Step]:
    """Yields each step from a reachable object to one whose id is in ``wanted``. It enters none in ``closed``."""
    waiting = collections.deque(roots)
    seen = {id(step.value): step.value for step in waiting}
    while waiting and wanted:
        # A way that was not found could lead to another object in the next process.
        if len(seen) > _MAX_OBJECTS:
            raise NotReplayable(f"its classes and functions hold more than {_MAX_OBJECTS} objects, too many to check")
        holder = waiting.popleft()
        for template, value in parts_of(holder.value, names):
            step = Step(value, None, holder, template)
            if id(value) in wanted:
                yield step
            # A tuple of plain values may hold a frozen set, whose order can count.
            elif (type(value) is not tuple and literal(value) is not None) or not _leads_on(step):
                continue
            if id(value) not in seen and id(value) not in closed:
                seen[id(value)] = value
                waiting.append(step)


def _leads_on(step: Step) -> bool:
    """Returns False for what Dynamo cannot have passed through without wrapping it."""
    kind = type(step.value)
    if issubclass(kind, type):
        return step.template == "type({0})" or step.template.startswith("{0}.__mro__")
    if kind is types.FunctionType and is_fixed(home_of(step.value)):
        return False
    return not (issubclass(kind, torch.Tensor | torch.nn.Module | types.ModuleType) or is_compiler(home_of(step.value)))
