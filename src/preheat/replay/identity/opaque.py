"""Fingerprints code that runs at compile time without Dynamo watching.

An ``allow_in_graph`` function, a custom operator's backward or a custom pass leaves no guards, so everything that
it can reach counts: its code, cells and globals, and theirs in turn. An object of a kind that is not known here is
refused. The compile is watched as well, and is not stored if it runs code that this walk did not find.
"""

from __future__ import annotations

import abc
import contextvars
import dataclasses
import functools
import importlib.util
import logging
import sys
import types
from typing import Any

import torch

from preheat.compat import dtensor
from preheat.errors import NotReplayable
from preheat.replay.identity import code_reading, custom_operators, registries, torch_state, triton_kernels
from preheat.replay.identity.contents import contents_of, state_of_named
from preheat.replay.identity.exposure import Exposure
from preheat.replay.identity.fingerprint import (
    IMMUTABLE_TYPE,
    NATIVE_CALLABLES,
    Fingerprinter,
    annotations_of,
    builtins_of,
    by_name,
    cells,
    code_digest,
    is_torch_name,
    literal,
    name_of,
    nested_code,
    without_dynamo_patch,
    wrapped_functions,
)
from preheat.replay.identity.origins import home_of, is_compiler, is_fixed, is_standard
from preheat.replay.identity.outline import Outliner, attributes

# Standard modules whose results depend on their arguments alone.
_PURE_MODULES = frozenset(
    {"abc", "bisect", "builtins", "cmath", "collections", "contextlib", "copy", "dataclasses", "enum", "fractions"}
    | {"functools", "hashlib", "heapq", "inspect", "itertools", "logging", "math", "numbers", "operator", "re"}
    | {"string", "types", "typing", "warnings", "future__", "contextvars", "reprlib", "weakref", "collections_abc"}
)
_IMPURE_BUILTINS = (open, input, eval, exec, globals, __import__, id, hash)
# Functions of those modules, and of torch and NumPy, that read the stack, a registry or a file.
_IMPURE_NAMES = frozenset(
    {"currentframe", "getLogger", "getmodule", "getsource", "getfile", "copy_context", "load", "from_file", "fromfile"}
)
# Code that mentions one of these can read a module's attribute by a name that it computes.
_COMPUTES_NAMES = frozenset({"getattr", "hasattr", "vars", "dir", "__dict__", "attrgetter", "getmembers"})
_OF_DEFINITIONS = ("__name__", "__qualname__", "__module__", "__doc__", "__annotate__", "__wrapped__")
# What ``lru_cache`` and ``cached_property`` keep for their own use.
_OF_WRAPPERS = ("cache_parameters", "func", "attrname", "lock")
# Standard functions that read a class's or function's special members, which the calling code then never names.
_READ_BY = {
    **dict.fromkeys(("fields", "asdict", "astuple", "replace"), ("__dataclass_fields__",)),
    **dict.fromkeys(("get_type_hints", "get_annotations"), ("__annotations__",)),
    **dict.fromkeys(("signature", "getfullargspec"), ("__annotations__", "__signature__", "__wrapped__")),
    "getdoc": ("__doc__",),
    "unwrap": ("__wrapped__",),
}
_MAX_OBJECTS = 5000


def _is_library(module: object) -> bool:
    """Returns True for code that the target identifies. Refuses a standard module that is not known to be pure."""
    package = str(module).partition(".")[0]
    if is_standard(package) and package.lstrip("_") not in _PURE_MODULES:
        raise NotReplayable(f"it uses the module {package}, whose results can differ between runs")
    return is_fixed(package)


@dataclasses.dataclass(frozen=True)
class Observed:
    """Untraced code of which it is known which functions ran, by the digests of their code.

    The walk does not look past the others. One of them could run only if something differed that has been read.
    That keeps it short in a library of tensor subclasses, whose tables of operators reach all of the library.
    """

    ran: frozenset[str]
    roots: tuple[Any, ...]


