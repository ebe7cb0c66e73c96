"""Finds the tensors and numbers among a call's arguments, and reads their sizes quickly the next time.

None of the user's code runs for this: containers and objects are read through the built-in types.
"""

from __future__ import annotations

import enum
import inspect
import itertools
import math
import operator
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from preheat.profile.histogram import MAX_RANK, Shape, Signature, Value
from preheat.profile.lattice import contiguous_strides
from preheat.profile.tally import Reading, signature_of

MAX_DEPTH = 5
_MAX_INPUTS = 32
_MAX_VISITS = 192
_MAX_LAYOUTS = 16
_MOST_NUMBERS_IN_A_ROW = 8
_NOT_DATA = (torch.nn.Module, torch.optim.Optimizer, type, types.ModuleType, types.FunctionType, enum.Enum)
# Stands for each number that is left out, so that calls which differ only in such a one are counted together.
_UNUSABLE = math.inf
_PLAIN = (str, int, float, bool)


class Parameters:
    """Gives each argument of a call the name that it has in the frame."""

    def __init__(self, function: types.FunctionType | None = None, bound: int = 0) -> None:
        self.positional: Sequence[str] = ()
        self.defaults: dict[str, float] = {}
        self._keywords: Sequence[str] = ()
        self._rest = self._rest_by_keyword = ""
        self._bound = bound
        if function is not None:
            code = function.__code__
            self.positional = code.co_varnames[: code.co_argcount]
            self._keywords = code.co_varnames[code.co_posonlyargcount : code.co_argcount + code.co_kwonlyargcount]
            starred = iter(code.co_varnames[code.co_argcount + code.co_kwonlyargcount :])
            self._rest = next(starred) if code.co_flags & inspect.CO_VARARGS else ""
            self._rest_by_keyword = next(starred) if code.co_flags & inspect.CO_VARKEYWORDS else ""
            defaults = dict(zip(reversed(self.positional), reversed(function.__defaults__ or ()), strict=False))
            defaults |= function.__kwdefaults__ or {}
            self.defaults = {name: value for name, value in defaults.items() if type(value) in (int, float)}

    def source(self, key: int | str) -> str:
        if isinstance(key, str):
            is_own = key in self._keywords or not self._rest_by_keyword
            return f"L[{key!r}]" if is_own else f"L[{self._rest_by_keyword!r}][{key!r}]"
        index, named = key + self._bound, len(self.positional)
        return f"L[{self.positional[index]!r}]" if index < named else f"L[{self._rest!r}][{index - named}]"

    def left_out(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, float]:
        given = {*self.positional[: len(args) + self._bound], *kwargs}
        return {name: value for name, value in self.defaults.items() if name not in given}


def attributes(value: Any) -> dict[str, Any] | None:
    """Returns the ``__dict__`` of an object that may hold inputs, such as a batch or a key-value cache, or None."""
    kind = type(value)
    if not kind.__dictoffset__ or issubclass(kind, (*_NOT_DATA, torch.Tensor)):
        return None
    descriptor = inspect.getattr_static(kind, "__dict__", None)
    state = object.__getattribute__(value, "__dict__") if not isinstance(descriptor, property) else None
    return state if type(state) is dict else None


class Child(NamedTuple):
    key: Any
    value: Any
    is_attribute: bool = False

    def source(self, parent: str) -> str:
        return f"{parent}.{self.key}" if self.is_attribute else f"{parent}[{self.key!r}]"


def container_type(value: Any) -> Any:
    return next((base for base in (tuple, list, dict) if issubclass(type(value), base)), None)


def children(value: Any, most: int | None = None) -> Iterator[Child]:
    base = container_type(value)
    if base is dict:
        yield from (
            Child(key, item) for key, item in list(itertools.islice(dict.items(value), most)) if type(key) in (str, int)
        )
    elif base is not None:
        yield from itertools.starmap(Child, enumerate(itertools.islice(base.__iter__(value), most)))
    else:
        for name, item in list(itertools.islice((attributes(value) or {}).items(), most)):
            if type(name) is str and type(item) not in _PLAIN:
                yield Child(name, item, is_attribute=True)


