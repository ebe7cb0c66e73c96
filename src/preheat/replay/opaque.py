"""Fingerprints code that runs at compile time without Dynamo watching.

An ``allow_in_graph`` function, a custom operator's backward or a custom pass leaves no guards, so everything that
it can reach counts: its code, cells and globals, and theirs in turn. What cannot be pinned down is refused.
"""

from __future__ import annotations

import dis
import enum
import functools
import importlib.util
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from preheat.errors import NotReplayable
from preheat.replay import compat
from preheat.replay.fingerprint import (
    Fingerprinter,
    by_name,
    cells,
    instance_state,
    is_torch_name,
    literal,
    name_of,
    nested_code,
    without_dynamo_patch,
    wrapped_functions,
)

# Standard modules whose results depend on their arguments alone.
_PURE_MODULES = frozenset(
    {"abc", "bisect", "builtins", "cmath", "collections", "contextlib", "copy", "dataclasses", "enum", "fractions"}
    | {"functools", "hashlib", "heapq", "inspect", "itertools", "logging", "math", "numbers", "operator", "re"}
    | {"string", "types", "typing", "warnings", "__future__"}
)
_IMPURE_BUILTINS = frozenset({"open", "input", "eval", "exec", "globals", "__import__"})
_TORCH_NAMESPACES = frozenset(
    {"aten", "prim", "prims", "inductor", "rngprims", "debugprims", "profiler", "streams", "mkl", "mkldnn", "onednn"}
    | {"quantized", "_quantized", "quantized_decomposed", "c10d", "c10d_functional", "_c10d_functional", "fsdp"}
    | {"_c10d_functional_autograd", "_dtensor", "symm_mem", "flex_lib", "export"}
)
# What opaque code can ask torch about the machine, beyond the state that every entry records.
_MACHINE: dict[str, Callable[[], object]] = {
    **dict.fromkeys(("get_rank", "get_world_size", "is_initialized", "get_backend"), lambda: _process_group()),
    **dict.fromkeys(
        ("is_available", "device_count", "get_device_capability", "get_device_properties"), lambda: _gpus()
    ),
    "current_device": lambda: torch.cuda.is_initialized() and torch.cuda.current_device(),
    "initial_seed": torch.initial_seed,
    "get_num_threads": torch.get_num_threads,
}
_MAX_OBJECTS = 5000


def _process_group() -> object:
    group = torch.distributed
    return (
        group.is_available()
        and group.is_initialized()
        and (group.get_rank(), group.get_world_size(), group.get_backend())
    )


def _gpus() -> object:
    return torch.cuda.device_count(), compat.gpu()


def _is_library(module: object) -> bool:
    """True for code that the target already identifies."""
    package = str(module).partition(".")[0]
    if is_torch_name(package) or package == "preheat" or package.lstrip("_") in _PURE_MODULES | {"future__"}:
        return True
    if package in sys.stdlib_module_names:
        raise NotReplayable(f"it uses the module {package}, whose results can differ between runs")
    return False


