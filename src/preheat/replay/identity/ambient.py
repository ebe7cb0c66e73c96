"""The state of the process that a compile depends on, apart from the frame: modes, settings and patches."""

from __future__ import annotations

import contextlib
import functools
import gc
import json
import os
import sys
import types
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.utils._device

from preheat.compat import dynamo_if_loaded, evaluator, imports, version
from preheat.process import SharedState
from preheat.replay.frames import leaves
from preheat.replay.identity import registries
from preheat.replay.identity.fingerprint import (
    Fingerprinter,
    cells,
    is_torch_name,
    literal,
    name_of,
    without_dynamo_patch,
    wrapped_functions,
)
from preheat.replay.identity.opaque import opaque
from preheat.replay.identity.origins import home_of, is_fixed

THREADS = "the number of threads"
DUAL_LEVEL = "the level of forward-mode differentiation"

CONFIG_MODULES = (
    "torch._dynamo.config",
    "torch._inductor.config",
    "torch._functorch.config",
    "torch.compiler.config",
    "torch.fx.experimental._config",
)
_VARIABLE_PREFIXES = ("TORCHINDUCTOR_", "TORCHDYNAMO_", "TORCH_DYNAMO_", "TORCH_COMPILE_", "TORCH_DYNAMIC_", "AOT_")
# Settings that say where files go, how many workers build them, or what is logged: never what is built.
_INCIDENTAL = (
    "cache_dir",
    "_cache",
    "compile_threads",
    "worker_",
    "verbose",
    "log_file",
    "debug_dir",
    "repro_",
    "job_id",
    "_pgo",
    "_redis_",
    "pgo_",
    "progress",
    "precompile_headers",
    "recompile_limit",
    "error_on_recompile",
)
_STILL_MATTERS = ("force_disable_caches", "cache_key_tag")
_PATCHABLE = ("torch", "torch.nn.functional", "torch.linalg", "torch.special", "torch.fft", "torch._C._nn", "math")
_INDUCTOR_TABLES = {
    "lowering": ("lowering", "lowerings"),
    "user lowering": ("lowering", "user_lowerings"),
    "decomposition": ("decomposition", "decompositions"),
    "device pass": ("codegen.common", "custom_backend_passes"),
    "code generator": ("codegen.common", "device_codegens"),
}
OVERRIDES = "the set of kernels registered over torch's operators"
_OPERATORS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket, torch.library.CustomOpDef)
_SCALAR_TYPES = {5: "float16", 6: "float32", 7: "float64", 15: "bfloat16"}


def _matters(name: str) -> bool:
    name = name.lower()
    return name.endswith(_STILL_MATTERS) or not any(word in name for word in _INCIDENTAL)


def _global_state() -> dict[str, str]:
    """What Dynamo's own guard on global state holds, whatever that is in this version."""
    state = json.loads(evaluator.guards.GlobalStateGuard().__getstate__())
    autocast = state.pop("autocast_state")
    active = [
        f"{_SCALAR_TYPES.get(dtype, dtype)} (device type {index})"
        for index, (dtype, enabled) in enumerate(zip(autocast["dtype"], autocast["enabled"], strict=True))
        if enabled
    ]
    default_dtype = state.pop("default_dtype")
    named = {
        THREADS: state.pop("num_threads"),
        "the default dtype": _SCALAR_TYPES.get(default_dtype, default_dtype),
        "autocast": ", ".join(active) or "off",
        "autocast's defaults": f"{autocast['dtype']} {autocast['cached_enabled']}",
    }
    return {name.replace("_", " "): str(value) for name, value in (state | named).items()}


def _ask_for_attention(gpu: int) -> None:
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), warnings.catch_warnings(action="ignore"):
        torch._fused_sdp_choice(*[torch.empty(1, 1, 0, 8, device=torch.device("cuda", gpu))] * 3)


def _settle_sdpa_order() -> None:
    """torch reorders the back ends of SDPA when it first chooses one on a GPU. A trace does so, and a hit does not."""
    # Dynamo starts CUDA for any compile, so only memory on a GPU shows that the program uses one.
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with contextlib.suppress(RuntimeError):  # No back end is enabled that takes such an input.
        if (used := next(filter(torch.cuda.memory_reserved, gpus), None)) is not None:
            _ask_for_attention(used)


