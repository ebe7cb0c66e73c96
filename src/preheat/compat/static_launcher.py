"""torch's launcher of cubins, which is written in C++ and needs no Triton."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


def load(path: str, symbol: str, shared_memory: int, gpu: int) -> int:
    """Loads a cubin on a GPU, and returns the handle of a function in it."""
    # The last two results count registers. Later versions put the module first.
    return int(torch._C._StaticCudaLauncher._load_kernel(path, symbol, shared_memory, gpu)[-3])


def runner(
    function: int, warps: int, shared_memory: int, argument_types: str, scratch_pointers: int, starts_early: bool
) -> Callable[..., None]:
    """Returns a function of the grid's three sizes, the stream and the kernel's arguments, which launches it."""
    # Only the versions that can build such a kernel take this argument.
    early = (True,) if starts_early else ()
    if (fast := getattr(torch._C, "_FastCudaLauncher", None)) is not None:
        made: Callable[..., None] = fast(function, warps, shared_memory, argument_types, scratch_pointers, *early)
        return made
    launch = torch._C._StaticCudaLauncher._launch_kernel
    types, unused = argument_types + "O" * scratch_pointers, (None,) * scratch_pointers

    def run(x: int, y: int, z: int, stream: int, *args: Any) -> None:
        launch(function, x, y, z, warps, shared_memory, types, args + unused, stream, *early)

    return run
