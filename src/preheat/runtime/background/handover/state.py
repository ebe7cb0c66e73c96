"""The state of the process and of the calling thread that a compile depends on."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils._device

from preheat import process, settings
from preheat.compat import dynamo_if_loaded, imports, version
from preheat.errors import NotReplayable
from preheat.host import jobs
from preheat.replay.identity import ambient
from preheat.replay.identity.fingerprint import Fingerprinter
from preheat.replay.identity.origins import home_of
from preheat.runtime.background.handover import modules, rebuild
from preheat.runtime.background.handover.rebuild import Call

Switch = tuple[Callable[[], Any], Callable[[Any], object]]

_ORDER = "sdp_priority_order"
# Each has a function in torch._C that gets it and one that sets it.
_FLAGS = (
    *("float32_matmul_precision", "cudnn_allow_tf32", "cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic"),
    *("mkldnn_enabled", "mkldnn_deterministic", "deterministic_fill_uninitialized_memory", _ORDER),
    *("cublas_allow_fp16_reduced_precision_reduction", "cublas_allow_bf16_reduced_precision_reduction"),
    *("cublas_allow_fp16_accumulation", "math_sdp_allow_fp16_bf16_reduction"),
)
# What prepares a process for the program. The other actions that are done once belong to a compile or a report.
_PREPARATIONS = ("install", "_stop_validating_distributions", "prepare_optimizers")
_OF_THE_DISPATCHER = ("_lib", "_opoverload", "_backend_fns")


def _attribute(holder: Any, name: str) -> Switch:
    return functools.partial(getattr, holder, name), functools.partial(setattr, holder, name)


def _switches() -> dict[str, Switch]:
    """Returns how to get and set each of torch's switches. One that implies others comes before those."""
    c, bound = torch._C, functools.partial
    found: dict[str, Switch] = {name: (getattr(c, f"_get_{name}"), getattr(c, f"_set_{name}")) for name in _FLAGS}
    for name in ("flash", "mem_efficient", "math", "cudnn", "overrideable"):
        found[f"{name} attention"] = (getattr(c, f"_get_{name}_sdp_enabled"), getattr(c, f"_set_sdp_use_{name}"))
    for pair in [("generic", "all"), *((a, b) for a in ("mkldnn", "cuda") for b in ("all", "matmul", "conv", "rnn"))]:
        found[str(pair)] = (bound(c._get_fp32_precision_getter, *pair), bound(c._set_fp32_precision_setter, *pair))
    for kind in ("cpu", "cuda"):
        found[f"{kind} autocast"] = (bound(torch.is_autocast_enabled, kind), bound(torch.set_autocast_enabled, kind))
        found[f"{kind} autocast dtype"] = (bound(torch.get_autocast_dtype, kind), bound(torch.set_autocast_dtype, kind))
    return found | {
        "autocast cache": (torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled),
        "grad mode": (torch.is_grad_enabled, c._set_grad_enabled),
        "anomaly detection": (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
        "threads": (torch.get_num_threads, torch.set_num_threads),
        "default dtype": (torch.get_default_dtype, torch.set_default_dtype),
        "default device": _attribute(torch.utils._device, "CURRENT_DEVICE"),
        "validation": _attribute(torch.distributions.Distribution, "_validate_args"),
        "einsum": _attribute(torch.backends.opt_einsum, "enabled"),
        "einsum's strategy": _attribute(torch.backends.opt_einsum, "strategy"),
        "recursion limit": (sys.getrecursionlimit, sys.setrecursionlimit),
        "determinism": (
            lambda: (c._get_deterministic_algorithms(), c._get_deterministic_algorithms_warn_only()),
            lambda mode, warns: c._set_deterministic_algorithms(mode, warn_only=warns),
        ),
    }


def _read_switches() -> dict[str, Any]:
    found = {}
    for name, (get, _) in _switches().items():
        with contextlib.suppress(RuntimeError):  # The older switches for TF32, once the newer ones disagree.
            found[name] = get()
    return found


def _compiler_settings() -> Iterator[tuple[str, str, Any]]:
    for module in ambient.CONFIG_MODULES:
        for name, setting in getattr(imports.loaded(module), "_config", {}).items():
            if (value := version.override_of(setting)) is not torch.utils._config_module._UNSET_SENTINEL:
                yield module, name, value


@dataclasses.dataclass
class State:
    gpu: int | None
    is_inference: bool
    raises_at_graph_breaks: bool
    switches: dict[str, Any]
    function_modes: list[Any]
    compiler_settings: list[tuple[str, str, Any]]
    snapshot: dict[str, str]

    @classmethod
    def of_this_thread(cls, gpu: int | None) -> State:
        return cls(
            gpu,
            torch.is_inference_mode_enabled(),
            dynamo_if_loaded.raises_at_graph_breaks(),
            _read_switches(),
            ambient.torch_function_modes(),
            list(_compiler_settings()),
            ambient.snapshot(Fingerprinter()),
        )

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Raises NotReplayable, and names what differs, if the state is not the same afterwards."""
        switches = _switches()
        has_own_order = switches[_ORDER][0]() != self.switches[_ORDER]
        for module, name, value in self.compiler_settings:
            setattr(importlib.import_module(module), name, value)
        if self.raises_at_graph_breaks:
            importlib.import_module(dynamo_if_loaded.UTILITIES)._set_error_on_graph_break(True)
        if self.gpu is not None:
            torch.cuda.set_device(self.gpu)
        with torch.inference_mode(self.is_inference):
            for name, wanted in self.switches.items():
                if _read_switches().get(name) != wanted:
                    switches[name][1](*wanted if type(wanted) is tuple else [wanted])
            for mode in self.function_modes:
                torch._C._push_on_torch_function_stack(mode)
            now = ambient.snapshot(Fingerprinter())
            if differing := [name for name in now | self.snapshot if now.get(name) != self.snapshot.get(name)]:
                raise NotReplayable(f"a worker cannot be given this process's state: {', '.join(differing[:3])}")
            # A lookup makes torch settle its order of attention back ends, in a process that has memory on a GPU.
            _held = None if self.gpu is None else torch.empty(1, device="cuda")
            ambient.snapshot(Fingerprinter())
            if has_own_order:
                switches[_ORDER][1](self.switches[_ORDER])
            yield


def _set_up(chosen: settings.Settings, preparations: list[tuple[str, str]]) -> None:
    settings.Choices.get().resolved = chosen
    for module, name in preparations:
        if module == dynamo_if_loaded.__name__:
            dynamo_if_loaded.load()
        getattr(importlib.import_module(module), name)()


def _fill_operator(definition: Any, fields: dict[str, Any]) -> None:
    if type(definition) is torch.library.CustomOpDef:
        for kind, rule in fields["_torch_dispatch_fns"].items():
            definition.register_torch_dispatch(kind, rule)
        rebuild.set_fields(definition, fields)


def _wrap_step(optimizer: Any) -> None:
    rebuild.new_instance(optimizer)._patch_step_function()


def _optimizers_in_use(base: Any) -> Iterator[type]:
    """Yields the optimizers whose step() a constructor has wrapped. A subclass goes first, or it would inherit that."""
    for kind in base.__subclasses__():
        yield from _optimizers_in_use(kind)
        if hasattr(vars(kind).get("step"), "hooked"):
            yield kind


def registrations() -> Iterator[Any]:
    """Yields the steps that register what the program has registered with preheat and with torch."""
    done = [(it.__module__, it.__name__) for it in process.done_once() if it.__name__ in _PREPARATIONS]
    yield Call(_set_up, dataclasses.replace(settings.current(), job=jobs.name()), done)
    yield from (Call(_wrap_step, kind) for kind in _optimizers_in_use(torch.optim.Optimizer))
    # What was replaced in these counts for every entry.
    yield torch, torch.Tensor, torch.nn.functional
    for each in list(torch._library.custom_ops.OPDEFS.values()):
        # A triton_op has the program's function as its fake alone.
        if not all(modules.is_fixed(home_of(it)) for it in (each._init_fn, each._abstract_fn)):
            yield Call(_fill_operator, each, {k: v for k, v in vars(each).items() if k not in _OF_THE_DISPATCHER})
    for name, table in vars(torch.nn.modules.module).items():
        if name.startswith("_global_") and table and isinstance(table, dict):
            yield Call(rebuild.refill, table, rebuild.items_of(table))
