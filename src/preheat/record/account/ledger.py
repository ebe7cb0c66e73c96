"""Writes a fact for each object of a trace, so that another process can tell whether it would look the same."""

from __future__ import annotations

import collections
import contextlib
import inspect
import re
import types
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from preheat.compat import dtensor
from preheat.entry.guards import Import, Probe
from preheat.errors import NotReplayable
from preheat.record.account import answers, arithmetic, changes, meshes, orders, static_inputs, trackers
from preheat.record.account.census import Census, Seen
from preheat.record.account.sightings import Sightings
from preheat.record.account.trackers import Depth
from preheat.record.graph.builder import BuiltGraph
from preheat.record.guards.paths import escaped, is_process_group
from preheat.record.guards.translator import Translator
from preheat.replay import frames
from preheat.replay.identity.fingerprint import (
    BUILTINS,
    NATIVE_CALLABLES,
    by_name,
    is_native_class,
    literal,
    module_name,
    nested_code,
    without_dynamo_patch,
    wrapped_functions,
)
from preheat.replay.identity.origins import home_of, is_fixed
from preheat.replay.identity.outline import HOOK_TABLES, MODULE_TABLES, attributes, name_code, typing_parts

_NO_IDENTITY = (tuple, frozenset, str, bytes, slice, types.MethodType, types.MappingProxyType, *NATIVE_CALLABLES)
_UNIQUE_OR_LOCATED = (
    *(bool, types.NoneType, types.EllipsisType, types.NotImplementedType),
    *(torch.dtype, torch.layout, torch.memory_format, torch.qscheme, tuple, frozenset, str, bytes),
)
_NATIVE_FIELDS = (types.GetSetDescriptorType, types.MemberDescriptorType)
_BOUND = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)
_OWN_DICT = ("{0}.__dict__", "attributes({0})")
_CALLS_HOOKS = ("Module._call_impl", "Module._call_impl.<locals>.inner")
_TREE_MODULES = re.compile(r"torch\.utils\._(cxx_)?pytree|torch\._dynamo\.polyfills\.pytree|optree\b")


def account(
    guards: Translator,
    sightings: Sightings,
    traced: Sequence[types.CodeType],
    graphs: Sequence[BuiltGraph],
    walked: set[int],
) -> None:
    """Adds the facts, or raises NotReplayable. ``walked`` holds the ids of untraced code that the settings cover."""
    sightings.calls.check()
    census = Census(guards.table, sightings, traced)
    asked = answers.Answers(guards, census, graphs, walked)
    census.locate(asked.objects_to_locate())
    guards.know_names(map(name_code, census.names))
    ledger = _Ledger(guards, census)
    ledger.write()
    ledger.write_hook_keys(traced)
    asked.write()
    meshes.write(guards, census, graphs)
    static_inputs.write(guards, graphs)
    arithmetic.write(guards, census)
    orders.write(guards, census, ledger.module_tables)
    _imports(guards, census)
    read = [leaf for path in census.literals for leaf in frames.leaves(guards.values[path])]
    sightings.addresses.check(read, census.texts.difference(each for each in read if type(each) is str))
    _refuse_changes(census)


def _refuse_changes(census: Census) -> None:
    # By the id of a dict: the keys that were looked up. A dict that was read in any other way is not listed.
    keys: dict[int, list[Any]] = {
        key: [] for key, seen in census.objects.items() if isinstance(seen.value, dict) and seen.depth < Depth.WHOLE
    }
    for use in census.sightings.containers.dicts.values():
        path = census.path_of_source(use.tracker.source) if use.is_opened or use.keys else None
        if path is not None and (key := id(census.table.values[path])) in keys:
            keys[key] += map(census.real, use.keys)
            if use.is_opened:
                del keys[key]
    # The trace itself fills these, one group of parameters at a time, and so does a hit.
    states = {id(it.value.state) for it in census.objects.values() if isinstance(it.value, torch.optim.Optimizer)}
    for key, before in census.sightings.glances.items():
        seen = census.objects.get(key)
        if seen and seen.paths and key not in states and changes.has_changed(before, census.names, keys.get(key)):
            raise NotReplayable(f"{census.table.name(min(seen.paths))} changed while the frame was compiled")


def _imports(guards: Translator, census: Census) -> None:
    paths, sightings = guards.table.paths, census.sightings
    for (module, names), count in sightings.imports.items():
        if not is_fixed(module):
            early = {census.path_of_source(source) for source, _, _ in sightings.wrapped[:count]}
            # Such as type(x) and len(x) are about x. An attribute of x may have been read later.
            early |= {
                number
                for number, path in enumerate(paths)
                if path.template in ("type({0})", "len({0})", "{0}.__code__") and path.parents[0] in early
            }
            after = tuple(index for index, check in enumerate(guards.checks) if early.issuperset(check.paths))
            guards.import_statements.append(Import(module_name(module), names, after))


