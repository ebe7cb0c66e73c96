"""Turns identity into content.

Dynamo knows a function or class by its address, and assumes that it does not change. Between two processes it does,
so here each is known by a fingerprint of the loaded object, without file names or line numbers.
"""

from __future__ import annotations

import abc
import builtins
import collections
import dataclasses
import enum
import functools
import logging
import math
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch

from preheat import lazy
from preheat.compat import dtensor, dynamo_if_loaded
from preheat.entry.digest import of_inputs
from preheat.entry.guards import Parts
from preheat.errors import NotReplayable
from preheat.replay.identity import triton_kernels
from preheat.replay.tensors import device_name

_READABLE = frozenset(
    {type(None), bool, int, float, complex, range, type(...), type(NotImplemented)}
    | {torch.dtype, torch.device, torch.layout, torch.memory_format, torch.qscheme, torch.finfo, torch.iinfo}
)
NATIVE_CALLABLES = (
    types.BuiltinFunctionType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.ClassMethodDescriptorType,
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
    types.MethodWrapperType,
)
# Members that change no behaviour, or that Python and Dynamo add on first use.
_INERT_MEMBERS = frozenset(
    {"__doc__", "__module__", "__dict__", "__weakref__", "__firstlineno__", "__static_attributes__", "__slotnames__"}
    | {"__annotations__", "__annotate_func__", "__annotations_cache__", "_abc_impl"}
    | {"___needs_generation_tag_patch", "___has_generation_tag_patch"}
)
IMMUTABLE_TYPE = 1 << 8
_RESUME_NAME = re.compile(r"torch_dynamo_resume_in_(.*)_at_\d+")
_MAX_DEPTH = 24

BUILTINS = frozenset(name for name in vars(builtins) if not name.startswith("_"))


def module_name(name: object) -> str:
    # A child that multiprocessing spawns runs the same script under another name.
    return "__main__" if name == "__mp_main__" else str(name)


def code_name(code: types.CodeType) -> str:
    """The qualified name, without the line number that Dynamo puts into a resume function's."""
    name = code.co_qualname
    return _RESUME_NAME.sub(r"\1 (resumed)", name) if "_resume_in_" in name else name


def name_of(value: Any) -> str:
    if isinstance(value, types.FunctionType):
        return f"{module_name(value.__globals__.get('__name__'))}.{code_name(value.__code__)}"
    if isinstance(value, type):
        return f"{module_name(value.__module__)}.{value.__qualname__}"
    kind = type(value)
    if issubclass(kind, types.ModuleType):
        return f"a {kind.__qualname__}"  # A namespace such as torch.classes would gain the name that is asked for.
    # The program's __getattr__ is passed over: it may create what it is asked for.
    read: Any = getattr if is_torch_name(kind.__module__) else kind.__getattribute__
    try:
        name: str = read(value, "__qualname__")
    except AttributeError:
        name = ""
    return name or f"a {kind.__qualname__}"


def is_torch_name(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in ("torch", "functorch")


def is_torch_function(value: object) -> bool:
    return isinstance(value, types.FunctionType) and is_torch_name(value.__globals__.get("__name__"))


def code_digest(code: types.CodeType) -> str:
    return _digest_and_builtins(code)[0]


def code_in_scope(code: types.CodeType, scope: dict[str, Any]) -> str:
    """The code's digest, and which built-ins its module shadows: Dynamo does not guard on a global's absence."""
    digest, used = _digest_and_builtins(code)
    return digest if scope.keys().isdisjoint(used) else " ".join([digest, *sorted(used & scope.keys())])


@lazy.per_object
def _digest_and_builtins(code: types.CodeType) -> tuple[str, frozenset[str]]:
    layout = (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags)
    names = (code_name(code), code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars)
    head = (code.co_code, code.co_exceptiontable, layout, names)
    used, constants = BUILTINS.intersection(code.co_names), list(code.co_consts)
    for index, each in enumerate(constants):
        if type(each) is types.CodeType:
            inner_digest, inner_used = _digest_and_builtins(each)
            used, constants[index] = used.union(inner_used), [inner_digest]
    try:
        digest = of_inputs(head, constants)
    except ValueError:
        digest = of_inputs(head, [Fingerprinter().of(each) for each in constants])
    return digest, used


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)


def cells(function: types.FunctionType) -> dict[str, Any]:
    filled = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            filled[name] = cell.cell_contents
        except ValueError:
            continue
    return filled


def builtins_of(function: Any) -> dict[str, Any]:
    # mypy's cache drops this attribute from the type of functions.
    built_in: dict[str, Any] = function.__builtins__
    return built_in


