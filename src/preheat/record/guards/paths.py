"""Turns Dynamo's sources into stored paths, and keeps the value at each."""

from __future__ import annotations

import ast
import builtins
import collections
import enum
import functools
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from msgspec import structs
from torch._dynamo.source import NonSerializableSetGetItemSource
from torch._guards import ChainedSource

from preheat.compat import dynamo_if_loaded
from preheat.compat.evaluator import Frame
from preheat.entry.guards import Path
from preheat.errors import NotReplayable
from preheat.replay.guards import helpers
from preheat.replay.guards.paths import Unreachable, Values, expression, imported_by, kind_of, spelled
from preheat.replay.identity.fingerprint import literal, module_name, name_of
from preheat.replay.identity.origins import home_of, is_fixed, is_standard
from preheat.replay.identity.outline import attributes

BY_ADDRESS = "it depends on the value of an id() or a hash(), which differs in each process"
_BASE = "__base__"
_ROOTS = ("L", "G", _BASE, "__import__", "___get_torch_function_mode_stack_at")
_SOURCE_TYPES = (type(None), bool, int, float, str, bytes, torch.dtype, torch.layout, torch.memory_format)


def as_source(value: Any) -> str:
    """Python source for a plain value."""
    if type(value) is float:
        return str(literal(value))
    if type(value) in _SOURCE_TYPES or type(value) is torch.device:
        return repr(value)
    if type(value) is torch.Size:
        return f"torch.Size({as_source(list(value))})"
    if type(value) in (tuple, list):
        items = "".join(f"{as_source(item)}, " for item in value)
        return f"({items})" if type(value) is tuple else f"[{items}]"
    raise NotReplayable(f"a constant of type {name_of(type(value))} cannot be stored")


def numbers_in(constant: Any) -> Iterator[int]:
    """Yields the whole numbers in a constant, at any depth."""
    if type(constant) is int:
        yield constant
    elif isinstance(constant, slice | range):
        yield from numbers_in((constant.start, constant.stop, constant.step))
    elif isinstance(constant, tuple | list | set | frozenset | dict):
        parts = constant.items() if isinstance(constant, dict) else constant
        yield from (number for part in parts for number in numbers_in(part))


def is_process_group(value: Any) -> bool:
    return type(value) is getattr(torch.distributed, "ProcessGroup", None)


def is_behind_getattr(value: Any, name: str) -> bool:
    """Returns True for an attribute in ``__dict__`` whose absence would run the class's ``__getattr__``.

    Such an attribute is read through ``__dict__``, so that trying an entry runs no hook. Python modules and torch's
    operators are left out: they load attributes on first use, and the entry should still fit.
    """
    kind = type(value)
    members = [vars(base) for base in kind.__mro__]
    if issubclass(kind, type | types.ModuleType) or any(name in each for each in members):
        return False
    is_plain = issubclass(kind, torch.nn.Module) or not (
        is_fixed(home_of(kind)) or type(kind.__getattribute__) is types.FunctionType
    )
    return is_plain and any("__getattr__" in each for each in members) and name in attributes(value)


def call_source(args: Any, kwargs: Mapping[str, Any]) -> str:
    return f"({', '.join([*map(as_source, args), *(f'{name}={as_source(it)}' for name, it in kwargs.items())])})"


def escaped(source: str) -> str:
    return source.replace("{", "{{").replace("}", "}}")


def importable_name(value: Any) -> tuple[str, str] | None:
    """The module and dotted name under which ``value`` can be found in another process."""
    if isinstance(value, types.ModuleType):
        return (module_name(value.__name__), "") if sys.modules.get(value.__name__) is value else None
    module = getattr(value, "__module__", None) or type(getattr(value, "__self__", None)).__module__
    for name in (getattr(value, "__qualname__", ""), getattr(value, "__name__", "")):
        found: Any = sys.modules.get(module)
        for part in name.split("."):
            found = getattr(found, part, None)
        if found is value or (isinstance(value, types.BuiltinMethodType | types.MethodType) and found == value):
            return module_name(module), name
    # Built-in classes such as NoneType have their names there.
    return next((("types", name) for name in types.__all__ if getattr(types, name) is value), None)


def importable_source(value: Any) -> str:
    if isinstance(value, enum.Enum) and type(value).__members__.get(value.name) is value:
        return f"{importable_source(type(value))}[{value.name!r}]"
    # An enumeration of torch's C++ code has no single object for a member, and compares by value.
    if is_fixed(home_of(type(value))) and hasattr(type(value), "__entries") and value.name in type(value).__members__:
        return f"{importable_source(type(value))}.{value.name}"
    if isinstance(owner := getattr(value, "__self__", None), type) and getattr(owner, value.__name__, None) == value:
        return f"{importable_source(owner)}.{value.__name__}"
    if (place := importable_name(value)) is None:
        raise NotReplayable(f"{name_of(value)} cannot be found by name in another process")
    return f"module({place[0]!r}).{place[1]}".rstrip(".")


