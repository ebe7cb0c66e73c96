"""NVIDIA's GPUs: what stored code needs of one, and what goes around a wrapper that runs on one."""

from __future__ import annotations

import ctypes
import functools
import importlib.metadata
import os
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from msgspec import structs

from preheat.entry.digest import of_inputs
from preheat.entry.gpu import CURRENT_GPU, GpuPart
from preheat.entry.program import Wrapper
from preheat.entry.target import Gpu, Target
from preheat.replay import tensors
from preheat.replay.devices import cubins, cuda_graphs, tuning
from preheat.replay.devices.base import Boxed, Origin

# The variables that Triton and its assembler read, less those about where files go and what is printed.
_TRITON_VARIABLES = re.compile(r"TRITON_|PTXAS_|DISABLE_(LLVM|MMA|PTXAS|FAST_REDUCTION)")
# NVIDIA's inference server has the same name, and no part in a compile.
_INCIDENTAL = re.compile(r"_(PATH|DIR|HOME)$|CACHE|REMOTE|REDIS|DUMP|PRINT|^TRITON_SERVER")


class Cuda:
    types = frozenset({"cuda"})

    def describe(self) -> str:
        if not torch.cuda.is_available():
            return ""
        return f"{_models(range(torch.cuda.device_count()))}, driver {_version_text(_driver_version())}"

    def shortfalls(self, needs: Target) -> list[str]:
        if not needs.gpus and needs.current_gpu is None:
            # The first release's records have the description alone.
            here = needs.gpu and (self.describe() or "none")
            return [] if needs.gpu == here else [f"it was built for GPU {needs.gpu}, and this is {here}"]
        if not torch.cuda.is_available():
            return [f"it was built for GPU {needs.gpu}, and this process has no GPU"]
        return list(_shortfalls(needs))

    def kernels(self, wrapper: Wrapper, origin: Origin) -> dict[str, Any]:
        if (part := wrapper.gpu) is None:
            return {}
        stored = tuning.fastest_known(origin, part)
        return {CURRENT_GPU: torch.cuda.current_device()} | {name: cubins.Loaded(it) for name, it in stored.items()}

    def prepare_call(self, call: Boxed, scope: dict[str, Any], wrapper: Wrapper, origin: Origin) -> Boxed:
        if (part := wrapper.gpu) is None:
            return call
        call = cuda_graphs.applied(call, scope, part) if part.graphs or part.follows_graph else call
        call = _realigning(call, part) if part.aligned else call
        loaded: dict[str, cubins.Loaded] = {name: scope[name] for name in part.kernel_names}
        if all(each.chosen for each in loaded.values()):
            return call
        return tuning.keeping(
            call, origin, part, lambda: {name: it.chosen for name, it in loaded.items() if it.chosen}, by_inductor=False
        )

    def in_use(self) -> Sequence[int]:
        return range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)

    def synchronize(self) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()


def _realigning(call: Boxed, part: GpuPart) -> Boxed:
    """Returns ``call``, made to run on a copy of each input that is not aligned as its kernels assume."""

    def run(inputs: list[Any]) -> Sequence[Any]:
        changed = []
        for index in part.aligned:
            if (given := inputs[index]).data_ptr() % tensors.GPU_ALIGNMENT:
                inputs[index] = tensors.copy_with_strides(given)
                changed += [(given, inputs[index])] if index in part.changed else []
        results = call(inputs)
        if changed:
            torch._foreach_copy_(*zip(*changed, strict=True))
        return results

    return run


def _models(indices: Collection[int]) -> str:
    devices = map(torch.cuda.get_device_properties, indices)
    return ", ".join(sorted({f"{device.name} sm_{device.major}{device.minor}" for device in devices}))


@functools.cache
def _driver_version() -> int:
    """Returns the newest CUDA that the driver supports, as 13020 for 13.2. It is 0 for AMD's GPUs."""
    version = ctypes.c_int()
    if not torch.version.hip:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value


def _version_text(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


@functools.cache
def triton_version() -> str:
    """Returns the version of the installed Triton without importing it, or "" if there is none."""
    try:
        return importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:
        return ""


def _triton_settings() -> tuple[str, ...]:
    names = (name for name in os.environ if _TRITON_VARIABLES.match(name) and not _INCIDENTAL.search(name))
    values = ((name, os.environ[name]) for name in sorted(names))
    # Other text may be a secret.
    return tuple(f"{name}={text if len(text) == 1 else '#' + of_inputs(text)[:12]}" for name, text in values)


def _gpu(index: int | None) -> Gpu:
    device = torch.cuda.get_device_properties(index)
    capability = f"{device.major}.{device.minor}"
    return Gpu(index, capability, device.multi_processor_count, device.shared_memory_per_block_optin)


def built_for(host: Target, indices: Collection[int]) -> Target:
    """Returns a target with what kernels need that are built here and now for these GPUs."""
    return structs.replace(
        host,
        gpu=_models(indices),
        gpus=tuple(_gpu(tensors.relative_index(index)) for index in sorted(indices)),
        # A cubin loads under any driver of its toolkit's major version or a later one, and this driver has loaded it.
        driver=_driver_version() // 1000 * 1000,
        triton=triton_version(),
        triton_settings=_triton_settings(),
    )


def tied(needs: Target, reason: str) -> Target:
    """Returns a target that fits only while the same GPU as now is the current one. An earlier reason stays."""
    current = torch.cuda.current_device()
    return structs.replace(needs, gpu=needs.gpu or _models([current]), current_gpu=current, tie=needs.tie or reason)


def is_tied_to_another(needs: Target) -> bool:
    return (
        needs.current_gpu is not None
        and torch.cuda.is_initialized()
        and needs.current_gpu != torch.cuda.current_device()
    )


def _shortfalls(needs: Target) -> Iterator[str]:
    if needs.current_gpu not in (None, current := torch.cuda.current_device()):
        yield f"it needs cuda:{needs.current_gpu} as the current GPU, because {needs.tie}; here that is cuda:{current}"
    for gpu in needs.gpus:
        index = current if gpu.index is None else gpu.index
        if index >= torch.cuda.device_count():
            yield f"it uses cuda:{index}, and this process has no such GPU"
            continue
        here, model = _gpu(index), f"cuda:{index} ({torch.cuda.get_device_name(index)})"
        if here.capability != gpu.capability:
            yield f"it was built for compute capability {gpu.capability}, and {model} has {here.capability}"
        elif here.multiprocessors != gpu.multiprocessors:
            yield f"it was built for {gpu.multiprocessors} multiprocessors, and {model} has {here.multiprocessors}"
        elif here.shared_memory < gpu.shared_memory:
            yield f"it was built for {gpu.shared_memory} bytes of shared memory, and {model} has {here.shared_memory}"
    if _driver_version() < needs.driver:
        needed, found = _version_text(needs.driver), _version_text(_driver_version())
        yield f"it needs a driver for CUDA {needed} or later, and this one is for {found}"
    # A machine that only serves needs no Triton.
    if needs.gpus and triton_version() not in ("", needs.triton):
        yield f"it was built by Triton {needs.triton}, and this is {triton_version()}"
    if needs.gpus and (settings := _triton_settings()) != needs.triton_settings:
        before, now = (" ".join(each) or "none" for each in (needs.triton_settings, settings))
        yield f"it was built with other settings of Triton: {before}, and here {now}"
