"""The parts of Inductor that loading and graph analysis use. Each function imports what it needs when it is called."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from preheat.compat import evaluator
from preheat.compat.dynamo_if_loaded import GRAPH_TREES


def _imported(name: str) -> Any:
    with evaluator.frames_unwatched():
        # Dynamo first: two threads that enter torch's import cycles at different modules get half a module.
        importlib.import_module("torch._dynamo")
        return importlib.import_module(name)


def define_operators() -> None:
    """Defines the few operators that exist only once Inductor has been imported."""
    _imported("torch._inductor.compile_fx")


def freezes_weights() -> bool:
    """Returns whether a trace that began now would take the weights for constants."""
    return bool(_imported("torch._dynamo.utils").is_parameter_freezing())


def tunes_products() -> bool:
    """Returns whether Inductor's settings have it choose or pack the kernels of matrix products."""
    config = _imported("torch._inductor.config")
    return bool(config.freezing or config.max_autotune or config.max_autotune_gemm)


def kernel_cache_class() -> Any:
    return _imported("torch._inductor.codecache").CppPythonBindingsCodeCache


def cache_folder() -> Path:
    return Path(_imported("torch._inductor.runtime.cache_dir_utils").cache_dir())


def triton_folder() -> Path:
    """Returns Triton's cache folder, and fixes it for this process as Inductor's first kernel would."""
    gpu = importlib.import_module("torch").cuda.current_device()
    default = _imported("torch._inductor.runtime.cache_dir_utils").triton_cache_dir(gpu)
    return Path(os.environ.setdefault("TRITON_CACHE_DIR", default))


def settings(values: Mapping[str, Any]) -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which Inductor's settings have these values."""
    patched: contextlib.AbstractContextManager[Any] = _imported("torch._inductor.config").patch(dict(values))
    return patched


def cudagraphify(call: Any, input_names: Sequence[str], **arguments: Any) -> Any:
    """Returns ``call``, made to be recorded as a CUDA graph and replayed."""
    describe = _imported("torch._inductor.cudagraph_utils").PlaceholderInfo
    inputs = [describe(name, None, [], None) for name in input_names]
    return _imported("torch._inductor.compile_fx").cudagraphify(call, placeholders=inputs, **arguments)


def announce_backward(gpu: int) -> None:
    """Tells the graph trees that a backward has begun, so that they stop keeping its forward's memory for it."""
    trees = sys.modules.get(GRAPH_TREES)
    if trees and (manager := trees.get_manager(gpu, create_if_none_exists=False)) is not None:
        manager.set_to_running_backward()


def autotuners() -> list[Any]:
    """Returns the Triton autotuners of all the modules that Inductor has loaded."""
    modules = _imported("torch._inductor.codecache").PyCodeCache.modules
    return [it for module in modules for it in vars(module).values() if hasattr(type(it), "autotune_to_one_config")]


def compile_lock() -> contextlib.AbstractContextManager[Any]:
    lock: contextlib.AbstractContextManager[Any] = _imported("torch._dynamo.convert_frame").compile_lock
    return lock


def deserialise(pickled: bytes) -> Any:
    """Returns the function that torch's own loader makes of a serialised graph."""
    bundled = _imported("torch._dynamo.aot_compile_types").BundledAOTAutogradSerializableCallable
    return bundled.deserialize_compile_artifacts(pickled)


def needs_realized_inputs(target: Any) -> bool:
    return target in _imported("torch._inductor.lowering").needs_realized_inputs


def falls_back_on(operator: Any) -> bool:
    """Returns whether Inductor calls an operator as it is, having no way to lower or decompose it."""
    lowering, decompositions = _imported("torch._inductor.lowering"), _imported("torch._inductor.decomposition")
    is_known = operator in lowering.lowerings or operator in decompositions.decompositions
    return operator in lowering.fallbacks or not (is_known or operator._can_decompose())


def declared_result(lowering: Any, args: Sequence[Any], kwargs: Mapping[str, Any], default: Any) -> Any:
    """Returns a lowering's fake result. Only later versions let it declare one, by a function or as an input."""
    if (function := getattr(lowering, "_inductor_lowering_output_metadata_fn", None)) is not None:
        return function(*args, **kwargs)
    if (place := getattr(lowering, "_inductor_lowering_output_metadata_is_input", None)) is not None:
        return args[place] if isinstance(place, int) else kwargs[place]
    return default


def indexing_by_tensors() -> contextlib.AbstractContextManager[Any]:
    """Returns flex attention's mode, in which ``table[q, k]`` is a lookup by tensors and not by their values."""
    module = _imported("torch._dynamo._trace_wrapped_higher_order_op")
    mode: contextlib.AbstractContextManager[Any] = module.TransformGetItemToIndex()
    return mode


def constant_source(name: str) -> Any:
    """Returns a source for a tensor that is in a graph, but in no frame."""
    return _imported("torch._dynamo.source").ConstantSource(name)


def keep_with_variant(values: list[Any]) -> None:
    """Keeps a list's items alive for as long as Dynamo keeps the graph that it is tracing, if it is tracing one."""
    if tracer := getattr(_imported("torch._dynamo.symbolic_convert").tls, "current_tx", None):
        tracer.output.cleanups.append(values.clear)


# On later versions a generated module imports a check from Inductor, which takes seconds to load. This stands in.
STAND_INS = {
    "from torch._inductor.runtime.runtime_utils import assert_tensor_metadata": """
def assert_tensor_metadata(result, sizes, strides, dtype, operator=None):
    if result is not None:
        torch._C._dynamo.guards.assert_size_stride(result, sizes, strides, operator)
        if result.dtype is not dtype:
            raise RuntimeError(f"{operator} returned {result.dtype}, but its fake kernel says {dtype}")
"""
}