def _back_ends() -> dict[str, str]:
    _settle_sdpa_order()
    c = torch._C
    sdpa = {
        "flash": c._get_flash_sdp_enabled(),
        "efficient": c._get_mem_efficient_sdp_enabled(),
        "math": c._get_math_sdp_enabled(),
        "cudnn": c._get_cudnn_sdp_enabled(),
        "overrideable": c._get_overrideable_sdp_enabled(),
    }
    pairs = [(backend, op) for backend in ("mkldnn", "cuda") for op in ("all", "matmul", "conv", "rnn")]
    state = {
        "inference mode": torch.is_inference_mode_enabled(),
        "anomaly detection": torch.is_anomaly_enabled(),
        "the default device": torch.utils._device.CURRENT_DEVICE,
        "the set of SDPA back ends": " ".join(name for name, enabled in sdpa.items() if enabled),
        "the order of SDPA back ends": c._get_sdp_priority_order(),
        "reduced precision in math SDPA": c._get_math_sdp_allow_fp16_bf16_reduction(),
        "float32 precision": " ".join(c._get_fp32_precision_getter(*pair) for pair in [("generic", "all"), *pairs]),
        "oneDNN (enabled, deterministic)": (c._get_mkldnn_enabled(), c._get_mkldnn_deterministic()),
        "cuDNN (enabled, deterministic)": (c._get_cudnn_enabled(), c._get_cudnn_deterministic()),
        "the filling of uninitialised memory": c._get_deterministic_fill_uninitialized_memory(),
        "einsum's strategy": torch.backends.opt_einsum.enabled and torch.backends.opt_einsum.strategy,
    }
    # Inductor then leaves CUDA graphs out. A build without CUDA lacks the function.
    if not getattr(c, "_cuda_cudaCachingAllocator_is_enabled", lambda: True)():
        state["CUDA's caching allocator"] = "off"
    return {name: str(value) for name, value in state.items()}


def _changed_settings() -> Iterator[tuple[str, Any]]:
    """A module that is not imported has not been changed, except through the environment."""
    unset = torch.utils._config_module._UNSET_SENTINEL
    for module_name in CONFIG_MODULES:
        module = imports.loaded(module_name)
        for name, setting in getattr(module, "_config", {}).items():
            value = version.override_of(setting)
            if value is not unset and _matters(name):
                default = setting.default if setting.env_value_default is unset else setting.env_value_default
                if value is not default and value != default:
                    yield f"{module_name}.{name}", value
    for name, text in os.environ.items():
        if (name.startswith(_VARIABLE_PREFIXES) and _matters(name)) or name == "ATEN_CPU_CAPABILITY":
            yield f"${name}", text


def _is_foreign(value: Any) -> bool:
    if (inner := wrapped_functions(value)) is not None:
        return any(map(_is_foreign, inner))
    if type(value) is not types.FunctionType:
        return callable(value) and not isinstance(value, type) and not is_torch_name(type(value).__module__)
    home = str(value.__globals__.get("__name__"))
    if not is_torch_name(home) and home not in ("contextlib", "typing", "typing_extensions"):
        return True
    # One of torch's decorators, such as no_grad(), around the program's function.
    return type(wrapped := vars(value).get("__wrapped__")) is types.FunctionType and _is_foreign(wrapped)


def _is_added(value: Any) -> bool:
    functions = (each for each in wrapped_functions(value) or [value] if type(each) is types.FunctionType)
    return any(not is_fixed(home) and home != "typing_extensions" for home in map(home_of, functions))


class _Survey(NamedTuple):
    """What is not as torch made it in one namespace."""

    version: int
    # The names whose functions are the program's, each with "added" or "replaced".
    changed: dict[str, str]
    aliases: str


class _Surveys(SharedState):
    def __init__(self) -> None:
        self.by_prefix: dict[str, _Survey] = {}


def _survey(prefix: str, scope: dict[str, Any]) -> _Survey:
    """Goes through thousands of names, so the result is kept for as long as the namespace stays as it is."""
    version, known = evaluator.guards.dict_version(scope), _Surveys.get().by_prefix
    if prefix in known and known[prefix].version == version:
        return known[prefix]
    changed, aliases = {}, []
    for name, value in list(scope.items()):
        if type(value) is types.FunctionType:
            value = without_dynamo_patch(value)
        if type(value) in (types.BuiltinFunctionType, types.MethodDescriptorType):
            if value.__name__ != name:
                aliases.append(f"{name}={value.__name__}")
        elif (prefix, name) in _NEVER_IN_A_GRAPH:
            continue
        elif name.startswith("_") and not name.startswith("__"):
            # torch keeps helpers from other libraries under private names, and a program adds its own.
            if _is_added(value):
                changed[name] = "added"
        elif (_is_foreign(value) and type(value).__module__ not in ("typing", "types")) or (
            isinstance(value, _OPERATORS) and str(value) not in (f"aten.{name}", name)
        ):
            changed[name] = "replaced"
        elif type(value) is types.FunctionType and value.__name__ != name:
            aliases.append(f"{name}={value.__name__}")
    known[prefix] = survey = _Survey(version, changed, str(literal(frozenset(aliases))))
    return survey


