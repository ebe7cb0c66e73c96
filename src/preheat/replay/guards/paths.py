"""Fetches the values behind stored paths, one at a time, and names them as the user would."""

from __future__ import annotations

import functools
import operator
import re
import types
from collections.abc import Callable, Collection, Sequence
from typing import Any

from preheat.compat.evaluator import Frame
from preheat.entry.guards import Check, Path
from preheat.replay.guards import helpers

_PLAIN_STEP = re.compile(r"\{0\}(?:\.(\w+)|\['(\w+)'\])", re.ASCII)


class Unreachable(Exception):
    """A path leads nowhere in this frame. ``found`` is the kind of value that stood in the way, if one did."""

    def __init__(self, path: int, found: str = "") -> None:
        self.path = path
        self.found = found


def kind_of(value: Any) -> str:
    # Classes and modules take on other metaclasses and subclasses as a process goes on.
    return "type" if isinstance(value, type) else "module" if isinstance(value, type(re)) else type(value).__name__


@functools.lru_cache(maxsize=8192)
def _plain_step(template: str) -> Callable[[Any], Any] | None:
    """Returns the getter of an attribute or an item. A model has hundreds, and compiling each would be slow."""
    if (plain := _PLAIN_STEP.fullmatch(template)) is None:
        return None
    attribute, key = plain.groups()
    return operator.attrgetter(attribute) if attribute else operator.itemgetter(key)


@functools.lru_cache(maxsize=8192)
def _code(template: str, arity: int) -> types.CodeType:
    names = [f"_{index}" for index in range(arity)]
    return compile(f"lambda {', '.join(['L', 'G', 'B', 'C', *names])}: {template.format(*names)}", "<string>", "eval")


@functools.lru_cache(maxsize=8192)
def _function(template: str, arity: int) -> Callable[..., Any]:
    function: Callable[..., Any] = eval(_code(template, arity), helpers.NAMESPACE)
    return function


def compile_ahead(paths: Sequence[Path]) -> None:
    """Compiles what fetching the paths will need, and runs none of it."""
    for path in paths:
        if _plain_step(path.template) is None:
            _code(path.template, len(path.parents))


class Values:
    def __init__(self, paths: Sequence[Path], frame: Frame, importable: Collection[str] = ()) -> None:
        self.paths = paths
        self.importable = importable
        self._scopes = (frame.f_locals, frame.f_globals, frame.f_builtins, frame.closure)
        self._fetched: dict[int, Any] = {}

    def __getitem__(self, index: int) -> Any:
        if index in self._fetched:
            return self._fetched[index]
        path = self.paths[index]
        parents = tuple(map(self._parent, path.parents))
        try:
            if len(parents) == 1 and (step := _plain_step(path.template)):
                value = step(*parents)
            else:
                if not parents and (name := imported_by(path)) in self.importable:
                    helpers.import_module(name)
                value = _function(path.template, len(parents))(*self._scopes, *parents)
        except Exception as error:  # A path can run the user's properties, which can raise anything.
            raise Unreachable(index) from error
        self._fetched[index] = value
        return value

    def fetched(self) -> Collection[Any]:
        return self._fetched.values()

    def _parent(self, index: int) -> Any:
        value = self._fetched[index] if index in self._fetched else self[index]
        expected = self.paths[index].kind
        if expected and type(value).__name__ != expected and kind_of(value) != expected:
            raise Unreachable(index, kind_of(value))
        return value

    def passes(self, check: Check) -> bool:
        subjects = [self[path] for path in check.paths]
        try:
            return bool(_function(check.test, len(subjects))(*self._scopes, *subjects))
        except (ArithmeticError, AttributeError, TypeError, ValueError, RuntimeError):
            return False


def imported_by(path: Path) -> str:
    return path.template[8:-2] if path.template.startswith("module('") and path.template.endswith("')") else ""


def expression(paths: Sequence[Path], index: int) -> str:
    path = paths[index]
    return path.template.format(*(expression(paths, parent) for parent in path.parents))


_SPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\b[LGB]\['(\w+)'\]", r"\1"),
        (r"module\('([\w.]+)'\)", r"\1"),
        (r"dict_item\((.+?), ('[^']*'|b'[^']*'|\d+)\)", r"\1[\2]"),
        (r"\.__dict__\['(\w+)'\]", r".\1"),
        (r"\._(?:modules|parameters|buffers)\['(\d+)'\]", r"[\1]"),
        (r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1"),
        (r"\bkwargs\['(\w+)'\]", r"\1"),
        (r"[\w.]*environ\._data\[b?'(\w+)'\]", r"$\1"),
        (r"\.size\(\)\[(\d+)\]", r".size(\1)"),
        (r"___(?:as_tensor|from_numpy)\((.+?)\)(?:\.item\(\))?", r"\1"),
        (r"^outcome\(getattr, (.+), '(\w+)'\)", r"\1.\2"),
        (r"^outcome\(type\((.+)\)\.__instancecheck__, \1, (.+)\)", r"isinstance(\2, \1)"),
        (r"^outcome\(type\((.+)\)\.__subclasscheck__, \1, (.+)\)", r"issubclass(\2, \1)"),
        (r"^outcome\(type\((.+)\)\.(\w+), \1(?:, )?", r"\1.\2("),
        (r"^outcome\((\w+), ", r"\1("),
        (r"^place_of\((.+), ([^,]+)\)", r"the place of \2 in \1"),
        (r"^observed\(.*", r"the code of its tensor subclasses"),
        (r"\.__tensor_flatten__\(\)\[0\]", r"'s list of inner tensors"),
        (r"^dtensor_rules\(\)", r"DTensor's rules"),
        (r"^jagged_rules\(\)", r"the operators of jagged tensors"),
        (r"by_name\((.+)\)\[\d+\]", r"a member of \1"),
        (r"^own_rank\(\)", r"the rank"),
        (r"^lineage\(.*", r"which classes derive from which"),
        (r"^storages\(.*", r"which inputs share memory"),
        (r"^is_aligned\((.+)\)", r"whether \1 starts at a multiple of 16 bytes"),
        (r"^hasattr\((.+), '_dynamo_static_input_type'\)", r"whether \1 has mark_static_address"),
        (r"^getattr\((.+), '_dynamo_static_input_type', None\)", r"the mark_static_address of \1"),
        (r"^optimizer_layout\((.+)\)", r"the layout of the gradients and state of \1"),
        (r"^tree_roles\((.+)\)", r"the pytree registration of \1"),
        (r"^hash\('preheat'\)", r"the order of sets of strings (PYTHONHASHSEED)"),
        (r"\bvars\((.+?)\)\['(\w+)'\]", r"\1.\2"),
        (r"\.__mro__\[0\]", ""),
        (r"\b___stack\d+", "a value from before the graph break"),
        (r"\b__main__\.", ""),
    )
]


def spelled(text: str) -> str:
    for pattern, replacement in _SPELLINGS:
        text = pattern.sub(replacement, text)
    return text
