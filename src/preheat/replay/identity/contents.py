"""What an object holds outside its plain attributes, for the walk over what untraced code can read."""

from __future__ import annotations

import collections
import contextvars
import enum
import functools
import gc
import logging
import types
import weakref
from typing import Any

from preheat.errors import NotReplayable
from preheat.replay.identity.fingerprint import Fingerprinter, is_native_class, literal, name_of, wrapped_functions
from preheat.replay.identity.outline import SEQUENCES, typing_parts

_CONTAINERS = (set, frozenset, *SEQUENCES, collections.OrderedDict, dict, types.MappingProxyType)


def state_of_named(value: Any) -> dict[str, Any]:
    """Returns the state of an object that is known by its name, where it has any."""
    if isinstance(value, contextvars.ContextVar):
        try:
            # A default given to get() counts only if the variable is not set, even to its own default.
            return {"get()": value.get(), "is set": value in contextvars.copy_context()}
        except LookupError:
            return {}
    if isinstance(value, logging.Logger):
        own = {name: held for name, held in vars(value).items() if name not in (*vars(logging.root), "manager")}
        return own | {"level": (value.level, value.getEffectiveLevel(), value.disabled, value.manager.disable)}
    return typing_parts(value)


def contents_of(value: Any, fingerprints: Fingerprinter) -> dict[str, Any]:
    """Returns what an object holds outside its attributes. Refuses one that may hide more."""
    if isinstance(value, set | frozenset):
        return {str(index): item for index, item in enumerate(sorted(_members(value), key=fingerprints.of))}
    if isinstance(value, SEQUENCES):
        items = {str(index): item for index, item in enumerate(_members(value))}
        return items | ({"maxlen": value.maxlen} if isinstance(value, collections.deque) else {})
    if isinstance(value, dict | types.MappingProxyType):
        pairs = enumerate(_native_base(value).items(value))
        items = {f"{part} {i}": it for i, pair in pairs for part, it in zip("kv", pair, strict=True)}
        return items | ({"factory": value.default_factory} if isinstance(value, collections.defaultdict) else {})
    if isinstance(value, types.MethodType):
        return {"__func__": value.__func__, "__self__": value.__self__}
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if type(value) is weakref.ref:
        return {"referent": value()}
    if (inner := wrapped_functions(value)) is not None:
        cached = _cached_objects(value) if isinstance(value, functools._lru_cache_wrapper) else {}
        return {str(index): function for index, function in enumerate(inner)} | cached
    if is_native_class(type(value)) and not isinstance(value, types.SimpleNamespace | enum.Enum):
        raise NotReplayable(f"an object of type {name_of(type(value))} cannot be identified in another process")
    return {}


def _native_base(container: Any) -> Any:
    """Returns the built-in class of a container. A subclass's own methods may show less than it holds."""
    return next(base for base in type(container).__mro__ if base in _CONTAINERS)


def _members(container: Any) -> list[Any]:
    return list(_native_base(container).__iter__(container))


def _cached_objects(wrapper: Any) -> dict[str, Any]:
    """Returns the results in an ``lru_cache`` that can have been changed since they were made.

    Constants are left out: the function gives them again, and the compile itself may be what fills the cache.
    """
    held = [each for each in gc.get_referents(wrapper) if each is not vars(wrapper)]
    if wrapper.cache_parameters()["maxsize"] is None:
        held = [result for table in held if type(table) is dict for result in table.values()]
    else:
        # A bounded cache shows its keys and results directly, and then the table of its links.
        tables = [index for index, each in enumerate(held) if type(each) is dict]
        held = [each for index, each in enumerate(held) if index not in tables[-1:]]
    fixed = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)
    changeable = (each for each in held if literal(each) is None and not isinstance(each, fixed))
    return {f"cached {index}": each for index, each in enumerate(it for it in changeable if type(it) is not object)}