class _Reach:
    def __init__(self, prints: Fingerprinter) -> None:
        self.prints = prints
        self.found: dict[str, str] = {}
        self.labels: dict[int, tuple[Any, str]] = {}
        self.modules: list[types.ModuleType] = []
        self.names: set[str] = set()
        self.operators: set[str] = set()

    def walk(self, label: str, root: Any) -> dict[str, str]:
        self.visit(label, root)
        # A module can be handed from one function to another, so any name in any of them may be read from it.
        before = -1
        while before != len(self.found):
            before = len(self.found)
            for module in list(self.modules):
                for name in sorted(self.names & vars(module).keys()):
                    self.visit_global(vars(module), name)
        self.found |= {f"torch's {name}": repr(ask()) for name, ask in _MACHINE.items() if name in self.names}
        if "ops" in self.names:
            self.operators.update(
                name for name in custom_operators() if set(name.split(".")[0].split("::")) <= self.names
            )
        self.found |= {f"operator {name}": operator(self.prints, name) for name in sorted(self.operators)}
        return self.found

    def visit_global(self, scope: dict[str, Any], name: str) -> None:
        label = f"{scope.get('__name__')}.{name}".replace("__mp_main__", "__main__")
        if label not in self.found:
            self.visit(label, scope[name])

    def visit(self, label: str, value: Any) -> None:
        if len(self.found) > _MAX_OBJECTS:
            raise NotReplayable(f"it can reach more than {_MAX_OBJECTS} objects")
        value = without_dynamo_patch(value)
        if (text := literal(value)) is not None:
            self.found[label] = text
        elif id(value) in self.labels:
            self.found.setdefault(label, f"as {self.labels[id(value)][1]}")
        else:
            self.labels[id(value)] = (value, label)
            self.found[label] = ""
            self.found[label] = self.describe(label, value)

    def visit_all(self, label: str, members: dict[str, Any]) -> None:
        for name, member in members.items():
            self.visit(f"{label}.{name}", member)

    def describe(self, label: str, value: Any) -> str:
        if isinstance(value, types.FunctionType):
            return self.describe_function(label, value)
        if isinstance(value, types.ModuleType):
            if not _is_library(value.__name__):
                self.modules.append(value)
            return f"{by_name(value)} {vars(value).get('__version__', '')}"
        if isinstance(value, torch.Tensor):
            raise NotReplayable(f"it reads the tensor {label}, which would be stored as a constant")
        if isinstance(value, type):
            for base in value.__mro__:
                if not _is_library(base.__module__):
                    self.visit_all(name_of(base), {n: m for n, m in vars(base).items() if _is_behaviour(n, m)})
            return self.prints.of(value)
        if isinstance(value, types.BuiltinFunctionType):
            if not isinstance(value.__self__, types.ModuleType | None) and not is_torch_name(value.__module__):
                self.visit(f"{label}.__self__", value.__self__)
            else:
                _is_library(value.__module__)
            return self.prints.of(value)
        self.operators.update(operator_names(value))
        if isinstance(value, enum.Enum):
            self.visit_all(label, {name: held for name, held in vars(value).items() if not name.startswith("_")})
        if by_name(value) is not None or isinstance(value, enum.Enum) or hasattr(value, "__objclass__"):
            return self.prints.of(value)
        if isinstance(value, set | frozenset):
            members = {str(index): item for index, item in enumerate(sorted(value, key=self.prints.of))}
        else:
            members = _contents(value)
        if isinstance(value, dict | list | tuple | set | frozenset):
            members |= getattr(value, "__dict__", {}) | {"default_factory": getattr(value, "default_factory", None)}
        self.visit_all(label, members | {"__class__": type(value)})
        return name_of(type(value))

    def describe_function(self, label: str, function: types.FunctionType) -> str:
        defaults = {"__defaults__": function.__defaults__, "__kwdefaults__": function.__kwdefaults__}
        if _is_library(function.__globals__.get("__name__")):
            self.names.add(function.__name__)
            # A library's decorator may hold the user's function.
            self.visit_all(label, {name: held for name, held in cells(function).items() if _is_code(held)})
            return self.prints.of(function)
        attributes = {name: held for name, held in vars(function).items() if not name.startswith("__")}
        self.visit_all(label, defaults | cells(function) | attributes)
        for code in nested_code(function.__code__):
            self.names.update(code.co_names, (text for text in code.co_consts if isinstance(text, str)))
            constants: list[Any] = []
            for step in dis.get_instructions(code):
                if step.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
                    constants.append(step.argval)
                elif step.opname == "IMPORT_NAME":
                    level, package = constants[-2], function.__globals__.get("__package__")
                    self.visit_import(importlib.util.resolve_name("." * level + step.argval, package))
                elif step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                    if step.argval in function.__globals__:
                        self.visit_global(function.__globals__, step.argval)
                    elif step.argval in _IMPURE_BUILTINS:
                        raise NotReplayable(f"{name_of(function)} calls {step.argval}()")
        return self.prints.function(function)

    def visit_import(self, name: str) -> None:
        if not _is_library(name):
            if name not in sys.modules:
                raise NotReplayable(f"it imports {name} as it runs")
            self.visit(f"module {name}", sys.modules[name])


