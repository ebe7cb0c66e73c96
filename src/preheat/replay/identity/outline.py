"""Fingerprints what a trace can have learnt from the data that it looked at.

An object's *shape* is what remains once its parts are checked on their own: its type, its length, which attributes it
has. Its *whole* is all the data that it holds, at any depth.
"""

from __future__ import annotations

import collections.abc
import dataclasses
import functools
import re
import sys
import threading
import types
import weakref
import zlib
from collections.abc import Collection, Iterable
from typing import Any

import torch

from preheat.compat import dtensor
from preheat.entry.digest import of_inputs
from preheat.errors import NotReplayable
from preheat.replay.identity.fingerprint import (
    NATIVE_CALLABLES,
    Fingerprinter,
    by_name,
    cells,
    is_native_class,
    is_torch_name,
    literal,
    name_of,
    without_dynamo_patch,
    wrapped_functions,
)
from preheat.replay.identity.origins import home_of, is_compiler, is_fixed

MODULE_TABLES = ("_parameters", "_buffers", "_modules")
HOOK_TABLES = (
    *("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs", "_backward_pre_hooks", "_backward_hooks"),
    *("_forward_hooks", "_forward_hooks_with_kwargs", "_forward_hooks_always_called"),
)
# The label of the fingerprint of a container's order.
ORDER = "the order"
SEQUENCES = (tuple, list, collections.deque)
# Native classes whose parts Dynamo wraps one by one, each with a path of its own.
_TAKEN_APART: tuple[type, ...] = (
    *(dict, types.MappingProxyType, set, frozenset, *SEQUENCES, slice, range, type(iter(()))),
    *(types.SimpleNamespace, threading.local, functools.partial, weakref.ref, property, staticmethod, classmethod),
    *(types.FunctionType, functools._lru_cache_wrapper, type(collections.OrderedDict().values())),
)
_PLAIN_CONTAINERS = (tuple, list, dict, set, frozenset, collections.OrderedDict, types.MappingProxyType)
# Set by Dynamo, or by the class itself, in a process that has traced.
_MARKS = re.compile(r"___\w+_generation_tag_patch|__slotnames__|_inverted_|_torchdynamo_wrapper_id")
_MAX_PARTS = 100_000


def name_code(name: str) -> int:
    """Returns the number that stands for a name in an entry. The name itself could be a secret."""
    return zlib.crc32(name.encode(errors="surrogatepass"))


def attributes(value: Any) -> dict[str, Any]:
    """Returns an object's ``__dict__`` and the slots that are set, without running any of its code."""
    kind = type(value)
    if issubclass(kind, threading.local):
        return dict(threading.local.__getattribute__(value, "__dict__"))
    try:
        found: dict[str, Any] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        found = {}
    for base in kind.__mro__ if hasattr(kind, "__slots__") else ():
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            if type(slot) is types.MemberDescriptorType:
                try:
                    found = {**found, name: slot.__get__(value)}
                except AttributeError:
                    continue
    return found


def ordered_keys(mapping: Any) -> list[Any]:
    """Returns the keys in order. An OrderedDict has two orders, its own and the dict's below it: both are given."""
    if not isinstance(mapping, dict):
        return list(mapping)
    own = collections.OrderedDict.keys(mapping) if isinstance(mapping, collections.OrderedDict) else ()
    return [*dict.keys(mapping), *own]


def typing_parts(value: Any) -> dict[str, Any]:
    """Returns what a type hint holds that its text does not show in full."""
    if type(value).__module__ not in ("typing", "types"):
        return {}
    names = ("__origin__", "__args__", "__metadata__", "__bound__", "__constraints__", "__supertype__")
    return {name: getattr(value, name) for name in names if hasattr(value, name)}


def _hooks(state: dict[str, Any]) -> str:
    """Returns the layout of a module's hooks. Their keys count every hook of the process, so they are renumbered."""
    tables = [ordered_keys(state.get(name) or ()) for name in HOOK_TABLES]
    numbers: dict[Any, int] = {}
    return str([[numbers.setdefault(key, len(numbers)) for key in table] for table in tables])


def _base_of(value: Any, bases: Iterable[type]) -> Any:
    return next(base for base in bases if issubclass(type(value), base))


