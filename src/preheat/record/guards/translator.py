"""Translates Dynamo's guards into data. A kind or value that cannot be translated means no entry at all."""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import re
import types
import weakref
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from msgspec import structs
from torch._dynamo.guards import match_on_id_for_tensor
from torch._dynamo.source import is_from_skip_guard_source
from torch._guards import DuplicateInputs, StorageOverlap

from preheat.compat import dtensor, dynamo, dynamo_if_loaded
from preheat.entry.guards import Check, Fact, Guards, Hold, Import, Pin, Probe, TensorCheck
from preheat.errors import NotReplayable
from preheat.record.guards.checker import compile_checks
from preheat.record.guards.paths import (
    BY_ADDRESS,
    PathTable,
    as_source,
    escaped,
    is_behind_getattr,
    is_process_group,
    numbers_in,
)
from preheat.replay.guards import bind, helpers
from preheat.replay.guards.paths import expression, imported_by
from preheat.replay.identity.fingerprint import Fingerprinter, literal
from preheat.replay.identity.origins import home_of
from preheat.replay.identity.outline import Outliner
from preheat.replay.tensors import device_name

Sizes = tuple[tuple[int | None, ...], tuple[int | None, ...]]

# The first are checked by torch's own C++ guards, which every replayed entry gets. The rest are empty in Dynamo too.
_AMBIENT = frozenset(
    {"GLOBAL_STATE", "TORCH_FUNCTION_STATE", "DEFAULT_DEVICE"}
    | {"GRAD_MODE", "DETERMINISTIC_ALGORITHMS", "FSDP_TRAINING_STATE"}
)
_BY_IDENTITY = frozenset({"ID_MATCH", "FUNCTION_MATCH", "CLASS_MATCH", "MODULE_MATCH", "BUILTIN_MATCH"})
_BY_VALUE = frozenset({"BOOL_MATCH", "NONE_MATCH", "EQUALS_MATCH", "CONSTANT_MATCH"})
_IN_A_MODULE = re.compile(r"\['_(buffers|modules|parameters)'\]")
_LONG_LIVED = (type, types.FunctionType, types.CodeType, types.ModuleType, types.BuiltinFunctionType)


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, set, type({}.keys())):
        return all(map(_is_plain, value))
    return literal(value) is not None