class _Ledger:
    def __init__(self, guards: Translator, census: Census) -> None:
        self.guards = guards
        self.table = guards.table
        self.census = census
        self.guarded = guards.guarded_values()
        self.compared = self._compared()
        # A module's shape covers these, which spares a large model thousands of facts.
        self.module_tables = self._tables_of_modules()
        self.classes: dict[int, int] = {}
        self.functions: dict[int, int] = {}
        self._members: set[int] = set()

    def _tables_of_modules(self) -> set[int]:
        """Returns the ids of the tables of layers, weights and hooks that count only as parts of their one module.

        A second way to a table, such as a shallow copy of the module, may lead to another table in the next process.
        So that table is left out, and so is one whose identity the code asked about.
        """
        objects = self.census.objects
        tables: set[int] = set()
        shared = self.compared | self.census.sightings.addresses.taken
        for module in (it.value for it in objects.values() if isinstance(it.value, torch.nn.Module)):
            for key in map(id, map(attributes(module).get, (*MODULE_TABLES, *HOOK_TABLES))):
                is_own = key not in objects or all(self._holder(path) is module for path in objects[key].paths)
                (tables if is_own else shared).add(key)
        return tables - shared

    def _holder(self, path: int) -> Any:
        """Returns the object that a path's last step starts from, passing over its ``__dict__``."""
        paths = self.table.paths
        if not paths[path].parents:
            return None
        parent = paths[path].parents[0]
        return self.table.values[paths[parent].parents[0] if paths[parent].template in _OWN_DICT else parent]

    def write(self) -> None:
        census = self.census
        self._builtins()
        changes_tables = any(map(self._is_changed_table, census.sightings.containers.dicts.values()))
        for seen in list(census.objects.values()):
            if id(seen.value) in self.module_tables and seen.depth < Depth.WHOLE and not changes_tables:
                continue
            has_identity = seen.is_merged or id(seen.value) in self.compared or not isinstance(seen.value, _NO_IDENTITY)
            for number, path in enumerate(seen.paths):
                if has_identity:
                    self.guards.note_identity(path)
                if literal(seen.value) is None and not (has_identity and number):
                    self._object(path, seen)
                if type(seen.value) in _BOUND:
                    self._bound_method(path)
        for path in census.literals.keys() - self.guarded:
            self.guards.fact(path, Probe.WHOLE)
        for path in census.literals:
            # Containers compare by identity first, so a NaN equals itself there and no other NaN.
            if isinstance(value := self.table.values[path], float | complex) and value != value:
                self.guards.note_identity(path)
        for path in census.passed:
            self.guards.fact(path, Probe.ORDER if hasattr(self.table.values[path], "keys") else Probe.SHAPE)
        self._attributes()
        self._unread_variables()
        self._scopes()
        self._registries()

    def write_hook_keys(self, traced: Sequence[types.CodeType]) -> None:
        """Dynamo takes the keys of hooks as constants, with no guard. Calling a module does not show them."""
        codes = (inner for code in traced if code.co_qualname not in _CALLS_HOOKS for inner in nested_code(code))
        named = {name for code in codes for name in (*code.co_names, *code.co_consts) if type(name) is str}
        for seen in self.census.objects.values() if named.intersection(HOOK_TABLES) else ():
            if seen.paths and isinstance(seen.value, torch.nn.Module):
                for name in filter(attributes(seen.value).get, HOOK_TABLES):
                    self.guards.fact(self.table.attribute(min(seen.paths), name), Probe.ORDER)

    def _compared(self) -> set[int]:
        """Returns the ids of the objects that ``is`` was applied to."""
        pairs = self.census.sightings.compared
        for left, right in (pair for pair in pairs if not _are_one(*pair)):
            if _may_be_copies(value := self.census.real(right)) and literal(value) == literal(self.census.real(left)):
                raise NotReplayable(f"it asks whether two equal values of type {type(value).__name__} are one object")
        return {id(seen.value) for pair in pairs for seen in map(self.census.seen_through, pair) if seen}

    def _is_changed_table(self, use: Any) -> bool:
        is_changed = getattr(vars(use.tracker).get("mutation_type"), "is_modified", False)
        path = self.census.path_of_source(use.tracker.source) if is_changed else None
        return path is not None and id(self.table.values[path]) in self.module_tables

    def _object(self, path: int, seen: Seen) -> None:
        value, guards = seen.value, self.guards
        if isinstance(value, type):
            self._class(path)
        elif isinstance(value, torch.Tensor):
            self._class(self.table.add("type({0})", path), only_if_new=True)
            if id(value) not in guards.tensors and path not in self.guarded:
                guards.fact(path, Probe.RESULT)
        elif dtensor.is_mesh(value):
            return  # Its attributes hold the rank, and meshes.py accounts for the rest.
        elif seen.depth is Depth.GUARDED or is_process_group(value) or id(value) in self.module_tables:
            if seen.depth is Depth.WHOLE and id(value) in self.module_tables:
                guards.fact(path, Probe.WHOLE)
        elif isinstance(value, (types.ModuleType, *NATIVE_CALLABLES)):
            if path not in self.guarded:
                guards.fact(path, Probe.WHOLE)
        elif type(without_dynamo_patch(value)) is types.FunctionType:
            self._function(path, seen.depth)
        else:
            guards.fact(path, Probe.WHOLE if seen.depth is Depth.WHOLE else Probe.SHAPE)
            if by_name(value) is None and (not is_fixed(home_of(value)) or not is_native_class(type(value))):
                self._class(self.table.add("type({0})", path))
            self._classes_in_hint(path)

    def _classes_in_hint(self, path: int) -> None:
        """Accounts for the program's classes in such as ``Config | None``, which Dynamo uses without wrapping them."""
        for index, part in enumerate(typing_parts(self.table.values[path]).get("__args__", ())):
            if typing_parts(part):
                self._classes_in_hint(self.table.add(f"{{0}}.__args__[{index}]", path))
            elif isinstance(part, type) and not is_fixed(home_of(part)):
                self._class(self.table.add(f"{{0}}.__args__[{index}]", path))

    def _bound_method(self, path: int) -> None:
        """Notes the identity of a method's object and function. Dynamo compares and hashes by those, unwrapped."""
        method, step = self.table.values[path], self.table.paths[path]
        owner, name = method.__self__, step.template.removeprefix("{0}.")
        if isinstance(owner, types.ModuleType) or literal(owner) is not None:
            return
        if name.isidentifier() and self._holder(path) is owner and name not in attributes(owner):
            return  # The path binds it anew, to an object that is accounted for.
        for part in ("__self__", "__func__") if type(method) is types.MethodType else ("__self__",):
            self.guards.note_identity(self.table.add(f"{{0}}.{part}", path))

    def _function(self, path: int, depth: Depth) -> None:
        function = self.table.values[path]
        self.functions[id(function)] = path
        self.guards.fact(path, Probe.FUNCTION)
        if depth is Depth.WHOLE:
            self.guards.fact(path, Probe.WHOLE)
        elif not is_fixed(home_of(function)):
            self.guards.fact(path, Probe.SHAPE)

    def _class(self, path: int, only_if_new: bool = False) -> None:
        kind = self.table.values[path]
        if only_if_new and id(kind) in self.classes:
            return
        self.guards.note_identity(path)
        if id(kind) in self.classes:
            return
        self.classes[id(kind)] = path
        if path not in self.guarded:
            self.guards.fact(path, Probe.CLASS)
        if not is_fixed(home_of(type(kind))):
            self._class(self.table.add("type({0})", path))
        for index, base in enumerate(kind.__mro__):
            if id(base) not in self._members:
                self._members.add(id(base))
                for name in filter(self._is_read_member(base), vars(base)):
                    member = f"vars({{0}}.__mro__[{index}])[{escaped(repr(name))}]"
                    self.guards.fact(self.table.add(member, path), Probe.WHOLE)

    def _is_read_member(self, owner: type) -> Any:
        """Returns a test for the data members that Dynamo can have read without wrapping them.

        A class's own fingerprint knows them by type only, since most are tables that no trace reads.
        """
        is_own = not is_fixed(home_of(owner))

        def test(name: str) -> bool:
            member = vars(owner)[name]
            if isinstance(member, (types.FunctionType, type, *NATIVE_CALLABLES)) or wrapped_functions(member):
                return False
            if name == "__annotations__" or (name.startswith("__") and not is_own):
                return False
            is_wrapped = id(member) in self.census.objects and self.census.objects[id(member)].paths
            is_read = name in self.census.names or name == "_member_map_"
            return is_read and not is_wrapped and (literal(member) is None or name == "__doc__")

        return test

    def _builtins(self) -> None:
        """Dynamo gives no source to a built-in that cannot be called, nor guards that no global hides a new one."""
        for (name, _), scope in self.census.sightings.builtins.items():
            path = self.table.item(self.table.add("B"), escaped(repr(name)))
            if not callable(self.table.values[path]):
                self.census.at(path, Depth.WHOLE)
            if name not in BUILTINS or home_of(self.table.values[path]) != "builtins":
                self._answer(f"{escaped(repr(name))} in {{0}}", self.table.locate(scope))

    def _answer(self, template: str, *paths: int) -> None:
        self.guards.fact(self.table.add(template, *paths), Probe.ANSWER)

    def _attributes(self) -> None:
        """Covers the attributes that were asked of objects whose shape is not compared, or does not hold them."""
        for (_, name), tracker in self.census.sightings.asked.items():
            kind = trackers.short_name(type(tracker))
            if kind in ("FrameSummary", "Frame") or (kind == "Traceback" and name != "tb_next"):
                raise NotReplayable("it reads file names or line numbers from a traceback")
            if kind == "ContextVar" and self.census.path_of_source(tracker.source) is None:
                raise NotReplayable("it reads a context variable that cannot be found again")
            seen = self.census.seen_through(tracker)
            if seen is None or not seen.paths or literal(seen.value) is not None:
                continue
            value, path, quoted = seen.value, next(iter(seen.paths)), escaped(repr(name))
            on_class = inspect.getattr_static(type(value), name, None)
            if isinstance(value, type) and name == "__subclasses__":
                self._answer("subclasses({0})", path)
            elif isinstance(value, type | types.FunctionType | types.CodeType) and _is_native_field(value, name):
                self._answer(f"outcome(getattr, {{0}}, {quoted})", path)
            elif on_class is None and _has_no_shape(value) and not self.table.has(f"{{0}}.{name}", path):
                self._answer(f"hasattr({{0}}, {quoted})", path)

    def _unread_variables(self) -> None:
        """Requires each global or cell that was loaded and never read to be set. The code may catch the NameError."""
        for tracker in self.census.sightings.loaded.values():
            if not tracker.is_realized() and (path := self.census.path_of_source(tracker.source)) is not None:
                self._answer("{0} is {0}", path)

    def _scopes(self) -> None:
        """Dynamo reads a cell or a module's globals once, by the first path to them. They must still be shared so."""
        functions = {path: self.table.values[path] for path in self.functions.values()}
        own = {path: function for path, function in functions.items() if not is_fixed(home_of(function))}
        scopes = [self.table.add("{0}.__globals__", path) for path in own]
        for name in dict.fromkeys(map(home_of, own.values())):
            if (module := self.table.of_module(name)) is not None:
                scopes.append(self.table.add("vars({0})", module))
        frame_cells = self.table.values[self.table.add("C")] or ()
        holders = collections.Counter(id(cell) for it in functions.values() for cell in it.__closure__ or ())
        holders.update(map(id, frame_cells))
        for path, function in functions.items():
            for index, cell in enumerate(function.__closure__ or ()):
                if holders[id(cell)] > 1 or (path in own and function.__code__.co_freevars[index] != "__class__"):
                    scopes.append(self.table.add(f"{{0}}.__closure__[{index}]", path))
        if scopes:
            scopes += [self.table.add("G"), *(self.table.add(f"C[{index}]") for index in range(len(frame_cells)))]
        for path in scopes:
            self.guards.note_identity(path)

    def _registries(self) -> None:
        own = [path for path in self.classes.values() if not is_fixed(home_of(self.table.values[path]))]
        if len(own) > 1:
            self._answer(f"lineage({_slots(own)})", *own)
        homes: Iterable[str] = (home_of(seen.value) for seen in self.census.objects.values())
        if any(map(_TREE_MODULES.match, homes)):
            for path in self.classes.values():
                with contextlib.suppress(TypeError):  # A class that cannot be hashed cannot be registered.
                    hash(self.table.values[path])
                    self._answer("tree_roles({0})", path)


def _are_one(left: Any, right: Any) -> bool:
    """Returns True for two trackers that are one object in every process, as when ``deepcopy`` hands a number back."""
    source = vars(left.unwrap()).get("source")
    return left.unwrap() is right.unwrap() or (source is not None and source == vars(right.unwrap()).get("source"))


def _may_be_copies(value: Any) -> bool:
    """Returns True for a plain value that is known by its text alone, and of which equal copies can exist."""
    if type(value) is int:
        return not -5 <= value <= 256  # CPython keeps one object for each of these.
    return literal(value) is not None and not isinstance(value, _UNIQUE_OR_LOCATED)


def _slots(paths: Sequence[int]) -> str:
    return ", ".join(f"{{{slot}}}" for slot in range(len(paths)))


def _is_native_field(value: Any, name: str) -> bool:
    holder = type if isinstance(value, type) else type(value)
    return isinstance(vars(holder).get(name), _NATIVE_FIELDS) and name not in ("__dict__", "__code__", "__globals__")


def _has_no_shape(value: Any) -> bool:
    is_torch_callable = callable(value) and not isinstance(value, type | torch.nn.Module) and is_fixed(home_of(value))
    return is_torch_callable or isinstance(value, types.ModuleType | torch.Tensor)