class Outliner:
    """``names`` holds the code of each name that the traced code mentions or computes."""

    def __init__(self, fingerprints: Fingerprinter, names: Collection[int] = ()) -> None:
        self.fingerprints = fingerprints
        self.names = frozenset(names)
        self._shapes: dict[tuple[Any, ...], str] = {}

    def shape(self, value: Any) -> str:
        kind = type(value)
        if issubclass(kind, torch.nn.Module):
            state = attributes(value)
            tables = tuple([tuple(state.get(name, ())) for name in MODULE_TABLES])
            layout = (id(kind), tuple(state), tables, any(map(state.get, HOOK_TABLES)) and _hooks(state))
            # A large model has hundreds of layers, and a dozen layouts.
            if layout not in self._shapes:
                parts = {name: " ".join(keys) for name, keys in zip(MODULE_TABLES, tables, strict=True)}
                self._shapes[layout] = self._shape(value, parts | {"hooks": str(layout[-1])})
            return self._shapes[layout]
        if kind is types.MethodType:
            owner = value.__self__
            # Dynamo reads the settings of torch's own context managers from the object behind their methods.
            is_setting = is_torch_name(type(owner).__module__) and hasattr(type(owner), "__enter__")
            return self.whole((name_of(value.__func__), owner if is_setting else type(owner)))
        if is_native_class(kind) and not issubclass(kind, _TAKEN_APART):
            return self.whole(value, must_know=False)
        parts = {}
        if issubclass(kind, set | frozenset):
            parts["members"] = self.whole(set(_base_of(value, (set, frozenset)).__iter__(value)))
        elif issubclass(kind, SEQUENCES):
            parts["length"] = str(_base_of(value, SEQUENCES).__len__(value))
        elif issubclass(kind, functools.partial):
            parts["arguments"] = " ".join([str(len(value.args)), *value.keywords])
        if issubclass(kind, collections.deque):
            parts["maxlen"] = str(value.maxlen)
        return self._shape(value, parts)

    def _shape(self, value: Any, parts: dict[str, str]) -> str:
        kind = type(value)
        present = sorted(name for name in attributes(value) if self._may_be_asked_for(name, kind))
        return self.fingerprints.composite(value, parts | {"attributes": " ".join(present)}, f"a {name_of(kind)}")

    def _may_be_asked_for(self, name: Any, kind: type) -> bool:
        """Beside the traced code's names, Dynamo looks for private marks, and for what hides a method."""
        if type(name) is not str or _MARKS.fullmatch(name):
            return False
        if name == "_is_torch_compile" and issubclass(kind, torch.nn.Module):
            # Plain torch.compile leaves this on a module, and Dynamo reads it from functions alone.
            return name_code(name) in self.names
        # A mark is an identifier. FSDP keeps its state under a private name that is new in each process, and is none.
        if (name.startswith("_") and name.isidentifier()) or name_code(name) in self.names:
            return True
        return any(type(vars(base).get(name)) is types.FunctionType for base in kind.__mro__)

    def order(self, container: Any) -> str:
        """Returns the fingerprint of a dict's keys or a set's members, in the order that iteration gives."""
        if not (isinstance(container, collections.abc.Set) or hasattr(type(container), "keys")):
            return name_of(type(container))  # Iterating over it could fail, or use it up.
        keys = [key for key in ordered_keys(container) if not (type(key) is str and _MARKS.fullmatch(key))]
        described = [literal(key) or self.whole(key, must_know=False) for key in keys]
        parts = {"members": f"#{of_inputs(sorted(described))}", "order": f"#{of_inputs(described)}"}
        return self.fingerprints.composite(container, parts, ORDER)

    def whole(self, value: Any, must_know: bool = True) -> str:
        """Raises NotReplayable if the object's state cannot be read, unless ``must_know`` is off."""
        return literal(value) or f"#{of_inputs(_Whole(self.fingerprints, value if must_know else None).of(value))}"

    def whole_as_text(self, value: Any) -> str:
        """Returns what ``whole`` makes its fingerprint of."""
        return repr(_Whole(self.fingerprints, None).of(value))

    def answer(self, value: Any) -> str:
        """Returns the fingerprint of what a hook gave Dynamo. An object that Dynamo then reads has its own checks.

        A plain container counts whole, since the hook may have made it, and then no path leads to it.
        """
        return literal(value) or (self.whole(value) if type(value) in _PLAIN_CONTAINERS else name_of(type(value)))


