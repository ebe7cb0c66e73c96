"""Pickles objects so that each has the same fingerprint in the new process, and is shared as it is here."""

from __future__ import annotations

import abc
import contextlib
import contextvars
import copyreg
import functools
import io
import logging
import marshal
import pickle
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from preheat.compat import dynamo_if_loaded
from preheat.process import State
from preheat.replay.identity.fingerprint import IMMUTABLE_TYPE, name_of
from preheat.replay.identity.origins import home_of
from preheat.replay.identity.outline import attributes
from preheat.runtime.background.handover import rebuild, tensors
from preheat.runtime.background.handover.modules import is_fixed
from preheat.runtime.background.handover.reach import MOST_ITEMS, Reach
from preheat.runtime.background.handover.rebuild import Call, Placeholder
from preheat.runtime.observe.calls import EntryFrame
from preheat.runtime.serve.region import Region

Reduced = tuple[Any, ...]

_VALUES = (int, float, str, bytes, tuple)
_FIELDS = (*functools.WRAPPER_ASSIGNMENTS, "__defaults__", "__kwdefaults__")
_SLOTS = (types.GetSetDescriptorType, types.MemberDescriptorType)
# A compiled function holds these. A trace goes past it, to the function inside.
_NEVER_TRACED = (State, Region, EntryFrame)


def _filled(make: Any, args: tuple[Any, ...], fill: Any, state: Any) -> Reduced:
    return make, args, state, None, None, fill


def _attributes(value: Any) -> dict[str, Any]:
    """An object's mark of its own address is None, for the new process to fill in."""
    found = attributes(value)
    return {**found, "_torchdynamo_wrapper_id": None} if found.get("_torchdynamo_wrapper_id") == id(value) else found


def _reduce_cell(cell: types.CellType) -> Reduced:
    with contextlib.suppress(ValueError):
        return _filled(types.CellType, (), rebuild.set_fields, {"cell_contents": cell.cell_contents})
    return types.CellType, ()


def _reduce_variable(variable: contextvars.ContextVar[Any]) -> Reduced:
    with contextlib.suppress(LookupError):
        return rebuild.context_variable, (variable.name, {"default": contextvars.Context().run(variable.get)})
    return rebuild.context_variable, (variable.name, {})


# The classes that pickle refuses, or does not copy as they are.
_REDUCERS: dict[Any, Callable[[Any], Reduced]] = {
    types.CodeType: lambda it: (rebuild.new_code, (marshal.dumps(it.replace(co_consts=())), it.co_consts)),
    types.CellType: _reduce_cell,
    types.MethodType: lambda it: (types.MethodType, (it.__func__, it.__self__)),
    types.MappingProxyType: lambda it: (types.MappingProxyType, (dict(it),)),
    property: lambda it: (property, (it.fget, it.fset, it.fdel, it.__doc__)),
    staticmethod: lambda it: _filled(staticmethod, (it.__func__,), rebuild.set_dict, vars(it)),
    classmethod: lambda it: _filled(classmethod, (it.__func__,), rebuild.set_dict, vars(it)),
    weakref.ref: lambda it: (weakref.ref, (Placeholder() if it() is None else it(),)),
    functools._lru_cache_wrapper: lambda it: _filled(
        rebuild.cached, (it.__wrapped__, it.cache_parameters()), rebuild.set_dict, vars(it)
    ),
    contextvars.ContextVar: _reduce_variable,
    type(threading.Lock()): lambda it: (threading.Lock, ()),
    type(threading.RLock()): lambda it: (threading.RLock, ()),
    logging.Logger: lambda it: (logging.getLogger, (it.name,)),
    torch.UntypedStorage: tensors.reduce_storage,
    torch.library.CustomOpDef: lambda it: (type(it), (it._namespace, it._name, it._schema, it._init_fn, it._tags)),
}


def dumps(reach: Reach) -> bytes:
    """Returns a pickle for each step, and for all that the steps can reach."""
    scout = _Writer(io.BytesIO(), reach)
    for number, step in enumerate(reach.steps, 1):
        scout.dump(step)
        if number == len(reach.steps):
            reach.carry_attributes()
    # That pass has copied some objects before it met the library that holds them.
    writer = _Writer(file := io.BytesIO(), reach)
    for step in list(reach.steps):
        writer.dump(step)
    return file.getvalue()