class _Reach:
    def __init__(self, fingerprints: Fingerprinter, ran: frozenset[str] | None = None) -> None:
        self.fingerprints = fingerprints
        self.ran = ran
        self.exposure = Exposure()
        self.outliner = Outliner(fingerprints)
        self.found: dict[str, str] = {}
        self.labels: dict[int, tuple[Any, str]] = {}
        self.code: list[types.CodeType] = []
        self.names: set[str] = set()
        # The names that are loaded for anything but the right side of ``in``.
        self.handled: set[str] = set()
        self.operators: set[str] = set()
        # Of these, only the attributes count that some reachable code names. Each is given with its label.
        self.holders: dict[int, tuple[str, Any]] = {}
        self.sets: dict[str, Any] = {}
        # The plain values, which count by their text alone unless some code applies ``is`` to two variables.
        self.literals: dict[str, Any] = {}
        self.compares_identity = False
        self.classes: dict[int, type] = {}
        # The objects behind each name of a class or a module, in the order in which they were met.
        self.namesakes: dict[str, list[int]] = {}

    def unique(self, name: str, owner: Any) -> str:
        """Returns a label for a class or a module's globals. Two may have the same name."""
        name = name.replace("__mp_main__", "__main__")
        known = self.namesakes.setdefault(name, [])
        if id(owner) not in known:
            known.append(id(owner))
        return name + "'" * known.index(id(owner))

    def walk(self, label: str, root: Any) -> dict[str, str]:
        self.visit(label, root)
        if self.code:
            # The code is given tensors, and so reaches their class without naming it.
            self.hold(name_of(torch.Tensor), torch.Tensor)
        # A module can be handed from one function to another, so any name in any of them may be read from it.
        before = (-1, -1, -1)
        while before != (before := (len(self.found), len(self.holders), len(self.exposure.handed_on))):
            for prefix, holder in list(self.holders.values()):
                self.visit_named(prefix, holder)
            if "nn" in self.names:
                self.visit_all("the hooks on every module", registries.module_hooks(), only_new=True)
            if any(name.startswith(("tree_", "_tree_", "pytree")) for name in self.names):
                for kind in [each for each in self.classes.values() if not is_fixed(home_of(each))]:
                    roles = {"pytree registration": registries.tree_roles(kind)}
                    self.visit_all(self.unique(name_of(kind), kind), roles, only_new=True)
        if "__globals__" in self.names:
            raise NotReplayable("it reads the __globals__ of a function")
        self.found |= registries.virtual_subclasses(list(self.classes.values()))
        for prefix, members in self.sets.items():
            name = prefix.rpartition(".")[2]
            if name in self.handled or not name.isidentifier() or prefix == label or self.names & _COMPUTES_NAMES:
                self.found[f"the order of {prefix}"] = self.outliner.order(members)
        if self.compares_identity:
            self.found |= _shared_among(self.literals)
        asked = torch_state.ASKED_ANOTHER_WAY.items()
        self.found |= {f"torch's {name}": repr(ask()) for name, ask in asked if name in self.names}
        if self.ran is not None:
            return self.found  # The operators that were called have been observed too.
        if "ops" in self.names:
            self.operators.update(
                name for name in custom_operators.defined() if set(name.split(".")[0].split("::")) <= self.names
            )
        for name in sorted(self.operators):
            self.found[f"operator {name}"] = fingerprint = operator(self.fingerprints, name)
            self.code += self.fingerprints.walked.get(fingerprint, ())
        return self.found

    def visit_named(self, label: str, holder: Any) -> None:
        names = sorted(self.names)
        if isinstance(holder, type) and is_fixed(home_of(holder)):
            self.visit_library_class(holder)
        elif isinstance(holder, type | types.FunctionType):
            special = [name for name in names if name.startswith("__") and name in vars(holder)]
            members = {name: vars(holder)[name] for name in special if name not in ("__dict__", "__weakref__")}
            members |= {name: getattr(holder, name, None) for name in _OF_DEFINITIONS if name in self.names}
            if "__annotations__" in self.names:
                members["__annotations__"] = annotations_of(holder)
                # From Python 3.14 this function computes them, which it may have done during the compile.
                self.code += filter(None, [getattr(getattr(holder, "__annotate__", None), "__code__", None)])
            if isinstance(holder, type) and "__subclasses__" in self.names:
                members["__subclasses__()"] = type.__subclasses__(holder)
            self.visit_all(label, members, only_new=True)
        elif torch_state.is_settings_object(holder):
            self.visit_library(label, dict(torch_state.settings_of(holder, names)))
        elif is_fixed(label):
            if impure := _IMPURE_NAMES.intersection(names, vars(holder)):
                raise NotReplayable(f"it calls {label}.{min(impure)}(), whose result can differ between runs")
            self.visit_library(label, {name: vars(holder)[name] for name in names if name in vars(holder)})
        else:
            scope = vars(holder)
            is_open = bool(self.names & _COMPUTES_NAMES) and (self.ran is None or self.exposure.is_handled(holder))
            if is_open:
                public = {name: held for name, held in scope.items() if not name.startswith("__")}
                names += [name for name, held in public.items() if _is_own(held, label)]
                # What it has imported from torch or Python cannot change, but which name stands for what can.
                imported = (f"{name}={by_name(it) or name_of(it)}" for name, it in public.items() if name not in names)
                self.found[f"what {label} imports"] = str(literal(frozenset(imported)))
            members = {it: scope[it] for it in (*names, "__getattr__") if it in scope}
            self.visit_all(label, members, only_new=True, are_named=not is_open)

    def visit_library(self, label: str, members: dict[str, Any]) -> None:
        """Visits what can differ among the members of one of torch's or Python's own modules."""
        for name, member in members.items():
            if isinstance(member, types.ModuleType) or torch_state.is_settings_object(member):
                if is_torch_name(home_of(member)) or home_of(member).startswith(f"{label}."):
                    self.hold(home_of(member) if isinstance(member, types.ModuleType) else f"{label}.{name}", member)
                elif not is_fixed(home_of(member)):
                    self.visit_all(label, {name: member}, only_new=True)
            elif name.startswith("__") and name != "__version__":
                continue
            elif isinstance(member, type) and is_fixed(home_of(member)):
                if isinstance(member, abc.ABCMeta):
                    self.classes[id(member)] = member
                self.hold(name_of(member), member)
            elif literal(member) or isinstance(member, types.FunctionType | types.BuiltinFunctionType):
                self.visit_all(label, {name: member}, only_new=True)
            else:
                self.visit_library_data(label, name, member)

    def visit_library_class(self, kind: type) -> None:
        """Visits the methods that the program put on one of torch's or Python's classes, and the data that is named."""
        for base in (each for each in kind.__mro__ if not each.__flags__ & IMMUTABLE_TYPE):
            patched = self.patches_in(base)
            for name, member in list(vars(base).items()):
                if name in patched:
                    self.visit_all(self.unique(name_of(base), base), {name: member}, only_new=True)
                elif name in self.names and not name.startswith("__"):
                    self.visit_library_data(name_of(base), name, member)

    def patches_in(self, kind: type) -> dict[str, Any]:
        """Returns the program's functions in one of torch's or Python's classes, which have hundreds of members."""
        if kind.__flags__ & IMMUTABLE_TYPE:
            return {}
        known = self.fingerprints.patched
        if kind not in known:
            known[kind] = {name: held for name, held in list(vars(kind).items()) if _is_patch(held)}
        return known[kind]

    def visit_library_data(self, label: str, name: str, member: Any) -> None:
        """Visits a member of a library that may be state: a table, a logger, or what the program put there."""
        home = home_of(member)
        if not is_fixed(home) or isinstance(member, logging.Logger | contextvars.ContextVar | functools.partial):
            self.visit_all(label, {name: member}, only_new=True)
        elif not (callable(member) or hasattr(type(member), "__get__") or f"{label}.{name}" in self.found):
            self.found[f"{label}.{name}"] = self.outliner.whole(member, must_know=False)

    def hold(self, label: str, holder: Any) -> None:
        # Dynamo's and Inductor's settings are in the ambient state, and operators are found by their names.
        if not (isinstance(holder, types.ModuleType) and (is_compiler(label) or label.startswith("torch.ops"))):
            self.holders.setdefault(id(holder), (label, holder))

    def visit(self, label: str, value: Any) -> None:
        if len(self.found) > _MAX_OBJECTS:
            raise NotReplayable(f"it can reach more than {_MAX_OBJECTS} objects")
        value = without_dynamo_patch(value)
        if isinstance(value, set | frozenset) and len(value) > 1:
            self.sets[label] = value
        if (text := literal(value)) is not None and not (type(value) is tuple and "frozenset" in repr(value)):
            self.found[label], self.literals[label] = text, value
        elif id(value) in self.labels:
            self.found.setdefault(label, f"as {self.labels[id(value)][1]}")
        else:
            self.labels[id(value)] = (value, label)
            self.found[label] = ""
            self.found[label] = self.describe(label, value)

    def visit_all(self, label: str, members: dict[str, Any], only_new: bool = False, are_named: bool = False) -> None:
        for name, member in members.items():
            if self.ran is not None:
                self.exposure.note_way(member, name if are_named else None)
            if not (only_new and f"{label}.{name}" in self.found):
                self.visit(f"{label}.{name}", member)

    def describe(self, label: str, value: Any) -> str:
        if isinstance(value, types.FunctionType):
            return self.describe_function(label, value)
        if isinstance(value, types.ModuleType):
            if not _is_library(value.__name__):
                self.visit(f"{label}.__class__", type(value))
            self.hold(self.unique(value.__name__, vars(value)), value)
            return f"{by_name(value)} {vars(value).get('__version__', '')}"
        if isinstance(value, torch.Tensor):
            raise NotReplayable(f"it reads the tensor {label}, which would be stored as a constant")
        if isinstance(value, type):
            return self.describe_class(value)
        if isinstance(value, NATIVE_CALLABLES):
            return self.describe_native(label, value)
        if triton_kernels.is_of_triton(value):
            return self.fingerprints.for_triton(value, label)
        if torch_state.is_settings_object(value):
            self.hold(label, value)
            return name_of(type(value))
        self.operators.update(custom_operators.names_of(value))
        if by_name(value) is not None and not isinstance(value, dataclasses.Field):
            self.visit_all(label, state_of_named(value))
            return self.fingerprints.of(value)
        if is_torch_name(type(value).__module__) and (
            hasattr(type(value), "__members__") or dtensor.is_placement(value)
        ):
            return self.fingerprints.of(value)
        if dtensor.is_mesh(value) and self.ran is not None:
            return self.fingerprints.of(value)
        state = attributes(value)
        if wrapped_functions(value):
            state = {name: held for name, held in state.items() if not (name.startswith("__") or name in _OF_WRAPPERS)}
        if self.ran is not None and isinstance(value, functools._lru_cache_wrapper):
            # It may have run before anything watched it.
            self.found[f"what {label} reads"] = fingerprint = opaque(self.fingerprints, value, label)
            self.code += self.fingerprints.walked[fingerprint]
            return name_of(type(value))
        members = contents_of(value, self.fingerprints) | state
        self.visit_all(label, members | {"__class__": type(value)})
        return name_of(type(value))

    def describe_class(self, kind: type) -> str:
        self.names.update(("nn",) if issubclass(kind, torch.nn.Module) else ())
        self.classes[id(kind)] = kind
        for base in kind.__mro__:
            if _is_library(home_of(base)):
                members = self.patches_in(base)
            else:
                members = {name: held for name, held in vars(base).items() if _is_behaviour(name, held)}
                members["__class__"] = type(base)
                if vars(base).get("_is_protocol"):
                    # isinstance() looks for each of these, and the code need not name them.
                    required = vars(base).get("__annotations__") or sorted(vars(base).get("__protocol_attrs__", ()))
                    members["__annotations__"] = tuple(required)
            self.hold(self.unique(name_of(base), base), base)
            self.visit_all(self.unique(name_of(base), base), members, only_new=True)
        return self.fingerprints.of(kind)

    def describe_native(self, label: str, function: Any) -> str:
        owner = getattr(function, "__self__", None)
        home = str(getattr(getattr(function, "__objclass__", function), "__module__", None))
        if any(function is each for each in _IMPURE_BUILTINS):
            raise NotReplayable(f"it calls {function.__name__}(), whose result can differ between runs")
        if function.__name__ in _IMPURE_NAMES and isinstance(owner, types.ModuleType | type | None):
            raise NotReplayable(f"it calls {name_of(function)}(), whose result can differ between runs")
        self.names.add(function.__name__)
        if is_torch_name(home):
            answer = torch_state.answer_of(function) if isinstance(function, types.BuiltinFunctionType) else None
            return self.with_answer(label, self.fingerprints.of(function), answer)
        if not isinstance(owner, types.ModuleType | None):
            self.visit(f"{label}.__self__", owner)
        elif hasattr(function, "__objclass__"):
            self.visit(f"{label}.__objclass__", function.__objclass__)
        elif not _is_library(home) and home.partition(".")[0] != "numpy":
            raise NotReplayable(f"it calls {name_of(function)} in the C extension {home}")
        return self.fingerprints.of(function)

    def with_answer(self, label: str, fingerprint: str, answer: Any) -> str:
        if answer:
            self.found[f"what {label} reports"] = self.outliner.whole(answer, must_know=False)
        return fingerprint

    def describe_function(self, label: str, function: types.FunctionType) -> str:
        if _is_library(home_of(function)):
            return self.describe_library_function(label, function)
        self.hold(label, function)
        defaults = {"__defaults__": function.__defaults__, "__kwdefaults__": function.__kwdefaults__}
        own = {name: held for name, held in vars(function).items() if not name.startswith("__")}
        if self.ran is not None and code_digest(function.__code__) not in self.ran:
            self.visit_all(label, own)
            return self.fingerprints.function(function)
        self.visit_all(label, defaults | cells(function) | own)
        for code in nested_code(function.__code__):
            self.read_code(label, function, code)
        return self.fingerprints.function(function)

    def describe_library_function(self, label: str, function: types.FunctionType) -> str:
        if function.__name__ in _IMPURE_NAMES:
            raise NotReplayable(f"it calls {name_of(function)}(), whose result can differ between runs")
        self.names.update((function.__name__, *_READ_BY.get(function.__name__, ())))
        # A library's decorator may hold the user's function, and settings such as autocast's.
        for name, held in cells(function).items() if not home_of(function).startswith("preheat.") else ():
            if _is_code(held) or not is_fixed(home_of(held)):
                self.visit_all(label, {name: held})
            # In torch's wrappers, a cell that is assigned to only notes that they have run.
            elif not (is_compiler(home_of(function)) or name in code_reading.assigned_cells(function.__code__)):
                self.found[f"{label}.{name}"] = self.outliner.whole(held, must_know=False)
        for name, held in vars(function).items():
            if not name.startswith("_"):
                self.visit_library_data(label, name, held)
        if (compiled := vars(function).get("_torchdynamo_orig_callable")) is not None:
            self.visit(f"{label}.compiled", compiled)
        answer = torch_state.answer_of(function) if is_torch_name(home_of(function)) else None
        return self.with_answer(label, self.fingerprints.function(function), answer)

    def read_code(self, label: str, function: types.FunctionType, code: types.CodeType) -> None:
        scope, built_in, reading = function.__globals__, builtins_of(function), code_reading.read(code)
        home = self.unique(str(scope.get("__name__")), scope)
        self.code.append(code)
        self.names.update(code.co_names, reading.texts)
        self.exposure.names_of_values |= reading.used_as_values
        self.handled |= reading.handled
        self.compares_identity |= reading.compares_identity
        self.sets |= {f"{label}.{code.co_name}.{offset}": each for offset, each in reading.handled_sets.items()}
        for each in reading.outside:
            if not isinstance(each, str):
                self.visit_import(importlib.util.resolve_name(each.name, scope.get("__package__")), each.binds_module)
            elif each in scope:
                self.visit_all(home, {each: scope[each]}, only_new=True, are_named=True)
            elif each in built_in:
                self.visit_all("builtins", {each: built_in[each]}, only_new=True)

    def visit_import(self, name: str, binds_module: bool) -> None:
        if not _is_library(name) and name not in sys.modules:
            raise NotReplayable(f"it imports {name} as it runs")
        for each in (name.partition(".")[0], name):
            if each in sys.modules and not is_compiler(each):
                self.visit_all("module", {each: sys.modules[each]}, only_new=True, are_named=not binds_module)


