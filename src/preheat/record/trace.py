"""Watches Dynamo trace one frame, and keeps what it would otherwise throw away."""

from __future__ import annotations

import contextlib
import importlib.metadata
import importlib.util
import os
import types
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._dynamo import symbolic_convert
from torch._dynamo.guards import CheckFunctionManager, convert_to_concrete_values
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.symbolic_convert import is_stdlib
from torch._dynamo.variables import BuiltinVariable, UserDefinedObjectVariable, functions, optimizer
from torch._dynamo.variables import torch as torch_variables

from preheat.record import absences
from preheat.record.guards import Sizes
from preheat.replay.compat import Frame
from preheat.replay.fingerprint import literal
from preheat.replay.torch_loader import replaced

# Folded while tracing, but guarded with the rest of the global state, or a function of tensors that are guarded.
_GUARDED_ELSEWHERE = ("autocast", "get_default_dtype", "is_complex", "is_floating_point", "_assert", "stack_depth")


@dataclass
class Attempt:
    """One pass of Dynamo over the frame. It starts again, for one, when it meets a graph break."""

    guards: list[Any]
    ordered: list[Any]
    traced: list[types.CodeType]
    imports: dict[str, str]
    installed: dict[str, Any]
    relations: list[Any] = field(default_factory=list)
    sizes: dict[Any, Sizes] = field(default_factory=dict)
    random_calls: list[Any] = field(default_factory=list)


@dataclass
class ConstantCall:
    """A call whose result Dynamo took as a constant. ``then`` is applied to the result, as source."""

    function: Any
    args: list[Any]
    kwargs: dict[str, Any]
    then: str = ""
    results: list[Any] = field(default_factory=list)


@dataclass
class Trace:
    attempts: dict[Any, Attempt] = field(default_factory=dict)
    final: Attempt | None = None
    # Questions whose answers Dynamo relied on without a guard: a source, and a path template to apply to it.
    questions: dict[tuple[Any, str], None] = field(default_factory=dict)
    constants: list[ConstantCall] = field(default_factory=list)
    refusal: str = ""
    # Calls that created an optimizer's state: optimizer, arguments.
    optimizer_setup: list[tuple[Any, list[Any], dict[str, Any]]] = field(default_factory=list)


def _attempt(output: Any) -> Attempt:
    scope = output.global_scope
    return Attempt(
        guards=list(output.guards),
        ordered=list(output.guard_on_key_order),
        traced=list(output.traced_code),
        imports=dict(output.import_sources),
        installed={name: scope[name] for name in output.installed_globals if name in scope},
    )


def _arguments(args: Any, kwargs: Any) -> tuple[list[Any], dict[str, Any]]:
    """Traced arguments as plain values. One that is not plain stays as it is, and cannot be stored."""

    def plain(traced: Any) -> Any:
        return traced.as_python_constant() if traced.is_python_constant() else traced

    return [plain(each) for each in args], {name: plain(each) for name, each in kwargs.items()}


def _asks_about_the_machine(function: Any) -> bool:
    module, name = str(getattr(function, "__module__", "")), getattr(function, "__name__", "")
    if module.startswith("torch.distributed"):
        return True
    folded = (*torch_variables.constant_fold_functions, *torch_variables.constant_fold_functions_need_guards)
    return (
        any(function is each for each in folded) and module != "math" and not any(w in name for w in _GUARDED_ELSEWHERE)
    )


@contextlib.contextmanager
def watching(frame: Frame) -> Iterator[Trace]:
    trace = Trace()
    finish_attempt = OutputGraph.call_cleanup_hooks
    build_guards = CheckFunctionManager.__init__
    take_as_constant = functions.invoke_and_store_as_constant
    call_torch = torch_variables.TorchInGraphFunctionVariable.call_function
    call_skipped = functions.SkipFunctionVariable.call_function
    call_builtin = BuiltinVariable.call_function
    optimizer_arguments = optimizer.OptimizerVariable.get_python_args

    def finishing_attempt(output: Any) -> None:
        if output.traced_code[0] is frame.f_code:
            trace.attempts[id(output.traced_code)] = _attempt(output)
            keep_alive.append(output.traced_code)
        finish_attempt(output)

    def building_guards(self: Any, code: Any, output: Any, *args: Any, **kwargs: Any) -> None:
        build_guards(self, code, output, *args, **kwargs)
        if code is frame.f_code:
            final = trace.final = _attempt(output)
            final.relations = list(output.aotautograd_guards)
            final.random_calls = list(output.random_calls)
            for source, layout in output.input_source_to_sizes_strides.items():
                sizes, strides = (tuple(convert_to_concrete_values(layout[part] or ())) for part in ("size", "stride"))
                final.sizes[source] = (sizes, strides)

    def taking_as_constant(tx: Any, function: Any, name: str, args: Any, kwargs: Any) -> Any:
        call = ConstantCall(function, *_arguments(args, kwargs))
        trace.constants.append(call)

        def noting_result(*args: Any, **kwargs: Any) -> Any:
            call.results.append(function(*args, **kwargs))
            return call.results[0]

        return take_as_constant(tx, noting_result, name, args, kwargs)

    def calling_skipped(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        result = call_skipped(self, tx, args, kwargs)
        if self.value is importlib.util.find_spec or self.value is importlib.metadata.version:
            then = " is None" if self.value is importlib.util.find_spec else ""
            trace.constants.append(ConstantCall(self.value, *_arguments(args, kwargs), then))
        return result

    def calling_builtin(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        result = call_builtin(self, tx, args, kwargs)
        if self.fn is hash and args[0].is_python_constant() and "#" in (literal(args[0].as_python_constant()) or ""):
            trace.refusal = "it takes the hash() of a string, which differs in each process"
        elif (self.fn is str or self.fn is repr) and args and isinstance(args[0].realize(), UserDefinedObjectVariable):
            asked(args[0].source, f"{self.fn.__name__}({{0}})")
        return result

    def calling_torch(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        result = call_torch(self, tx, args, kwargs)
        if _asks_about_the_machine(self.value) and not result.is_tensor() and result.is_python_constant():
            trace.constants.append(ConstantCall(self.value, *_arguments(args, kwargs)))
        return result

    def setting_up_optimizer(self: Any, *args: Any, **kwargs: Any) -> Any:
        plain, named = optimizer_arguments(self, *args, **kwargs)
        # Copied now, since the call fills the lists.
        trace.optimizer_setup.append((self.value, [[] if it == [] else it for it in plain], dict(named)))
        return plain, named

    def asked(source: Any, template: str) -> None:
        if source is not None:
            trace.questions[source, template] = None

    keep_alive: list[Any] = []
    with (
        absences.watching(asked),
        replaced(OutputGraph, "call_cleanup_hooks", finishing_attempt),
        replaced(CheckFunctionManager, "__init__", building_guards),
        replaced(functions, "invoke_and_store_as_constant", taking_as_constant),
        replaced(torch_variables.TorchInGraphFunctionVariable, "call_function", calling_torch),
        replaced(functions.SkipFunctionVariable, "call_function", calling_skipped),
        replaced(BuiltinVariable, "call_function", calling_builtin),
        replaced(optimizer.OptimizerVariable, "get_python_args", setting_up_optimizer),
        # Dynamo takes the standard library's globals as fixed, and os.getenv reads the environment through one.
        replaced(symbolic_convert, "is_stdlib", lambda module: module is not os and is_stdlib(module)),
        torch._dynamo.config.patch(skip_nnmodule_hook_guards=False, record_runtime_overhead=False),
    ):
        yield trace
