"""Where Dynamo and AOTAutograd differ between the tested versions of torch. Importing it imports both."""

from __future__ import annotations

import contextlib
import dataclasses
import dis
import inspect
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch._dynamo import output_graph, pgo, source
from torch._dynamo.bytecode_transformation import cleaned_instructions
from torch._dynamo.resume_execution import ContinueExecutionCache, ResumeFunctionMetadata
from torch._dynamo.variables import VariableTracker, builtin, dicts
from torch._dynamo.variables.optimizer import OptimizerVariable
from torch._inductor import config, cpp_builder
from torch._inductor.utils import sympy_product
from torch._inductor.virtualized import V
from torch.utils import _config_module

from preheat import process
from preheat.compat import patches, version
from preheat.compat.evaluator import Frame
from preheat.compat.version import RELEASE

GET_ATTRIBUTE = "var_getattr" if hasattr(VariableTracker, "var_getattr") else "tp_getattro_impl"
# The base classes of the trackers of all built-in functions, and of all sets.
BuiltinTracker = getattr(builtin, "BaseBuiltinVariable", None) or getattr(
    builtin, "TypeVariable", builtin.BuiltinVariable
)
SetTracker = patches.SET_ITEMS.owner
# What stands for a key in the tracker of a dict or a set.
KeyTracker = getattr(dicts, "HashableTracker", None) or dicts.ConstDictVariable._HashableTracker
# The functions that answer hash(), beside the built-in's own tracker.
HASHERS = [torch._dynamo.variables.object_protocol.generic_hash] if RELEASE >= (2, 13) else []
# Earlier versions put these around every graph. Where they do anything, the graph's metadata says so.
IDLE_WRAPPERS = ("FunctionalizedRngRuntimeWrapper.", "EffectTokensWrapper.") if RELEASE < (2, 13) else ()
# Whether Dynamo puts an optimizer's setting ``capturable`` back once it has made the state.
RESTORES_CAPTURABLE = hasattr(OptimizerVariable, "_safe_to_set_capturable")
# How Dynamo's reasons begin when it gives a frame up because the program's own code raises.
PROGRAM_RAISED = ("Observed exception", "Data-dependent assertion failed")
_REBUILT = ("code", "instructions", "block_target_offset_remap")


def back_end_arguments(mode: Any, options: Any, dynamic: Any, name: Any) -> tuple[Any, ...]:
    """Returns the arguments of torch.compile's own wrapper around Inductor."""
    return (mode, options, dynamic, name) if RELEASE >= (2, 12) else (mode, options, dynamic)


def optimize(back_end: Any, fullgraph: bool, dynamic: bool | None, recompile_limit: int | None) -> Any:
    limit = {} if recompile_limit is None else {"recompile_limit": recompile_limit}
    return torch._dynamo.optimize(backend=back_end, nopython=fullgraph, dynamic=dynamic, **limit)


def code_id(frame: Frame) -> Any:
    """Returns the key of Dynamo's record of a frame's sizes."""
    return pgo.CodeId.make(frame.f_code, frame.closure) if RELEASE >= (2, 12) else pgo.CodeId.make(frame.f_code)


def guard_subject(guard: Any) -> tuple[Any, Mapping[str, Any]]:
    """Returns the source that a guard is about, and its arguments. 2.11 puts HASATTR on the attribute itself."""
    subject, given = guard.originating_source, getattr(guard.create_fn, "keywords", {})
    if guard.create_fn_name() != "HASATTR" or "attr" in given:
        return subject, given
    subject = subject.base if isinstance(subject, source.NNModuleSource) else subject
    return subject.base, {"attr": "__code__" if isinstance(subject, source.CodeSource) else subject.member}


def keeps_parameters_static() -> bool:
    """Returns whether a trace takes the sizes of an ``nn.Parameter`` as they are, without reading its marks."""
    is_named = torch.compiler.config.dynamic_sources or torch.compiler.config.unbacked_sources
    return bool(torch._dynamo.config.force_parameter_static_shapes and not is_named)


def looked_up_key(method: types.FrameType) -> Any:
    """Returns the tracker of the key that a running method of a dict's tracker looks up, or None."""
    key: Any = method.f_locals.get("key")
    if type(key) is KeyTracker:
        return key.vt
    return method.f_locals.get("vt") if RELEASE < (2, 12) and method.f_code.co_name == "__contains__" else None


def autograd_parts(join: Any, args: Any, kwargs: Any) -> Any:
    """Returns what AOTAutograd joins a forward and a backward from. 2.11 passes the parts one by one."""
    return (
        args[0]
        if RELEASE >= (2, 12)
        else types.SimpleNamespace(**inspect.signature(join).bind(*args, **kwargs).arguments)
    )


def takes_gradient(output: Any) -> bool:
    return bool(output.requires_grad_for_backward if RELEASE >= (2, 12) else output.requires_grad)