class _Writer(pickle.Pickler):
    """Writes the program's objects by value, and a library's as the way to find them."""

    def __init__(self, file: io.BytesIO, reach: Reach) -> None:
        super().__init__(file, protocol=4)
        self.reach = reach

    def persistent_id(self, value: Any) -> Any:
        """Returns what to write in the place of a plain container, which ``reducer_override`` is not asked about."""
        kind = type(value)
        if kind is str:
            self.reach.names.add(value)
        elif kind is dict or kind is list or kind is set:
            return self.reach.substitutes.get(id(value), Placeholder() if len(value) > MOST_ITEMS else None)
        return None

    def reducer_override(self, value: Any) -> Any:
        kind, reach = type(value), self.reach
        if kind is Call:
            return value.parts
        if kind in (types.FunctionType, type) and home_of(value) == rebuild.__name__:
            return NotImplemented
        reach.packages.add(home_of(value).partition(".")[0])
        reach.steps.extend(_registrations_of(value))
        if (substitute := reach.substitutes.get(id(value))) is not None:
            reach.follow_reference(value)
            return substitute.parts
        try:
            return self._by_value(value)
        except Exception:  # Whatever the object's own __reduce__ raises.
            return Placeholder, ()

    def _by_value(self, value: Any) -> Any:
        kind, reach = type(value), self.reach
        if kind in _REDUCERS:
            return _REDUCERS[kind](value)
        if kind is types.FunctionType:
            reach.follow_code(value)
            args = (value.__code__, value.__globals__, None, None, value.__closure__)
            fields = {name: getattr(value, name) for name in _FIELDS}
            return _filled(kind, args, rebuild.fill_function, (fields, _attributes(value)))
        if issubclass(kind, type):
            if value.__module__ in reach.modules.libraries and _has_a_name(value):
                reach.follow_reference(value)
                return NotImplemented
            return _reduce_class(value)
        if issubclass(kind, types.ModuleType):
            reach.holders[id(value)] = value
            reach.substitutes.setdefault(id(vars(value)), Call(vars, value))
            return rebuild.unlisted_module, (value.__name__,)
        if issubclass(kind, torch.Tensor):
            return tensors.reduce_tensor(value)
        if issubclass(kind, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            reach.packages.add(str(value).partition(".")[0])
            return rebuild.operator, (str(value),)
        if name_of(kind) == "numpy.ndarray" and value.nbytes > tensors.SMALL and not value.dtype.hasobject:
            return tensors.reduce_array(value)
        return _reduce_instance(value)


def _registrations_of(value: Any) -> Iterator[Call]:
    """Yields the steps that enter an object in the tables outside it that it is in."""
    kind, nodes = type(value), torch.utils._pytree.SUPPORTED_NODES
    if kind is contextvars.ContextVar and value in contextvars.copy_context():
        yield Call(rebuild.set_variable, value, value.get())
    elif (kind is types.FunctionType or issubclass(kind, type)) and not is_fixed(home_of(value)):
        yield from (Call(dynamo_if_loaded.add_rule, table, value) for table in dynamo_if_loaded.rules_for(value))
        yield from (Call(dict.setdefault, nodes, value, node) for each, node in nodes.items() if each is value)


def _has_a_name(value: Any) -> bool:
    with contextlib.suppress(pickle.PicklingError, AttributeError):
        return bool(pickle.dumps(value))
    return False


def _reduce_class(kind: type) -> Reduced:
    if kind.__flags__ & IMMUTABLE_TYPE or kind.__module__ == "pybind11_builtins":
        return Placeholder, ()
    head = {name: vars(kind)[name] for name in ("__module__", "__slots__") if name in vars(kind)}
    slots = [name for name, it in vars(kind).items() if type(it) in _SLOTS and it.__objclass__ is kind]
    members = {name: held for name, held in vars(kind).items() if name not in (*head, *slots, "_abc_impl")}
    registered = abc._get_dump(kind)[0] if isinstance(kind, abc.ABCMeta) else ()  # type: ignore[attr-defined]
    args = (type(kind), kind.__name__, kind.__bases__, head | {"__qualname__": kind.__qualname__})
    return _filled(rebuild.new_class, args, rebuild.fill_class, (members, [it() for it in registered if it()]))


def _reduce_instance(value: Any) -> Any:
    kind = type(value)
    if issubclass(kind, _NEVER_TRACED):
        return Placeholder, ()
    native = rebuild.native_base(kind)
    is_plain = not kind.__flags__ & IMMUTABLE_TYPE or kind in (object, threading.local)
    if is_plain and native in (object, types.SimpleNamespace, threading.local, dict, list, *_VALUES):
        # Not by its own __getstate__, which may leave things out or refuse.
        args = (kind, *native.__getnewargs__(value)) if native in _VALUES else (kind,)
        rebuild.new_instance(*args)  # It raises here if it would there.
        return _filled(rebuild.new_instance, args, rebuild.fill, (_attributes(value), rebuild.items_of(value)))
    reduced = copyreg.dispatch_table[kind](value) if kind in copyreg.dispatch_table else value.__reduce_ex__(4)
    return reduced if type(reduced) is not str or _has_a_name(value) else (Placeholder, ())