def _is_code(value: Any) -> bool:
    return isinstance(value, types.FunctionType | types.MethodType | functools.partial) or (
        callable(value) and not is_torch_name(type(value).__module__) and by_name(value) is None
    )


def _is_behaviour(name: str, member: Any) -> bool:
    is_code = isinstance(member, types.FunctionType) or wrapped_functions(member) is not None
    return is_code or not (name.startswith("__") or name in ("_abc_impl", "_backward_cls"))


def _contents(value: Any) -> dict[str, Any]:
    if isinstance(value, tuple | list):
        return {str(index): item for index, item in enumerate(value)}
    if isinstance(value, dict):
        return {f"{part} {i}": it for i, pair in enumerate(value.items()) for part, it in zip("kv", pair, strict=True)}
    if isinstance(value, types.MethodType):
        return {"__func__": value.__func__, "__self__": value.__self__}
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if (inner := wrapped_functions(value)) is not None:
        return {str(index): function for index, function in enumerate(inner)}
    return instance_state(value)


def opaque(prints: Fingerprinter, value: Any, label: str = "") -> str:
    if (text := literal(value)) is not None:
        return text
    label = label or name_of(value)
    try:
        return prints.composite(value, _Reach(prints).walk(label, value), f"what {label} reads")
    except NotReplayable as error:
        raise NotReplayable(f"{label} runs outside Dynamo's sight, and {error}") from None


def custom_operators() -> list[str]:
    return [name for name in torch._C._dispatch_get_all_op_names() if name.partition("::")[0] not in _TORCH_NAMESPACES]


def operator_names(value: Any) -> list[str]:
    """The overloads that ``value`` stands for, if it is a custom operator."""
    if isinstance(value, torch.library.CustomOpDef):
        value = value._opoverload
    if isinstance(value, torch._ops.OpOverloadPacket):
        return [name for overload in value.overloads() for name in operator_names(getattr(value, overload))]
    return (
        [value.name()] if isinstance(value, torch._ops.OpOverload) and value.namespace not in _TORCH_NAMESPACES else []
    )


def operator(prints: Fingerprinter, name: str) -> str:
    """All that compilation asks of the custom operator ``namespace::name.overload``. Its kernel is called live."""
    return prints.once("operator", sys.intern(name), functools.partial(_operator, prints))


def _operator(prints: Fingerprinter, name: str) -> str:
    packet, _, overload = name.partition(".")
    namespace, _, short = packet.partition("::")
    op = getattr(getattr(getattr(torch.ops, namespace), short), overload or "default")
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    registered = torch._library.simple_registry.singleton.find(op.name())
    definition = torch._library.custom_ops.OPDEFS.get(packet)
    if definition is None and any(map(has_kernel, ("CompositeImplicitAutograd", "AutocastCPU", "AutocastCUDA"))):
        raise NotReplayable(f"the operator {packet} is traced through a kernel that cannot be read back")
    parts = {"schema": str(op._schema), "tags": str(sorted(map(str, op.tags)))}
    if definition is not None:
        hooks = {"fake": "_abstract_fn", "backward": "_backward_fn", "setup_context": "_setup_context_fn"}
        hooks |= {"vmap": "_vmap_fn", "torch_dispatch": "_torch_dispatch_fns", "autocast": "_autocast_dtype"}
        functions = {role: getattr(definition, attribute, None) or None for role, attribute in hooks.items()}
    elif registered.fake_impl.kernel is None:
        raise NotReplayable(f"the operator {packet} has no fake registered from Python")
    else:
        functions = {"fake": registered.fake_impl.kernel.func}
        if torch.is_grad_enabled() and any(map(has_kernel, ("Autograd", "AutogradCPU", "AutogradCUDA"))):
            raise NotReplayable(f"the backward of {packet} cannot be read back; define it with torch.library.custom_op")
    functions |= {f"{key} kernel": kernel for key, kernel in op.py_kernels.items()}
    functions["effect"] = str(getattr(getattr(registered, "effect", None), "effect", None))
    parts |= {role: opaque(prints, function, f"the {role} of {packet}") for role, function in functions.items()}
    return prints.composite(op, parts, f"the operator {packet}")