def annotations_of(definition: Any) -> Any:
    """Returns a class's or a function's annotations, or None if they cannot be evaluated.

    From Python 3.14 they are evaluated at the first reading, and may name what exists for type checkers alone.
    """
    try:
        return definition.__annotations__
    except Exception:
        return None


def without_dynamo_patch(value: Any) -> Any:
    """Dynamo wraps a few of torch's own functions when it starts. A warm process has them bare."""
    while type(value) is types.FunctionType:
        home = value.__globals__.get("__name__")
        if home == dynamo_if_loaded.MUTATION_GUARD:
            inner = next(iter(cells(value).values()), None)
        elif home == dynamo_if_loaded.EVALUATION:
            inner = value.__dict__.get("_torchdynamo_orig_callable")
        else:
            break
        if not (is_torch_function(inner) or isinstance(inner, NATIVE_CALLABLES)):
            break
        value = inner
    return value


def _readable(value: Any) -> str:
    # The sign of a NaN shows in copysign and signbit, but not in repr.
    if type(value) is float and value != value and math.copysign(1, value) < 0:
        return "-nan"
    try:
        return repr(value)
    except ValueError:  # Python limits the number of decimal digits that it prints.
        return f"#{of_inputs((value.start, value.stop, value.step) if type(value) is range else value)}"


def literal(value: Any) -> str | None:
    """The fingerprint of an immutable plain value, or None. Numbers stay readable; text may be a secret."""
    kind = type(value)
    if kind in _READABLE:
        return _readable(value)
    if kind is str or kind is bytes:
        return f"#{of_inputs(value)}"
    if kind is slice:
        return literal(("slice", value.start, value.stop, value.step))
    if kind is tuple or kind is torch.Size or kind is frozenset:
        items = [text for text in map(literal, value) if text is not None]
        if len(items) < len(value):
            return None
        text = f"{'' if kind is tuple else kind.__name__}({', '.join(sorted(items) if kind is frozenset else items)})"
        # A device's index stays readable, since an entry that has seen one cannot move to another GPU.
        return text if (len(text) <= 60 and "#" not in text) or "index=" in text else f"#{of_inputs(text)}"
    if kind.__module__ == "numpy" and isinstance(value, sys.modules["numpy"].number | sys.modules["numpy"].bool_):
        return f"{kind.__name__}({value.item()!r})"
    return None


def wrapped_functions(value: Any) -> list[Any] | None:
    """The functions behind a descriptor or a standard wrapper, or None if ``value`` is neither."""
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget, value.fset, value.fdel]
    if isinstance(value, functools.cached_property):
        return [value.func]
    if isinstance(value, functools._lru_cache_wrapper):
        return [value.__wrapped__]
    return None


def by_name(value: Any) -> str | None:
    """The fingerprint of an object that its name says all about, or None."""
    kind = type(value)
    if isinstance(value, types.ModuleType):
        return f"module {module_name(vars(value).get('__name__'))}"
    if isinstance(value, torch._ops.OperatorBase | torch._ops.OpOverloadPacket):
        return f"operator {value}"
    if isinstance(value, torch.library.CustomOpDef):
        return f"operator {value._qualname}"
    if isinstance(value, logging.Logger):
        return f"logger {module_name(value.name)}"
    if isinstance(value, re.Pattern):
        return f"#{of_inputs('pattern', value.pattern, value.flags)}"
    if isinstance(value, dataclasses.Field) or kind.__name__ == "ContextVar":
        return f"{kind.__name__} {value.name}"
    if kind.__module__ in ("typing", "numpy.dtypes") or kind in (types.GenericAlias, types.UnionType):
        return repr(value)
    if kind.__module__ == "numpy" and callable(value):
        return f"numpy.{value.__name__}"
    if kind is object:
        return "a sentinel"
    return None