class _Whole:
    """One walk over an object's data.

    It stops at tensors, classes, Python modules and layers. Dynamo cannot read one of those without wrapping it, and
    then it has checks of its own.
    """

    def __init__(self, fingerprints: Fingerprinter, must_know: Any) -> None:
        self.fingerprints = fingerprints
        self.must_know = must_know
        self.seen: dict[int, tuple[int, Any]] = {}
        self.budget = _MAX_PARTS

    def of(self, value: Any) -> Any:
        if (text := literal(value)) is not None:
            return text
        self.budget -= 1
        if self.budget < 0:
            raise NotReplayable(f"it holds more than {_MAX_PARTS} objects")
        value = without_dynamo_patch(value)
        kind = type(value)
        if issubclass(kind, type):
            return name_of(value)
        if issubclass(kind, NATIVE_CALLABLES):
            owner = getattr(value, "__self__", None)
            named = issubclass(type(owner), type | types.ModuleType) or literal(owner)
            return [getattr(value, "__module__", None), value.__qualname__, self.of(owner) if named else None]
        if not issubclass(kind, dataclasses.Field) and (name := by_name(value)) is not None:
            return [name, self._all(typing_parts(value).values())]
        if _is_array(kind) or (issubclass(kind, torch.nn.Module) and self.seen):
            return name_of(kind)
        if id(value) in self.seen:
            return self.seen[id(value)][0]
        if kind is not tuple and kind is not types.MethodType:
            self.seen[id(value)] = (len(self.seen), value)
        return [name_of(kind), self._parts(value)]

    def _all(self, values: Iterable[Any]) -> list[Any]:
        return [self.of(each) for each in values]

    def _attributes(self, value: Any) -> list[Any]:
        return [self._all(pair) for pair in list(attributes(value).items()) if not _MARKS.fullmatch(str(pair[0]))]

    def _parts(self, value: Any) -> Any:
        kind = type(value)
        if kind is types.FunctionType:
            return self._function(value)
        if kind is types.CodeType or dtensor.is_mesh(value):
            return self.fingerprints.of(value)
        if dtensor.is_spec(value):
            return [self._all(pair) for pair in dtensor.spec_state(value).items()]
        if kind is types.MethodType:
            return self._all((value.__func__, value.__self__))
        if (inner := wrapped_functions(value)) is not None:
            return self._all(inner)
        if home_of(value).startswith("preheat."):
            return None
        return [self._contents(value) if is_native_class(kind) else None, self._attributes(value)]

    def _function(self, function: types.FunctionType) -> Any:
        home = home_of(function)
        if is_compiler(home):
            return self.fingerprints.of(function)
        data = [function.__name__, function.__defaults__, function.__kwdefaults__, cells(function)]
        return [
            self.fingerprints.function(function),
            self._all(data),
            None if is_fixed(home) else self._attributes(function),
        ]

    def _contents(self, value: Any) -> Any:
        """Returns what the native part of an object holds."""
        kind = type(value)
        if issubclass(kind, dict | types.MappingProxyType):
            values = dict.values(value) if isinstance(value, dict) else value.values()
            factory = value.default_factory if issubclass(kind, collections.defaultdict) else None
            return self._all((*ordered_keys(value), *values, factory))
        if issubclass(kind, SEQUENCES):
            maxlen = value.maxlen if issubclass(kind, collections.deque) else None
            return self._all((*_base_of(value, SEQUENCES).__iter__(value), maxlen))
        if issubclass(kind, set | frozenset):
            # Each member is walked alone, so that the result does not depend on their order.
            members = _base_of(value, (set, frozenset)).__iter__(value)
            return sorted(of_inputs(self._apart().of(member)) for member in members)
        if issubclass(kind, weakref.ref):
            return name_of(type(weakref.ref.__call__(value)))
        if kind is re.Match:
            return self._all((value.re, value.string, value.regs, value.pos, value.endpos))
        if issubclass(kind, types.SimpleNamespace | threading.local):
            return None
        # A partial makes its `__dict__` when that is first read, and its state shows whether it has one.
        attributes(value)
        try:
            # The pickle protocol is the one general way to read native state. Only numbers and parts are kept.
            reduced = value.__reduce_ex__(4)
        except Exception:
            if value is self.must_know and not is_torch_name(kind.__module__):
                raise NotReplayable(f"the state of a {name_of(kind)} cannot be read") from None
            return None
        return reduced if type(reduced) is str else self._all(reduced[1:])

    def _apart(self) -> _Whole:
        walk = _Whole(self.fingerprints, None)
        walk.seen, walk.budget = dict(self.seen), self.budget
        return walk


def _is_array(kind: type) -> bool:
    numpy = sys.modules.get("numpy")
    return issubclass(kind, torch.Tensor) or (numpy is not None and issubclass(kind, numpy.ndarray))
