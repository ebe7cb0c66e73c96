"""torch's launcher of cubins, which is written in C++ and needs no Triton."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import torch


class Build(Protocol):
    @property
    def symbol(self) -> str: ...
    @property
    def warps(self) -> int: ...
    @property
    def shared_memory(self) -> int: ...
    @property
    def argument_types(self) -> str: ...
    @property
    def scratch_pointers(self) -> int: ...
    @property
    def starts_early(self) -> bool: ...


def load(path: str, build: Build, gpu: int) -> Callable[..., None]:
    """Loads a cubin. Returns a function of the grid's three sizes, the stream and the kernel's arguments."""
    launcher, warps, shared = torch._C._StaticCudaLauncher, build.warps, build.shared_memory
    # The last two results count registers. Later versions put the module first.
    function = launcher._load_kernel(path, build.symbol, shared, gpu)[-3]
    # Only the versions that can build such a kernel take this argument.
    early = (True,) if build.starts_early else ()
    if (fast := getattr(torch._C, "_FastCudaLauncher", None)) is not None:
        runner: Callable[..., None] = fast(
            function, warps, shared, build.argument_types, build.scratch_pointers, *early
        )
        return runner
    types, unused = build.argument_types + "O" * build.scratch_pointers, (None,) * build.scratch_pointers

    def run(x: int, y: int, z: int, stream: int, *args: Any) -> None:
        launcher._launch_kernel(function, x, y, z, warps, shared, types, args + unused, stream, *early)

    return run