class Fingerprinter:
    """Fingerprints objects as they are now. It remembers them, so use one for a single moment only."""

    def __init__(self) -> None:
        self.parts: dict[str, Parts] = {}
        self.objects: dict[str, Any] = {}
        self.covered: list[types.CodeType] = []
        # For each fingerprint of untraced code, the code whose globals and cells it covers too.
        self.walked: dict[str, list[types.CodeType]] = {}
        # For each of torch's or Python's classes that untraced code reaches, the program's functions in it.
        self.patched: dict[type, dict[str, Any]] = {}
        self._known: dict[tuple[str, int], tuple[Any, str]] = {}
        self._depth = 0

    def of(self, value: Any) -> str:
        if (text := literal(value)) is not None:
            return text
        return self.once("of", value, self._describe)

    def function(self, function: Any) -> str:
        """A traced function. Dynamo guards on the cells and globals that it read, so those are left out."""
        function = without_dynamo_patch(function)
        if type(function) is not types.FunctionType:
            return self.of(function)
        return self.once("function", function, lambda it: self.composite(it, self._function_parts(it)))

    def for_triton(self, value: Any, label: str) -> str:
        """Returns the fingerprint of a Triton kernel, or of constants that are given to one."""
        reader = triton_kernels.Reader(literal)
        reader.add(label, value)
        return self.composite(value, reader.parts, label)

    def composite(self, value: Any, parts: dict[str, str], label: str = "") -> str:
        label = label or name_of(value)
        fingerprint = f"#{of_inputs(label, sorted(parts.items()))}"
        self.parts[fingerprint] = Parts(label, parts)
        self.objects[fingerprint] = value
        return fingerprint

    def once(self, aspect: str, value: Any, describe: Any) -> str:
        key = (aspect, id(value))
        if key not in self._known:
            if self._depth >= _MAX_DEPTH:
                raise NotReplayable(f"{name_of(value)} is nested too deeply to be identified")
            # What a cycle sees while the object is still being described.
            self._known[key] = (value, f"cycle {name_of(value)}")
            self._depth += 1
            try:
                self._known[key] = (value, describe(value))
            except NotReplayable:
                del self._known[key]
                raise
            finally:
                self._depth -= 1
        return self._known[key][1]

    def _describe(self, value: Any) -> str:
        value = without_dynamo_patch(value)
        kind = type(value)
        if kind is types.FunctionType and "_is_torch_compile" in value.__dict__ and is_wrapper(value):
            return self.composite(
                value, {"compiled": self._member(value.__dict__["_torchdynamo_orig_callable"])}, "wrapper"
            )
        if kind is types.FunctionType:
            closure = {f"cell {name}": self._member(held) for name, held in cells(value).items()}
            return self.composite(value, self._function_parts(value) | closure)
        if kind is types.CodeType:
            self.covered.append(value)
            return self.composite(value, {"code": code_digest(value)}, code_name(value))
        if isinstance(value, type):
            bases = {name_of(base): self.once("members", base, self._members) for base in value.__mro__}
            metaclass = name_of(type(value)) if type(value) in (type, abc.ABCMeta) else self.of(type(value))
            # Error messages hold this name, which can be set apart from the qualified one.
            is_renamed = value.__qualname__.rpartition(".")[2] != value.__name__
            renamed = {f"{name_of(value)}.__name__": value.__name__} if is_renamed else {}
            return self.composite(value, bases | renamed | {"bases": of_inputs(list(bases)), "metaclass": metaclass})
        if isinstance(value, NATIVE_CALLABLES):
            return self._native(value)
        if (name := by_name(value)) is not None:
            return name
        if triton_kernels.is_kernel(value):
            return self.for_triton(value, name_of(triton_kernels.function_of(value).fn))
        if isinstance(value, torch.Tensor):
            # A tensor that is itself guarded is a graph input. One inside an object may have been read as a constant.
            if self._depth > 1:
                raise NotReplayable("an object that Dynamo knows by identity holds a tensor")
            device = device_name(value.device)
            layout = f"{value.dtype} {list(value.shape)} {value.stride()} {device} {value.requires_grad}"
            return self.composite(value, {"type": self.of(kind), "layout": layout})
        if kind in (tuple, list, type({}.keys())):
            return self.composite(value, {str(index): self.of(item) for index, item in enumerate(value)})
        if kind in (set, frozenset):
            return f"#{of_inputs(kind.__name__, sorted(map(self.of, value)))}"
        if kind in (dict, collections.OrderedDict, collections.defaultdict, types.MappingProxyType):
            return self.composite(value, {"items": self.of(list(value.items()))})
        return self.composite(value, {"type": self.of(kind)} | self._state(value))

    def _state(self, value: Any) -> dict[str, str]:
        if isinstance(value, enum.Enum):
            return {"name": str(value.name), "value": self.of(value.value)}
        if isinstance(value, torch.optim.Optimizer | torch.nn.Module) and self._depth == 1:
            return {}  # Dynamo guards on each part of it that it reads.
        if dtensor.is_mesh(value):
            return {name: self.of(held) for name, held in dtensor.description(value).items()}
        if dtensor.is_placement(value):
            # Its dimension or reduction is kept in C++, and shows only in its text.
            return {"text": repr(value), "attributes": self.of(getattr(value, "__dict__", {}))}
        if isinstance(value, tuple) and hasattr(type(value), "_fields"):
            return {
                "items": self.of(tuple(tuple.__iter__(value))),
                "attributes": self.of(getattr(value, "__dict__", {})),
            }
        if isinstance(value, types.MethodType):
            return {"function": self.of(value.__func__), "self": self.of(value.__self__)}
        if isinstance(value, functools.partial):
            return {"call": self.of((value.func, value.args, value.keywords))}
        if (inner := wrapped_functions(value)) is not None:
            return {"functions": self.of(inner)}
        if hasattr(type(value), "__members__") and hasattr(value, "__int__"):
            return {"value": repr(int(value))}  # An enum bound from C++.
        return {name: self.of(held) for name, held in instance_state(value).items()}

    def _native(self, value: Any) -> str:
        owner = getattr(value, "__self__", None)
        name = f"{getattr(value, '__module__', None) or 'built-in'} {value.__qualname__}"
        if owner is None or isinstance(owner, types.ModuleType | type) or _is_binding_record(owner):
            return name
        return f"{name} of {self._member(owner)}"

    def _function_parts(self, function: types.FunctionType) -> dict[str, str]:
        self.covered.append(function.__code__)
        parts = {"code": code_in_scope(function.__code__, function.__globals__)}
        parts["defaults"] = self._defaults(function)
        if (built_in := builtins_of(function)) and built_in is not vars(builtins):
            parts["built-ins"] = "its own"
        for name, flag in function.__dict__.items():
            if flag is True and name.startswith(("_dynamo", "_torchdynamo")):
                parts[name] = "True"
        return parts

    def _defaults(self, function: types.FunctionType) -> str:
        defaults = function.__defaults__ or ()
        if function.__kwdefaults__:
            defaults += tuple(item for pair in sorted(function.__kwdefaults__.items()) for item in pair)
        return (
            " ".join([_readable(it) if type(it) in _READABLE else self._member(it) for it in defaults])
            if defaults
            else ""
        )

    def _members(self, owner: type) -> str:
        if owner.__flags__ & IMMUTABLE_TYPE:
            return name_of(owner)
        members = {name: self._member(held) for name, held in vars(owner).items() if name not in _INERT_MEMBERS}
        return self.composite(owner, members, f"class {name_of(owner)}")

    def _member(self, value: Any) -> str:
        """Something that a class or function holds. Code and constants count; Dynamo guards on state that it reads."""
        if type(value) is types.FunctionType and value.__closure__ is not None:
            value = without_dynamo_patch(value)
        if type(value) is types.FunctionType and value.__closure__ is None and not value.__dict__:
            # A model's classes hold a thousand of these, so they are spared a table of parts each.
            self.covered.append(value.__code__)
            home, code = (
                module_name(value.__globals__.get("__name__")),
                code_in_scope(value.__code__, value.__globals__),
            )
            self.objects[fingerprint := f"#{code} {home} {self._defaults(value)}"] = value
            return fingerprint
        if type(value) is types.FunctionType or isinstance(value, NATIVE_CALLABLES):
            return self.of(value)
        if (text := literal(value)) is not None:
            return text
        if (inner := wrapped_functions(value)) is not None:
            return self.composite(value, {str(i): self._member(each) for i, each in enumerate(inner)}, "descriptor")
        if isinstance(value, enum.Enum):
            return f"{name_of(type(value))}.{value.name} {self._member(value.value)}"
        return name_of(value if isinstance(value, type) else type(value))


def is_wrapper(function: types.FunctionType) -> bool:
    """Returns True for a compiled or disabled function, and False for one that functools.wraps gave the same marks."""
    return function.__dict__.get("_torchdynamo_wrapper_id") == id(function)


def _is_binding_record(owner: object) -> bool:
    return type(owner).__name__ == "PyCapsule" or type(owner).__module__ == "pybind11_builtins"


def is_native_class(kind: type) -> bool:
    """Returns True if the class or a base other than ``object`` is written in C, and so can hide state."""
    return any(base.__flags__ & IMMUTABLE_TYPE or "pybind11" in base.__module__ for base in kind.__mro__[:-1])


def instance_state(value: Any) -> dict[str, Any]:
    """All the state of an object, if all of it is in plain attributes."""
    kind = type(value)
    if kind is not types.SimpleNamespace and (
        is_native_class(kind)
        or any(vars(base).get("__slots__") for base in kind.__mro__)
        or not hasattr(value, "__dict__")
    ):
        raise NotReplayable(f"an object of type {name_of(type(value))} cannot be identified in another process")
    return dict(vars(value))
