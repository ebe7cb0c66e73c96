"""Reads the builds of Triton kernels out of Inductor's autotuners."""

from __future__ import annotations

import builtins
import marshal
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch._inductor.runtime.cache_dir_utils import triton_cache_dir
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from preheat.entry.gpu import Build, TritonKernel, TritonKernels
from preheat.errors import NotLean
from preheat.replay import tensors


def is_kernel(value: Any) -> bool:
    # A subclass prints or times its launches.
    return type(value) is CachingAutotuner


def _build(launcher: Any, gpu: int) -> Build:
    if not getattr(launcher, "_is_static", False):
        raise NotLean("torch's static launcher does not take one of its kernels")
    kernel, code = launcher.__globals__["runner"].__self__, launcher.__code__
    needs_triton = getattr(kernel, "global_scratch_size", 0) or getattr(kernel, "_has_tensordesc", False)
    if needs_triton or {name for name in code.co_names if not hasattr(builtins, name)} != {"runner"}:
        raise NotLean("one of its kernels needs Triton to make its arguments")
    files = list(Path(triton_cache_dir(gpu), launcher.cache_hash).glob("*.cubin"))
    if len(files) != 1:
        raise NotLean("one of its cubins is not in Triton's cache folder")
    return Build(
        symbol=kernel.name,
        cubin=files[0].read_bytes(),
        launcher=marshal.dumps(code),
        warps=kernel.num_warps,
        shared_memory=kernel.shared,
        argument_types=kernel.arg_tys,
        scratch_pointers=kernel.has_global_scratch + kernel.has_profile_scratch,
        starts_early=bool(getattr(kernel, "launch_pdl", False)),
    )


class Autotuners:
    """The Triton kernels of one wrapper, by name. Make it on the thread that compiled them."""

    def __init__(self, by_name: Mapping[str, Any]) -> None:
        self._by_name = dict(sorted(by_name.items()))
        for tuner in self._by_name.values():
            if tuner.triton_interpret or tuner.triton_meta["device"] is None:
                raise NotLean("its kernels are interpreted, or choose their GPU as they run")
            if tuner.reset_to_zero_arg_names:
                raise NotLean("one of its kernels has arguments that are zeroed while it is tuned")
            if not tuner.launchers:
                tuner.precompile()
        self._gpus = {name: tensors.relative_index(it.triton_meta["device"]) for name, it in by_name.items()}

    def _kernel(self, name: str) -> TritonKernel:
        tuner = self._by_name[name]
        builds = [_build(launcher, tuner.triton_meta["device"]) for launcher in tuner.launchers]
        return TritonKernel(builds, self._gpus[name], sorted(tuner.mutated_arg_names))

    def candidates(self) -> TritonKernels:
        return {name: self._kernel(name) for name in self._by_name}

    def will_tune(self) -> bool:
        """Returns whether a first run chooses among builds, or makes new ones."""
        searches = ("coordinate_descent_tuning", "combo_tuning_groups")
        return any(len(it.launchers) > 1 or any(map(it.inductor_meta.get, searches)) for it in self._by_name.values())

    def chosen(self) -> TritonKernels:
        """Returns the kernels that are down to one build. One that cannot be stored is left out."""
        found = {}
        for name in (name for name, tuner in self._by_name.items() if len(tuner.launchers) == 1):
            try:
                found[name] = self._kernel(name)
            except NotLean:
                continue
        return found