def has_sizes(value: Any) -> bool:
    return (
        issubclass(type(value), torch.Tensor)
        and value.layout is torch.strided
        and not value.is_nested
        and not torch.nn.parameter.is_lazy(value)
        and all(type(size) is int for size in value.shape)
    )


class _Visit(NamedTuple):
    source: str
    fetch: str
    value: Any
    depth: int = 0
    in_object: bool = False
    route: tuple[str, ...] = ()


class ArgumentLayout:
    """Where one kind of call keeps its inputs."""

    def __init__(self, parameters: Parameters, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.sources: list[tuple[str, bool]] = []
        self.fixed = [(parameters.source(name), it) for name, it in parameters.left_out(args, kwargs).items()]
        # Emptied once they have been used, so that the arguments can be freed.
        self.values: list[Any] = []
        self._lines = [f"if len(args) != {len(args)} or len(kwargs) != {len(kwargs)}: return"]
        self._reads: list[str] = []
        # By source: the lines that lead to it alone, and then what reads its sizes or its number.
        self._routes: dict[str, tuple[tuple[str, ...], str]] = {}
        self._scope: dict[str, Any] = {"layout": self, "attribute": object.__getattribute__, "has_sizes": has_sizes}
        self._scope |= {"strided": torch.strided, "usable": _usable}
        # Breadth first, so that one large argument does not use up the budget.
        waiting = [_Visit(parameters.source(i), f"args[{i}]", it) for i, it in enumerate(args)]
        waiting += [_Visit(parameters.source(name), f"kwargs[{name!r}]", kwargs[name]) for name in sorted(kwargs)]
        for number, visit in enumerate(itertools.islice(waiting, _MAX_VISITS)):
            source, fetch, value, depth, in_object, route = visit
            if len(self.sources) == _MAX_INPUTS:
                break
            name = f"v{number}"
            self._scope[f"t{number}"] = type(value)
            self._lines += [f"{name} = {fetch}", f"if type({name}) is not t{number}: return"]
            route += tuple(self._lines[-2:])
            is_tensor = has_sizes(value)
            if is_tensor:
                self._lines.append(f"if {name}.layout is not strided: return")
            if is_tensor or type(value) in (int, float):
                if is_tensor or not in_object:
                    self.sources.append((source, is_tensor))
                    self.values.append(value)
                    self._reads.append(f"{name}.shape, {name}.stride()" if is_tensor else f"usable({name})")
                    self._routes[source] = route, f"{name}.shape" if is_tensor else name
            elif issubclass(type(value), torch.Tensor):
                self._lines.append(f"if has_sizes({name}): return")
            elif depth < MAX_DEPTH and len(waiting) < _MAX_VISITS:
                for child, inner in self._inside(name, value, _MAX_VISITS - len(waiting)):
                    is_inside = in_object or child.is_attribute
                    waiting.append(_Visit(child.source(source), inner, child.value, depth + 1, is_inside, route))

    def _inside(self, name: str, value: Any, room: int) -> Iterator[tuple[Child, str]]:
        base, first = container_type(value), next(children(value, 1), None)
        # Texts, or a long row of numbers, are a request's content and not its sizes.
        kind = type(first.value) if first and base in (list, tuple) else None
        if kind is str or (kind in _PLAIN and base.__len__(value) > _MOST_NUMBERS_IN_A_ROW):
            return
        # A key that is no identifier may be content too, such as a user's id. It is kept only if it leads to a tensor.
        found = (it for it in children(value, room) if _is_name(it.key) or issubclass(type(it.value), torch.Tensor))
        if base is not None:
            self._lines.append(f"if {base.__name__}.__len__({name}) != {base.__len__(value)}: return")
        for child in found:
            if base is None:
                yield child, f"attribute({name}, '__dict__')[{child.key!r}]"
            elif base is dict:
                yield child, f"dict.get({name}, {child.key!r}, layout)"
            else:
                yield (
                    child,
                    f"{name}[{child.key}]"
                    if type(value) is base
                    else f"{base.__name__}.__getitem__({name}, {child.key})",
                )

    def first_reading(self) -> Reading:
        values, self.values = self.values, []
        parts = ((it.shape, it.stride()) if isinstance(it, torch.Tensor) else (_usable(it),) for it in values)
        return (self, *itertools.chain.from_iterable(parts))

    def reader(self) -> Callable[[Any, Any], Reading | None]:
        """Returns a function that reads a call with this layout, and gives None for any other."""
        return self._function(self._lines, ["layout", *self._reads])

    def glance(self, sources: Sequence[str]) -> Callable[[Any, Any], tuple[Any, ...] | None]:
        """Returns a function that reads only the sizes or numbers of these sources, or gives None if it cannot."""
        routes = [self._routes[source] for source in sources]
        return self._function(dict.fromkeys(line for lines, _ in routes for line in lines), [it for _, it in routes])

    def _function(self, lines: Iterable[str], results: Sequence[str]) -> Callable[[Any, Any], tuple[Any, ...] | None]:
        body = "\n        ".join([*lines, f"return ({', '.join(results)},)"])
        exec(f"def read(args, kwargs):\n    try:\n        {body}\n    except Exception:\n        return", self._scope)
        read: Callable[[Any, Any], tuple[Any, ...] | None] = self._scope["read"]
        return read

    def signature(self, reading: Reading) -> Signature:
        parts = iter(reading[1:])
        found: list[tuple[str, Value]] = [pair for pair in self.fixed if _usable(pair[1]) != _UNUSABLE]
        shapes: dict[object, Shape | None] = {}
        for source, is_tensor in self.sources:
            if is_tensor:
                read = (next(parts), next(parts))
                is_plain = all(type(size) is int for size in read[0])
                if is_plain and (shape := shapes.get(read) or shapes.setdefault(read, _shape(*read))) is not None:
                    found.append((source, shape))
            elif (number := next(parts)) != _UNUSABLE:
                found.append((source, number))
        return tuple(sorted(found, key=operator.itemgetter(0)))


def _shape(sizes: Sequence[int], strides: tuple[int, ...]) -> Shape | None:
    if len(sizes) > MAX_RANK:
        return None
    return Shape(tuple(sizes), () if strides == contiguous_strides(sizes) else strides)


def _is_name(key: int | str) -> bool:
    return 0 <= key < _MAX_VISITS if isinstance(key, int) else key.isidentifier() and len(key) <= 40


def _usable(number: float) -> float:
    """Returns the number if it goes into a signature. A large integer may be an id, which should not be kept."""
    return number if (abs(number) < 2**31 if isinstance(number, int) else math.isfinite(number)) else _UNUSABLE


class SignatureReader:
    """Reads the calls of one function."""

    def __init__(self, parameters: Parameters) -> None:
        self.parameters = parameters
        self._known: list[Callable[[Any, Any], Reading | None]] = []

    def read(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Reading:
        with torch._C.DisableTorchFunction():
            for known in self._known:
                if (reading := known(args, kwargs)) is not None:
                    return reading
            layout = ArgumentLayout(self.parameters, args, kwargs)
            reading = layout.first_reading()
        if len(self._known) >= _MAX_LAYOUTS:
            return None, signature_of(reading)
        self._known.insert(0, layout.reader())
        return reading

    def signature(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Signature:
        return signature_of(self.read(args, kwargs))


def tensor_sources(local: Mapping[str, Any]) -> dict[int, str]:
    """Returns the name in a signature of each tensor among a frame's locals, by the tensor's id."""
    with torch._C.DisableTorchFunction():
        layout = ArgumentLayout(Parameters(), (), local)
    pairs = zip(layout.values, layout.sources, strict=True)
    found = {id(value): source for value, (source, is_tensor) in reversed(list(pairs)) if is_tensor}
    layout.values = []
    return found