def _patches(fingerprints: Fingerprinter) -> dict[str, str]:
    """Replaced torch functions. Dynamo does not look inside a torch function, and one may call another."""
    found = {}
    scopes = {name: vars(module) for name in _PATCHABLE if (module := imports.loaded(name))}
    # A class shows only a proxy of its dict.
    for prefix, scope in (scopes | {"torch.Tensor": gc.get_referents(vars(torch.Tensor))[0]}).items():
        survey = _survey(prefix, scope)
        for name, how in survey.changed.items():
            function = without_dynamo_patch(scope[name])
            found[f"{prefix}.{name}"] = opaque(fingerprints, function, f"the {how} {prefix}.{name}")
        found[f"the set of functions in {prefix}"] = survey.aliases
    return found


def _user_code_in(entry: Any) -> list[Any]:
    functions = [each for each in vars(entry).values() if type(each) is types.FunctionType]
    held = [each for function in functions for each in cells(function).values() if type(each) is types.FunctionType]
    return [each for each in functions + held if _is_foreign(each)]


def _pattern_text(entry: Any) -> str:
    printer = sys.modules["torch._inductor.pattern_matcher"].PatternPrettyPrinter
    return str(literal(printer.run(entry.pattern)))


def _extensions(fingerprints: Fingerprinter) -> dict[str, str]:
    """What the program has registered in Inductor's own tables."""
    found = {}
    for module_name in ("pre_grad", "joint_graph", "post_grad", "split_cat"):
        scope = getattr(imports.loaded(f"torch._inductor.fx_passes.{module_name}"), "__dict__", {})
        for table in (each for name, held in scope.items() if "pattern" in name.lower() for each in leaves(held)):
            groups = table.patterns.values() if type(table).__name__ == "PatternMatcherPass" else ()
            for entry in (entry for group in groups for entry in group):
                for function in _user_code_in(entry):
                    found[f"the pattern {name_of(function)}"] = opaque(fingerprints, function) + _pattern_text(entry)
    for role, (module_name, table) in _INDUCTOR_TABLES.items():
        for key, held in getattr(imports.loaded(f"torch._inductor.{module_name}"), table, {}).items():
            if _is_extension(held):
                found[f"the {role} of {key}"] = opaque(fingerprints, held)
    return found


def _is_extension(held: Any) -> bool:
    if isinstance(held, functools.partial):
        return any(map(_is_extension, (held.func, *held.args, *held.keywords.values())))
    if type(held).__name__ == "DeviceCodegen":
        return any(map(_is_extension, vars(held).values()))
    home = getattr(held, "__module__", None) or "torch"
    return callable(held) and not is_fixed(str(home))


# Libraries replace these to watch a program. They are not called while a graph is traced.
_NEVER_IN_A_GRAPH = {("torch", name) for name in ("compile", "save", "load", "manual_seed", "seed", "__getattr__")}


def snapshot(fingerprints: Fingerprinter) -> dict[str, str]:
    state = _global_state() | _back_ends() | _patches(fingerprints) | _extensions(fingerprints)
    state |= {name: opaque(fingerprints, value, name) for name, value in _changed_settings()}
    state |= {
        f"the bytecode hook {name_of(hook)}": opaque(fingerprints, hook) for hook in dynamo_if_loaded.bytecode_hooks()
    }
    if dynamo_if_loaded.raises_at_graph_breaks():
        state["error_on_graph_break"] = "True"
    if (level := torch.autograd.forward_ad._current_level) >= 0:
        state[DUAL_LEVEL] = str(level)
    if overrides := registries.overrides():
        state[OVERRIDES] = " ".join(overrides)
    for index, mode in enumerate(torch_function_modes()):
        state[f"torch function mode {index} ({name_of(type(mode))})"] = fingerprints.of(type(mode))
    parallel = imports.loaded("torch.nn.parallel.distributed")
    if parallel and (active := parallel.DistributedDataParallel._get_active_ddp_module()):
        state["DistributedDataParallel's bucket size"] = str(active.bucket_bytes_cap)
    return state


def torch_function_modes() -> list[Any]:
    return [torch._C._get_function_stack_at(index) for index in range(torch._C._len_torch_function_stack())]
