"""Puts work off until its result is first asked for: a package's exports, and facts about an object."""

from __future__ import annotations

import functools
import importlib
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

T = TypeVar("T")


def exports(package: str, homes: Mapping[str, Sequence[str]]) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Returns a package's ``__getattr__`` and ``__dir__``.

    ``homes`` has the exported names by module. A module with no names is exported itself.
    """

    def get(name: str) -> Any:
        for home, names in homes.items():
            if name in names or (not names and home == f"{package}.{name}"):
                module = importlib.import_module(home)
                return getattr(module, name) if names else module
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return get, lambda: sorted({*vars(sys.modules[package]), *sys.modules[package].__all__})


def per_object(compute: Callable[[Any], T]) -> Callable[[Any], T]:
    """Keeps a function's result for as long as its argument lives. The result must not hold the argument.

    Arguments are told apart by identity: hashing a code object goes through all of its content.
    """
    known: dict[int, tuple[weakref.ref[Any], T]] = {}

    @functools.wraps(compute)
    def recall(subject: Any) -> T:
        found = known.get(id(subject))
        if found is None or found[0]() is not subject:
            forget = functools.partial(known.pop, id(subject))
            found = known[id(subject)] = (weakref.ref(subject, forget), compute(subject))
        return found[1]

    return recall


class attribute(Generic[T]):
    """An attribute that is worked out at its first use. If two threads do so at once, both get the first result.

    ``functools.cached_property`` would do, but before Python 3.12 it holds one lock for all instances of a class.
    """

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value: T = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return value