def _shared_among(literals: dict[str, Any]) -> dict[str, str]:
    """Says of each plain value that equals an earlier one whether it is the same object, at any depth in tuples."""
    shared: dict[str, str] = {}
    copies: dict[str | None, dict[int, str]] = {}
    waiting = sorted(literals.items(), key=lambda pair: pair[0])
    for label, value in waiting:
        equal = copies.setdefault(literal(value), {})
        if equal:
            shared[f"which object {label} is"] = equal.get(id(value), "a copy")
        equal.setdefault(id(value), label)
        if type(value) is tuple:
            waiting += ((f"{label}[{index}]", item) for index, item in enumerate(value))
    return shared


def _is_own(member: Any, module: str) -> bool:
    """Returns False for what a module has only imported."""
    is_definition = isinstance(member, types.ModuleType | type | types.FunctionType | types.BuiltinFunctionType)
    return not is_definition or not is_fixed(home_of(member)) or home_of(member) == module


def _is_patch(member: Any) -> bool:
    inner = wrapped_functions(member) or [member]
    return any(isinstance(each, types.FunctionType) and not is_fixed(home_of(each)) for each in inner)


def _is_code(value: Any) -> bool:
    return isinstance(value, types.FunctionType | types.MethodType | functools.partial) or bool(
        custom_operators.names_of(value)
    )


