"""Runs stored Triton kernels through torch's static launcher, with neither Triton nor Inductor."""

from __future__ import annotations

import builtins
import contextlib
import marshal
import types
from typing import Any

import torch
from msgspec import structs

from preheat.compat import static_launcher
from preheat.entry.gpu import Build, TritonKernel
from preheat.replay import tensors
from preheat.replay.devices.binaries import load_as_file

_TIMED_RUNS = 5


def _launcher(build: Build, gpu: int) -> types.FunctionType:
    with torch.cuda.device(gpu):
        function = load_as_file(
            build.cubin, "kernel.cubin", lambda path: static_launcher.load(path, build.symbol, build.shared_memory, gpu)
        )
    runner = static_launcher.runner(
        function, build.warps, build.shared_memory, build.argument_types, build.scratch_pointers, build.starts_early
    )
    return types.FunctionType(marshal.loads(build.launcher), {"__builtins__": builtins, "runner": runner})


class Loaded:
    """Stands for a Triton kernel in a wrapper, which calls ``run``.

    A kernel has several builds only if no process has stored which is the fastest. They are timed at the first call.
    """

    def __init__(self, kernel: TritonKernel) -> None:
        gpu = torch.cuda.current_device() if kernel.gpu is None else kernel.gpu
        self._kernel = kernel
        self._launchers = [_launcher(build, gpu) for build in kernel.builds]
        # The kernel with the one build that is used, once that is known.
        self.chosen = kernel if len(kernel.builds) == 1 else None
        self.run: Any = self._launchers[0] if self.chosen else self._choose_and_run

    def _choose_and_run(self, *args: Any, stream: int) -> None:
        fastest = 0
        # Nothing runs while a CUDA graph is captured, so nothing can be timed.
        if not torch.cuda.is_current_stream_capturing():
            # With no room for copies of the arguments, this process keeps the first build, and stores no choice.
            with contextlib.suppress(torch.OutOfMemoryError):
                times = [self._milliseconds(launcher, args, stream) for launcher in self._launchers]
                fastest = times.index(min(times))
                self.chosen = structs.replace(self._kernel, builds=[self._kernel.builds[fastest]])
            self.run = self._launchers[fastest]
        self._launchers[fastest](*args, stream=stream)

    def _milliseconds(self, launcher: types.FunctionType, args: tuple[Any, ...], stream: int) -> float:
        times = []
        for _ in range(_TIMED_RUNS):
            named = zip(launcher.__code__.co_varnames, args, strict=False)
            copies = [tensors.copy_with_strides(it) if name in self._kernel.changed else it for name, it in named]
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            launcher(*copies, stream=stream)
            end.record()
            end.synchronize()
            times.append(float(start.elapsed_time(end)))
        return min(times)