@process.once
def add_missing_settings() -> None:
    """Gives Inductor the setting ``cpp.march`` where it lacks one, and always builds for the CPU that it runs on."""
    if "cpp.march" in config._config:
        return
    name = ["cpp.march"] if RELEASE >= (2, 12) else []
    setting = _config_module._ConfigEntry(_config_module._Config(default=None), *name)
    # A new table, since another thread may be going through the old one.
    vars(config)["_config"] = config._config | {"cpp.march": setting}
    plain = cpp_builder._get_optimization_cflags

    def flags(*args: Any, **kwargs: Any) -> tuple[list[str], list[str]]:
        compiling, linking = plain(*args, **kwargs)
        march = f"march={config.cpp.march or 'native'}"
        return [march if each == "march=native" else each for each in compiling], linking

    patches.COMPILER_FLAGS.install(flags)


def kernel_sizes_estimated() -> contextlib.AbstractContextManager[None]:
    """Has a C++ kernel weigh its work by the estimate that can be steered, as it does by itself from torch 2.12."""

    def size_hint(kernel: Any) -> Any:
        return V.graph.sizevars.optimization_hint(sympy_product(kernel.call_ranges), fallback=8192)

    return patches.KERNEL_SIZE.replaced(size_hint) if RELEASE < (2, 12) else contextlib.nullcontext()


def binary_operator(step: Any) -> str:
    """Returns the operator of one of Dynamo's instructions, such as "|", or "" if it is no binary operation."""
    return str(dis._nb_ops[step.arg][1]) if step.opname == "BINARY_OP" else ""  # type: ignore[attr-defined]


def is_resume_code(code: types.CodeType) -> bool:
    return code in ContinueExecutionCache.generated_code_metadata


def resume_metadata(code: types.CodeType) -> dict[str, bool | list[int]]:
    metadata = ContinueExecutionCache.generated_code_metadata[code]
    return {
        each.name: getattr(metadata, each.name) for each in dataclasses.fields(metadata) if each.name not in _REBUILT
    }


def restore_resume_metadata(code: types.CodeType, original: types.CodeType, stored: Mapping[str, Any]) -> None:
    if not is_resume_code(code):
        metadata = ResumeFunctionMetadata(original, cleaned_instructions(original), **stored)
        ContinueExecutionCache.generated_code_metadata[code] = metadata


@contextlib.contextmanager
def without_graph_caches(serialisable: bool) -> Iterator[None]:
    """Keeps torch's own caches of graphs out of a compile. Their keys lack much that decides what a graph computes.

    AOTAutograd can serialise a graph only if its cache is on, so then that cache is kept from reading and writing.
    """
    off = {"enable_remote_autograd_cache": False} | ({} if serialisable else {"enable_autograd_cache": False})
    with (
        torch._functorch.config.patch(off),
        torch._inductor.config.patch(fx_graph_cache=False, fx_graph_remote_cache=False),
        patches.READ_GRAPH_CACHE.replaced(staticmethod(lambda *args, **kwargs: None)),
        patches.WRITE_GRAPH_CACHE.replaced(staticmethod(lambda *args, **kwargs: None)),
    ):
        yield


def is_empty_graph(function: Any) -> bool:
    """Returns True for what later versions call in place of a graph with no calls and no outputs."""
    return function is getattr(output_graph, "noop_graph_call", None)


def is_null_popper(value: Any) -> bool:
    """Returns True for the function that does nothing, which rewritten code calls to take a NULL off its stack."""
    is_lambda = type(value) is types.FunctionType and value.__qualname__ == "PyCodegen.pop_null.<locals>.<lambda>"
    return is_lambda and value.__module__ == "torch._dynamo.codegen"


def saved_inputs(metadata: Any) -> list[int]:
    """Returns which saved tensors are the graph's own inputs. Earlier versions treat them like any other."""
    flags = getattr(metadata, "saved_tensor_is_graph_input", None) or ()
    return [position for position, is_input in enumerate(flags) if is_input]


@contextlib.contextmanager
def unset_settings_kept() -> Iterator[None]:
    """Unsets again each of ``torch.compiler``'s settings that the block has set to the value that it had anyway.

    Inductor's first compile patches one, and restores its value but not its being unset. A trace of a collective
    reads that difference, so its entry would fit only a process that has compiled.
    """
    settings, unset = torch.compiler.config, _config_module._UNSET_SENTINEL
    plain = {name: each for name, each in settings._config.items() if type(each.default) is bool and not each.alias}
    before = {name: getattr(settings, name) for name, each in plain.items() if version.override_of(each) is unset}
    try:
        yield
    finally:
        for name, value in before.items():
            if version.override_of(plain[name]) is value:
                version.set_override(plain[name], unset)
