"""What the new process calls to rebuild objects. None of it runs a constructor or a hook of the program's."""

from __future__ import annotations

import abc
import collections
import contextlib
import contextvars
import ctypes
import functools
import importlib
import marshal
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

_CONTAINERS = (collections.OrderedDict, dict, list, set)
_ADD: dict[type, Any] = {list: list.append, set: set.add}


class Placeholder:
    """Stands for an object that was not handed over."""


class Call:
    """Is loaded as the result of calling the function."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self.parts = (function, args)


def native_base(kind: type) -> Any:
    """Returns the class in C that makes the instances."""
    return next(base for base in kind.__mro__ if isinstance(vars(base).get("__new__"), types.BuiltinMethodType))


def module(name: str) -> Any:
    try:
        return sys.modules.get(name) or importlib.import_module(name)
    except ModuleNotFoundError:  # It was loaded from a file by its path, as Triton's launchers are.
        return types.ModuleType(name)


def unlisted_module(name: str) -> types.ModuleType:
    return sys.modules.setdefault(name, types.ModuleType(name))


def member(holder: Any, name: str, kind: str) -> Any:
    """Returns a library's own copy of an object, unless that is something else here."""
    found = vars(holder).get(name) if isinstance(holder, type | types.ModuleType) else getattr(holder, name, None)
    return found if type(found).__name__ == kind else Placeholder()


def cell_of(function: Any, index: int) -> Any:
    held = getattr(function, "__closure__", None) or ()
    return held[index] if index < len(held) else types.CellType(Placeholder())


def assign(holder: Any, name: str, value: Any) -> None:
    if isinstance(holder, type):
        if vars(holder).get(name, assign) is not value:
            native_base(type(holder)).__setattr__(holder, name, value)
    else:
        (holder if type(holder) is dict else vars(holder))[name] = value


def override(holder: Any, name: str, value: Any) -> None:
    """Gives a library's global or class attribute the value that it had in the parent."""
    if Placeholder not in (type(holder), type(value)):
        assign(holder, name, value)


def _container_base(value: Any) -> Any:
    return next((base for base in _CONTAINERS if issubclass(type(value), base)), None)


def items_of(value: Any) -> list[Any] | None:
    """Returns what a dict, list or set holds, past any method of a subclass. It is None for any other object."""
    base = _container_base(value)
    return base and list(base.items(value) if issubclass(base, dict) else base.__iter__(value))


def refill(table: Any, items: Any) -> None:
    if (base := _container_base(table)) is not None and type(items) is list:
        base.clear(table)
        for item in items:
            base.__setitem__(table, *item) if issubclass(base, dict) else _ADD[base](table, item)


def new_code(marshalled: bytes, constants: tuple[Any, ...]) -> types.CodeType:
    code: types.CodeType = marshal.loads(marshalled)
    return code.replace(co_consts=constants)


def set_fields(target: Any, fields: dict[str, Any]) -> None:
    for name, value in fields.items():
        setattr(target, name, value)


def set_dict(target: Any, attributes: dict[str, Any]) -> None:
    vars(target).clear()
    vars(target).update(attributes)


def fill_function(function: Any, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
    set_fields(function, state[0])
    fill(function, (state[1], None))


@contextlib.contextmanager
def _subclass_hooks_off(bases: tuple[type, ...]) -> Iterator[None]:
    hooks = {it: vars(it).get("__init_subclass__") for base in bases for it in base.__mro__}
    with contextlib.ExitStack() as undo:
        for base, hook in hooks.items():
            if type(hook) is classmethod:
                assign(base, "__init_subclass__", classmethod(lambda kind: None))
                undo.callback(assign, base, "__init_subclass__", hook)
        yield


def new_class(metaclass: type, name: str, bases: tuple[type, ...], head: dict[str, Any]) -> type:
    native = native_base(metaclass)
    with _subclass_hooks_off(bases):
        kind: type = native.__new__(metaclass, name, bases, head)
    native.__init__(kind, name, bases, head)
    if isinstance(kind, abc.ABCMeta):
        abc._abc_init(kind)  # type: ignore[attr-defined]
    return kind


def fill_class(kind: type, state: tuple[dict[str, Any], list[type]]) -> None:
    members, virtual_subclasses = state
    for name, value in members.items():
        assign(kind, name, value)
    for each in virtual_subclasses:
        abc.ABCMeta.register(kind, each)  # type: ignore[arg-type]


def new_instance(kind: type, *args: Any) -> Any:
    instance = native_base(kind).__new__(kind, *args)
    # It is never freed: its finaliser would close or remove what the program still uses.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(instance))
    return instance


def fill(target: Any, state: tuple[dict[str, Any], Any]) -> None:
    """Gives an object its attributes, and a list or a dict its items."""
    (attributes, items), kind = state, type(target)
    slots = {n: it for base in kind.__mro__ for n, it in vars(base).items() if type(it) is types.MemberDescriptorType}
    for name, value in attributes.items():
        # Dynamo knows a compiled or disabled function by this.
        value = id(target) if name == "_torchdynamo_wrapper_id" and value is None else value
        if name in slots and "__slots__" in vars(slots[name].__objclass__):
            slots[name].__set__(target, value)
        else:
            native_base(kind).__getattribute__(target, "__dict__")[name] = value
    refill(target, items)


def cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def context_variable(name: str, default: dict[str, Any]) -> Any:
    return contextvars.ContextVar(name, **default)


def set_variable(variable: Any, value: Any) -> None:
    if type(variable) is contextvars.ContextVar:
        variable.set(value)


def operator(name: str) -> Any:
    return functools.reduce(getattr, name.split("."), torch.ops)
