"""The part of a program that runs on NVIDIA GPUs. A GPU index of None stands for the current GPU."""

from __future__ import annotations

from msgspec import Struct

from preheat.entry.digest import ContentDigest

# The global that holds the current GPU's index in a stored wrapper.
CURRENT_GPU = "current_gpu"

Setting = bool | int | float | str | None


class Build(Struct, frozen=True):
    """A Triton kernel, compiled for one choice of block sizes and warps."""

    symbol: str
    cubin: bytes
    # Marshalled code of a function that works out the grid, and calls its global ``runner``.
    launcher: bytes
    warps: int
    shared_memory: int
    # One letter for each argument, as torch's static launcher reads them.
    argument_types: str
    # How many unused scratch pointers follow the arguments.
    scratch_pointers: int
    # Programmatic dependent launch: it may start before the kernel before it has ended.
    starts_early: bool


class TritonKernel(Struct, frozen=True):
    """The builds of one kernel. They compute the same, and autotuning chooses the fastest."""

    builds: list[Build]
    gpu: int | None
    # The arguments that it reads and then changes, so that a timed run must be given copies.
    changed: list[str]


# A wrapper's kernels, by their names in it. This is the content of a blob.
TritonKernels = dict[str, TritonKernel]


class CudaGraph(Struct, frozen=True):
    """What torch's graph trees need to know of a function that they are to record and replay."""

    # The number of a partition of the wrapper, or None for the whole of it.
    partition: int | None
    gpu: int | None
    static_inputs: list[int]
    input_names: list[str]
    outputs: int
    constants: list[str]
    # The other arguments of torch's ``cudagraphify``, which differ by version.
    arguments: dict[str, bool | list[int]]


class GpuPart(Struct, frozen=True):
    kernels: ContentDigest
    kernel_names: list[str]
    # The inputs that the kernels expect at a multiple of 16 bytes, and those among them that they change.
    aligned: list[int]
    changed: list[int]
    graphs: list[CudaGraph]
    graph_settings: dict[str, Setting]
    # True for a backward that is no CUDA graph although its forward is. The graph trees must be told that it runs.
    follows_graph: bool
    forward_gpu: int | None