class Translator:
    def __init__(self, table: PathTable, fingerprints: Fingerprinter, ordered: Iterable[Any] = ()) -> None:
        self.table = table
        self.values = table.values
        self.fingerprints = fingerprints
        self.pins: list[Pin] = []
        self.checks: dict[Check, None] = {}
        self.shapes: dict[Check, None] = {}
        self.tensors: dict[int, TensorCheck] = {}
        self.facts: dict[tuple[Probe, int], Fact] = {}
        self.objects: dict[int, None] = {}
        self.outliner = Outliner(fingerprints)
        # The path that repeats each call of a constant function, by the id of its result in the trace.
        self.constant_results: dict[int, int] = {}
        # The results of id() and hash() in the trace.
        self.addresses: Collection[int] = ()
        self.import_statements: list[Import] = []
        # What a reader must know to use the entry.
        self.requires: set[str] = set()
        self._identified: set[int] = set()
        self._never_dynamic: set[int] = set()
        self._pin_numbers: dict[object, int] = {}
        self._ordered = list(ordered)

    def finished(self, imports: list[str]) -> Guards:
        guards = Guards(
            self.table.finished(),
            self.pins,
            list(self.checks),
            list(self.tensors.values()),
            list(self.shapes),
            list(self.facts.values()),
            bind.sharing(self.objects, self.values),
            imports,
            names=sorted(self.outliner.names),
            import_statements=self.import_statements,
        )
        return structs.replace(guards, compiled=compile_checks(guards, self._never_dynamic))

    def secrets(self) -> list[bytes]:
        """Environment values that the code read. They are stored as digests, and must not turn up elsewhere."""
        read = (pin.path for pin in self.pins if "environ" in expression(self.table.paths, pin.path))
        return [os.fsencode(value) for path in read if isinstance(value := self.values[path], str | bytes)]

    def pin(self, path: int, hold: Hold) -> None:
        value = self.values[path]
        try:
            fingerprint = bind.pin_fingerprint(self.fingerprints, hold, value)
        except NotReplayable as error:
            raise NotReplayable(f"it depends on {self.table.name(path)}, and {error}") from None
        key = (hold, fingerprint if hold is Hold.VALUE and _is_plain(value) else id(value))
        if key not in self._pin_numbers:
            self._pin_numbers[key] = len(self.pins)
            self.pins.append(Pin(path, hold, fingerprint))
            if hold in (Hold.IDENTITY, Hold.WEAK):
                self.objects[path] = None
        if hold in (Hold.IDENTITY, Hold.WEAK):
            self._identified.add(path)
        self.checks[Check((path,), pin=self._pin_numbers[key])] = None

    def fact(self, path: int, probe: Probe) -> str:
        """Returns the fingerprint. A function or class needs one fact only, since its paths must lead to one object."""
        value = self.values[path]
        is_definition = probe in (Probe.FUNCTION, Probe.CLASS) and isinstance(value, type | types.FunctionType)
        key = (probe, id(value) if is_definition else path)
        if key not in self.facts:
            try:
                self.facts[key] = Fact(path, probe, bind.fact_fingerprint(self.outliner, probe, value))
            except NotReplayable as error:
                is_named = probe in (Probe.OPAQUE, Probe.OPERATOR)
                raise (
                    error if is_named else NotReplayable(f"it depends on {self.table.name(path)}, and {error}")
                ) from None
        return self.facts[key].fingerprint

    def guarded_values(self) -> set[int]:
        """Returns the paths whose value a check settles on each call."""
        return {check.paths[0] for check in self.checks if check.pin >= 0 or check.expected}

    def know_names(self, codes: Iterable[int]) -> None:
        self.outliner = Outliner(self.fingerprints, set(codes))

    def note_identity(self, path: int) -> None:
        """Requires the path to lead to the same object as the same other paths. Dynamo guards on few such pairs."""
        if path not in self._identified:
            self.objects[path] = None

    def test(self, test: str, *paths: int, expected: str = "") -> None:
        self.checks[Check(paths, test=test, expected=expected)] = None

    def answer(self, template: str, *parents: int) -> None:
        """The expression, which gives a bool or a count, must give what it gives now."""
        path = self.table.add(template, *parents)
        self.test(f"{{0}} == {self.values[path]!r}", path, expected=repr(self.values[path]))

    def identity(self, path: int) -> None:
        value = self.values[path]
        if value is None or type(value) is bool:
            self.test(f"{{0}} is {value}", path, expected=str(value))
            return
        if is_process_group(value):
            self.process_group(path)
            return
        hold = Hold.IDENTITY
        if not isinstance(value, _LONG_LIVED):
            with contextlib.suppress(TypeError):
                weakref.ref(value)
                hold = Hold.WEAK
        self.pin(path, hold)
        stored = self.table.paths[path]
        if stored.template == "{0}.__code__":
            self.fact(stored.parents[0], Probe.FUNCTION)

    def value(self, path: int) -> None:
        value = self.values[path]
        if value is None or isinstance(value, (bool, *_LONG_LIVED)):
            self.identity(path)
        else:
            self.pin(path, Hold.VALUE)

    def type(self, path: int) -> None:
        self.identity(self.table.add("type({0})", path))

    def owner_of(self, address: Any) -> int:
        """Returns the path of the object whose id() this is, and requires that it stays the same object."""
        if (path := self.table.at_address(address)) is None:
            raise NotReplayable(BY_ADDRESS)
        self.identity(path)
        return path

    def process_group(self, path: int) -> None:
        """The rank is left out, so that ranks share the entry. Code that asks for it gets a check of its own."""
        self.type(path)
        for question in ("{0}.group_name", "{0}.size()", "{0}._get_backend_name()"):
            self.value(self.table.add(question, path))

    def length(self, path: int) -> None:
        value = self.values[path]
        overrides = isinstance(value, dict) and type(value) not in (dict, collections.OrderedDict)
        if not isinstance(value, dict):
            self.type(path)
        self.answer("dict.__len__({0})" if overrides else "len({0})", path)

    def sequence(self, path: int) -> None:
        """A list that was built for the check: plain items by value, and others by identity."""
        items = self.values[path]
        if _is_plain(items):
            self.value(path)
            return
        self.answer("len({0})", path)
        for index, item in enumerate(items):
            (self.value if _is_plain(item) else self.identity)(self.table.item(path, str(index)))

    def keys(self, path: int) -> None:
        mapping = self.values[path]
        if mapping is torch.utils._pytree.SUPPORTED_NODES:
            self.pin(path, Hold.VERSION)
        elif not mapping:
            self.length(path)
        elif id(mapping) in self._ordered_dicts or not _is_plain(list(dict.keys(mapping))):
            self.sequence(self.table.add("list({0})", self.table.add("dict.keys({0})", path)))
        else:
            self.value(self.table.add("set(dict.keys({0}))", path))

    @functools.cached_property
    def _ordered_dicts(self) -> set[int]:
        return {id(self.values[self.table.of_source(source)]) for source in self._ordered}

    def tensor(self, path: int, sizes: Sizes) -> None:
        tensor = self.values[path]
        if not bind.has_known_layout(tensor):
            raise NotReplayable(f"{self.table.name(path)} is a sparse tensor, or a nested one that is not jagged")
        if id(tensor) in self.tensors:
            first = self.tensors[id(tensor)].path
            if first != path:
                self.test("{0} is {1}", path, first)
            return
        # TensorGuards checks the type on each call. This checks, once, what the type's methods do.
        self.fact(self.table.add("type({0})", path), Probe.CLASS)
        if type(tensor) is torch.nn.Parameter and dynamo.keeps_parameters_static():
            self._never_dynamic.add(path)
        spelling = expression(self.table.paths, path)
        is_state = isinstance(tensor, torch.nn.Parameter) or _IN_A_MODULE.search(spelling)
        self.tensors[id(tensor)] = TensorCheck(
            path,
            str(tensor.dtype),
            device_name(tensor.device),
            tensor.requires_grad,
            bind.dispatch_keys(tensor),
            *sizes,
            helpers.marks_of(tensor),
            is_argument="L[" in spelling and not is_state,
            kind=bind.tensor_kind(tensor),
        )

    def no_overlap(self, sources: list[Any], mutated: list[int]) -> None:
        """Dynamo does not guard on this, although a graph that changes an input is right only if it holds."""
        paths = [self.table.of_source(source) if source is not None else None for source in sources]
        tensors = {i: path for i, path in enumerate(paths) if path is not None and torch.is_tensor(self.values[path])}
        if not mutated or len(tensors) < 2:
            return
        order = [*mutated, *(i for i in tensors if i not in mutated)]
        slots = [f"{{{slot}}}, " for slot in range(len(order))]
        test = f"apart(({''.join(slots[: len(mutated)])}), ({''.join(slots[len(mutated) :])}))"
        check = Check(tuple(tensors[i] for i in order), test=test)
        if not self.values.passes(check):
            raise NotReplayable("it changes an input that shares memory with another input")
        self.checks[check] = None

    def relation(self, guard: Any) -> None:
        """A guard that AOTAutograd added."""
        if isinstance(guard, DuplicateInputs):
            self.test("{0} is {1}", *map(self.table.of_source, (guard.input_source_a, guard.input_source_b)))
        elif not isinstance(guard, StorageOverlap) or guard.overlapping_sources:
            raise NotReplayable("it changes an input that shares memory with another input")

    def guard(self, guard: Any, sizes: Mapping[Any, Sizes]) -> None:
        kind = guard.create_fn_name()
        subject, given = dynamo.guard_subject(guard)
        if kind in _AMBIENT:
            return
        if kind == "SHAPE_ENV":
            for test, paths in map(self.table.split, guard.code_list or ()):
                self.shapes[Check(paths, test=test)] = None
        elif not guard.name:
            self._process_state(kind)
        elif kind == "TENSOR_MATCH" and not match_on_id_for_tensor(guard):
            self.tensor(self.table.of_source(subject), sizes[subject])
        elif kind == "DUPLICATE_INPUT":
            pair = (subject, given["source_b"])
            if not any(map(is_from_skip_guard_source, pair)):
                self.test("{0} is {1}", *map(self.table.of_source, pair))
        elif not self._is_part_of_dynamo(path := self.table.of_source(subject)):
            self._on_value(kind, path, given)

    def _is_part_of_dynamo(self, path: int) -> bool:
        """Returns True for a function, class or sentinel of Dynamo's own, on a path that never leaves Dynamo.

        The target's torch build settles those, and reading one again would import Dynamo.
        """
        value, step = self.values[path], self.table.paths[path]
        if not step.parents:
            return imported_by(step).startswith(dynamo_if_loaded.POLYFILLS)
        is_definition = isinstance(value, type | types.FunctionType | types.ModuleType)
        is_own = type(value) is object or (is_definition and home_of(value).startswith(dynamo_if_loaded.POLYFILLS))
        is_own |= step.template == "{0}.__code__"
        return is_own and len(step.parents) == 1 and self._is_part_of_dynamo(step.parents[0])

    def _process_state(self, kind: str) -> None:
        if kind == "AUTOGRAD_SAVED_TENSORS_HOOKS" and not helpers.inlines_saved_tensor_hooks():
            self.answer("inlines_saved_tensor_hooks()")
        elif kind == "FUNCTORCH_STACK_MATCH":
            if torch._C._functorch.peek_interpreter_stack() is not None:
                raise NotReplayable("it was called under torch.vmap, grad or another transform; compile that too")
            self.answer("torch._C._functorch.peek_interpreter_stack() is None")
        elif kind == "DUAL_LEVEL":
            self.answer("torch.autograd.forward_ad._current_level")
        elif kind == "FX_ANNOTATION" and not torch.fx.traceback._get_current_annotation():
            self.answer("bool(torch.fx.traceback._get_current_annotation())")
        else:
            raise NotReplayable(f"it was called under state that cannot be checked in another process ({kind})")

    def _on_value(self, kind: str, path: int, given: Mapping[str, Any]) -> None:
        value = self.values[path]
        match kind:
            case _ if kind in _BY_VALUE:
                self.value(path)
            case "CLOSURE_MATCH" if type(value) is types.FunctionType:
                self.identity(self.table.attribute(path, "__code__"))
            case _ if kind in _BY_IDENTITY or kind in ("CLOSURE_MATCH", "TENSOR_MATCH"):
                self.identity(path)
            case "TYPE_MATCH":
                self.type(path)
            case "FAKE_SCRIPT_TYPE_MATCH" | "OPAQUE_OBJ_GUARD_FN_MATCH" if is_process_group(value):
                self.process_group(path)
            case "TENSOR_SUBCLASS_METADATA_MATCH":
                self.type(path)
                self.pin(path, Hold.CONTEXT)
            case "FAKE_SCRIPT_TYPE_MATCH" | "OPAQUE_OBJ_GUARD_FN_MATCH" if dtensor.is_mesh(value):
                self.value(path)
            case "FAKE_SCRIPT_TYPE_MATCH" if dtensor.is_placement(value):
                self.value(path)
            case "DTENSOR_SPEC_MATCH":
                for part in ("mesh", "placements", "shard_order"):
                    self.value(self.table.attribute(path, part))
            case "SEQUENCE_LENGTH" | "EMPTY_NN_MODULE_HOOKS_DICT":
                self.length(path)
            case "DICT_KEYS_MATCH":
                self.keys(path)
            case "DICT_VERSION":
                self.pin(path, Hold.VERSION)
            case "MAPPING_KEYS_CHECK":
                self.sequence(self.table.add("list({0}.keys())", path))
            case "ORDERED_DICT_KEYS_MATCH" | "ORDERED_DICT_ORDER_MATCH":
                self._order(path, kind)
            case "HASATTR" if is_behind_getattr(value, given["attr"]) and not isinstance(value, torch.nn.Module):
                self.answer(f"{escaped(repr(given['attr']))} in {{0}}", self.table.add("{0}.__dict__", path))
            case "HASATTR":
                self.answer(f"hasattr({{0}}, {escaped(repr(given['attr']))})", path)
            case "NOT_PRESENT_IN_GENERIC_DICT":
                self.answer(f"{escaped(repr(given['attr']))} in {{0}}", self.table.add("{0}.__dict__", path))
            case "DICT_CONTAINS" | "DICT_NOT_CONTAINS" | "SET_CONTAINS" | "SET_NOT_CONTAINS":
                self._membership(path, given["key"])
            case "NOT_NONE_MATCH" | "WEAKREF_ALIVE":
                self.answer("{0} is None", path)
            case "DISPATCH_KEY_SET_MATCH":
                self.answer("{0}.raw_repr()", path)
            case "FAKE_TENSOR_MATCH":
                self.answer("torch._C._is_fake_tensor({0})", path)
            case "CONSTANT_SUBCLASS_MATCH":
                base = next(each for each in (int, float, str) if isinstance(value, each))
                self.value(self.table.add(f"{base.__name__}({{0}})", path))
            case "TUPLE_ITERATOR_LEN":
                self.type(path)
                self.answer("{0}.__length_hint__()", path)
            case "RANGE_ITERATOR_MATCH":
                self.type(path)
                self.value(self.table.add("{0}.__reduce__()[1:]", path))
            case _:
                raise NotReplayable(f"Dynamo's guard {kind} on {self.table.name(path)} has no stored form")

    def _order(self, path: int, kind: str) -> None:
        if kind == "ORDERED_DICT_ORDER_MATCH" and helpers.in_insertion_order(self.values[path]):
            self.answer("in_insertion_order({0})", path)
        else:
            self.sequence(self.table.add("ordered_keys({0})", path))

    def _membership(self, path: int, key: Any) -> None:
        container = self.values[path]
        base = next(each for each in (dict, set, frozenset, type(container)) if isinstance(container, each))
        inherited = base in (dict, set, frozenset) and type(container) is not base
        template = f"{base.__name__}.__contains__({{0}}, KEY)" if inherited else "KEY in {0}"
        if any(each in self.addresses for each in numbers_in(key)):
            self.answer(template.replace("KEY", "id({1})"), path, self.owner_of(key))
        elif _is_plain(key):
            self.answer(template.replace("KEY", escaped(as_source(key))), path)
        else:
            self.answer(template.replace("KEY", "{1}"), path, self.table.locate(key))