def _is_behaviour(name: str, member: Any) -> bool:
    if name == "__annotate_func__":
        return False  # Annotations count only where code asks for them.
    is_code = isinstance(member, types.FunctionType) or wrapped_functions(member) is not None
    # Such as a partialmethod or a callable object, which can stand for a special method.
    is_code |= (callable(member) or hasattr(type(member), "__get__")) and not (
        isinstance(member, (type, *NATIVE_CALLABLES)) or by_name(member)
    )
    is_derived = name in ("_abc_impl", "_backward_cls", "_value2member_map_")
    return is_code or not (name.startswith("__") or is_derived or isinstance(member, types.MemberDescriptorType))


def opaque(fingerprints: Fingerprinter, value: Any, label: str = "") -> str:
    if (text := literal(value)) is not None and type(value) is not frozenset:
        return text
    is_observed = type(value) is Observed
    label = "the code of its tensor subclasses" if is_observed else label or name_of(value)
    reach = _Reach(fingerprints, value.ran if is_observed else None)
    try:
        found = reach.walk("input", value.roots) if is_observed else reach.walk(label, value)
        fingerprint = fingerprints.composite(value, found, f"what {label} reads")
    except NotReplayable as error:
        raise NotReplayable(f"{label} runs outside Dynamo's sight, and {error}") from None
    fingerprints.walked[fingerprint] = reach.code
    return fingerprint


def operator(fingerprints: Fingerprinter, name: str) -> str:
    """All that compilation asks of the custom operator ``namespace::name.overload``. Its kernel is called live."""
    return fingerprints.once("operator", sys.intern(name), functools.partial(_operator, fingerprints))


def _operator(fingerprints: Fingerprinter, name: str) -> str:
    op, parts, functions = custom_operators.registration_of(name)
    packet = name.partition(".")[0]
    parts |= {role: opaque(fingerprints, function, f"the {role} of {packet}") for role, function in functions.items()}
    fingerprint = fingerprints.composite(op, parts, f"the operator {packet}")
    fingerprints.walked[fingerprint] = [code for part in parts.values() for code in fingerprints.walked.get(part, ())]
    return fingerprint