def _has_root(node: ast.AST) -> bool:
    return any(isinstance(each, ast.Name) and each.id in _ROOTS for each in ast.walk(node))


@functools.lru_cache(maxsize=4096)
def _parsed(source: str) -> ast.expr:
    try:
        return ast.parse(source, mode="eval").body
    except SyntaxError:
        raise NotReplayable(f"Dynamo reads {source}, which has no meaning in another process") from None


class PathTable:
    def __init__(self, frame: Frame, imports: Mapping[str, str], installed: Mapping[str, Any]) -> None:
        self.paths: list[Path] = []
        self.values = Values(self.paths, frame)
        # Whether a set's members are reached by their names. Dynamo goes by positions, which follow addresses.
        self.names_members = True
        self._globals = frame.f_globals
        self._imports = imports
        self._installed = installed
        self._numbers: dict[tuple[str, tuple[int, ...]], int] = {}
        self._sources: dict[Any, int] = {}
        self._by_address: dict[int, int] = {}

    def add(self, template: str, *parents: int) -> int:
        if (template, parents) not in self._numbers:
            number = len(self.paths)
            self.paths.append(Path(template, parents))
            try:
                value = self.values[number]
            except Unreachable as error:
                name = self.name(number)
                self.paths.pop()
                raise NotReplayable(f"{name} cannot be read again: {error.__cause__!r}") from None
            self._numbers[template, parents] = number
            self._by_address.setdefault(id(value), number)
        return self._numbers[template, parents]

    def has(self, template: str, *parents: int) -> bool:
        return (template, parents) in self._numbers

    def of_module(self, name: str) -> int | None:
        """Returns the path of a module, if something has been read through it."""
        return self._numbers.get((f"module({module_name(name)!r})", ()))

    def module_behind(self, global_name: str) -> str:
        """Returns the name of the module that Dynamo has imported under this name, or ""."""
        return self._imports.get(global_name, "")

    def name(self, number: int) -> str:
        return spelled(expression(self.paths, number))

    def finished(self) -> list[Path]:
        """The paths, each that is fetched from marked with the kind of its value."""
        parents = {parent for path in self.paths if path.template != "type({0})" for parent in path.parents}
        return [
            structs.replace(path, kind=kind_of(self.values[number])) if number in parents else path
            for number, path in enumerate(self.paths)
        ]

    def at_address(self, address: Any) -> int | None:
        """Returns a path to the object with this id, if one is in the table."""
        return self._by_address.get(address) if type(address) is int else None

    def locate(self, value: Any) -> int:
        """A path to a live object: the way that the guards reach it, or else its importable name."""
        if id(value) in self._by_address:
            return self._by_address[id(value)]
        if value is self._globals:
            return self.add("G")
        for number in range(len(self.paths)):
            held = self.values[number]
            if type(held) is types.FunctionType and held.__globals__ is value:
                return self.add("{0}.__globals__", number)
        return self.of_expression(importable_source(value), root="module")

    def of_source(self, source: Any) -> int:
        if source not in self._sources:
            if isinstance(source, NonSerializableSetGetItemSource) and self._has_named_members(source.base):
                members = self.add("by_name({0})", held := self.of_source(source.base))
                member = helpers.set_item(self.values[held], source.index)
                number = self.add(f"{{0}}[{[it is member for it in self.values[members]].index(True)}]", members)
            elif isinstance(source, ChainedSource):
                number = self._node(_parsed(source._name_template.format(_BASE)), self.of_source(source.base))
            else:
                number = self._node(_parsed(source.name), -1)
            self._sources[source] = number
        return self._sources[source]

    def _has_named_members(self, source: Any) -> bool:
        members = self.values[self.of_source(source)]
        is_plain = self.names_members and type(members) in (set, frozenset)
        return is_plain and len(set(map(helpers.member_name, members))) == len(members)

    def of_expression(self, source: str, root: str) -> int:
        return self._node(_parsed(source.replace(root, "__import__", 1)), -1)

    def split(self, source: str) -> tuple[str, tuple[int, ...]]:
        """A test in Dynamo's terms, as a template and the paths that it is about."""
        return self._template(_parsed(source), -1, whole=True)

    def attribute(self, owner: int, name: str) -> int:
        value = self.values[owner]
        if imported_by(self.paths[owner]).startswith(dynamo_if_loaded.POLYFILLS):
            held = getattr(value, name, None)
            # One of Python's own classes or modules is reached at its home, which takes no import of Dynamo.
            if isinstance(held, type | types.ModuleType) and is_standard(home_of(held)) and importable_name(held):
                return self.of_expression(importable_source(held), root="module")
        if is_behind_getattr(value, name):
            return self.add(f"{{0}}[{name!r}]", self.add("{0}.__dict__", owner))
        return self.add(f"{{0}}.{name}", owner)

    def item(self, owner: int, key: str, *key_paths: int) -> int:
        container = self.values[owner]
        if isinstance(container, dict) and type(container) not in (dict, collections.OrderedDict):
            return self.add(f"dict_item({{0}}, {key})", owner, *key_paths)
        return self.add(f"{{0}}[{key}]", owner, *key_paths)

    def _global(self, name: str) -> int:
        if name in self._imports:
            return self.add(f"module({module_name(self._imports[name])!r})")
        if name.startswith("__builtins_dict__"):
            return self.add("B")
        if name not in self._installed:
            return self.add(escaped(f"G[{name!r}]"))
        return self.locate(self._installed[name])

    def _node(self, node: ast.expr, base: int) -> int:
        match node:
            case ast.Name(id="__base__"):
                return base
            case ast.Subscript(value=ast.Name(id="L"), slice=ast.Constant(value=name)):
                return self.add(escaped(f"L[{name!r}]"))
            case ast.Call(func=ast.Subscript(value=ast.Name(id="G"), slice=ast.Constant(value=str(name)))) if (
                name in self._installed
            ):
                return self.locate(self._installed[name]())
            case ast.Subscript(value=ast.Name(id="G"), slice=ast.Constant(value=str(name))):
                return self._global(name)
            case ast.Call(func=ast.Name(id="__import__"), args=[ast.Constant(value=name)]):
                return self.add(f"module({name!r})")
            case ast.Call(func=ast.Name(id="dict"), args=[ast.Attribute(attr="__dict__") as mapping]):
                return self._node(mapping, base)  # The copy serves no purpose in a check.
            case ast.Attribute():
                return self.attribute(self._node(node.value, base), node.attr)
            case ast.Subscript() if not _has_root(node.slice):
                return self.item(self._node(node.value, base), self._template(node.slice, base, whole=True)[0])
            case ast.Subscript():
                owner, key = self._node(node.value, base), self._node(node.slice, base)
                if self.values[owner] is torch.utils._pytree.SUPPORTED_NODES:
                    key = self.locate(self.values[key])
                return self.item(owner, "{1}", key)
        template, parents = self._template(node, base, whole=False)
        return self.add(template, *parents)

    def _template(self, root: ast.expr, base: int, whole: bool) -> tuple[str, tuple[int, ...]]:
        parents: list[int] = []
        template = escaped(ast.unparse(self._rewrite(root, whole, root, base, parents)))
        for index in range(len(parents)):
            template = template.replace(f"__path{index}__", f"{{{index}}}")
        return template, tuple(parents)

    def _rewrite(self, node: Any, is_inner: bool, root: ast.expr, base: int, parents: list[int]) -> Any:
        """A method, since a recursive closure is a cycle, which would keep the frame's tensors alive."""
        rewrite = functools.partial(self._rewrite, root=root, base=base, parents=parents)
        if isinstance(node, list):
            return [rewrite(each, True) for each in node]
        if not isinstance(node, ast.AST):
            return node
        is_callee = isinstance(node, ast.Name) and node.id != _BASE
        if is_inner and not is_callee and _is_path(node):
            number = self._node(node, base)  # type: ignore[arg-type]
            if number not in parents:
                parents.append(number)
            return ast.Name(f"__path{parents.index(number)}__")
        if isinstance(node, ast.Name) and node.id not in helpers.NAMESPACE and not hasattr(builtins, node.id):
            raise NotReplayable(f"Dynamo guards on {ast.unparse(root)}, which preheat cannot evaluate")
        fields = {name: rewrite(value, True) for name, value in ast.iter_fields(node) if name != "func"}
        if isinstance(node, ast.Call):
            # A method is fetched and called in one step; a bound method is no path.
            fields["func"] = rewrite(node.func, not isinstance(node.func, ast.Attribute))
        return type(node)(**fields)


def _is_path(node: ast.AST) -> bool:
    """True for a fetch, and false for arithmetic on what was fetched."""
    if isinstance(node, ast.Call):
        callee = ast.unparse(node.func)
        return not callee.startswith(("math.", "torch.", "max", "min", "round", "abs")) and _has_root(node)
    return isinstance(node, ast.Name | ast.Attribute | ast.Subscript) and _has_root(node)
