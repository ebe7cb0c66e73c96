"""A compiled graph, in the forms that can be loaded."""

from __future__ import annotations

import enum

from msgspec import Struct

from preheat.entry.digest import ContentDigest
from preheat.entry.gpu import GpuPart, Setting

Span = tuple[int | None, int | None]


class Constant(Struct, frozen=True, omit_defaults=True):
    """A tensor that the program's own source spells out, such as ``torch.tensor([1, 2])``."""

    dtype: str
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    data: bytes
    # "cuda" with no index is the current GPU.
    device: str = "cpu"


class Wrapper(Struct, frozen=True, omit_defaults=True):
    """Inductor's generated module, cut down to what ``call`` needs."""

    code: bytes
    kernels: dict[str, ContentDigest]
    constants: dict[str, Constant]
    operators: list[str]
    gpu: GpuPart | None = None


class WriteBack(Struct, frozen=True):
    """An input whose new state comes out of the graph, and is applied to it afterwards."""

    input: int
    data: bool
    layout: bool
    storage: bool
    is_leaf: bool


class Base(enum.IntEnum):
    SAME_INPUT = 0
    VIEW_OF_INPUT = 1
    VIEW_OF_RESULT = 2


class Alias(Struct, frozen=True):
    """An output that shares memory with an input or another result, which autograd has to know."""

    output: int
    kind: Base
    base: int
    requires_grad: bool
    # Pickled view operations that lead from the base to the output; empty if they depend on dynamic sizes.
    steps: bytes


class Layout(Struct, frozen=True):
    """The layout that the backward expects of a gradient: exact strides, or a memory format."""

    sizes: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    memory_format: str = ""


class Backward(Struct, frozen=True):
    """Positions are those of the forward's results, which end with what it saves."""

    wrapper: Wrapper
    returned: int
    saved: Span
    saved_unchecked: Span  # Saved without autograd's check against later changes.
    saved_sizes: Span
    saved_inputs: list[int]  # Among the saved tensors, those that are the graph's own inputs.
    tangents: list[tuple[int, Layout]]
    hidden: list[int]  # Not shown to autograd: they are rebuilt as views afterwards.
    unsafe_views: list[int]
    non_differentiable: list[int]
    detached_inputs: list[int]
    tokens: int
    deterministic: bool
    mutates_inputs: bool


class Part(Struct, frozen=True, array_like=True):
    """An input of the flat graph: one of the caller's inputs, and the attributes that lead from it to a part."""

    input: int
    route: tuple[str, ...]
    # For a dynamic size or stride of the wrapper that the route leads to: "size" or "stride", and the dimension.
    measure: tuple[str, int] | None = None


class Fold(Struct, frozen=True):
    """How to make the constants that ``freezing`` has put in the place of a graph's weights."""

    # Marshalled. It defines a generator `fold`, which takes the weights and yields each constant with its name.
    code: bytes
    weights: list[Part]
    # The other tensors that the code names.
    literals: dict[str, Constant]
    operators: list[str]
    # The inputs that the graph still takes.
    inputs: list[Part]


class LeanProgram(Struct, frozen=True, tag="lean"):
    """Loaded by preheat alone. The forward returns write-backs, then outputs, then bases of views."""

    forward: Wrapper
    backward: Backward | None
    outputs: int
    write_backs: list[WriteBack]
    aliases: list[Alias]
    version_bumps: list[int]
    dynamic_dims: list[tuple[int, list[int]]]
    tokens: int
    without_autocast: bool
    grad_mode_after: bool | None
    # Empty unless an input is a tensor subclass that wraps others.
    parts: list[Part] = []
    fold: Fold | None = None


class TorchProgram(Struct, frozen=True, omit_defaults=True, tag="torch"):
    """Loaded by torch: its own pickle of the graph, and the C++ kernels that it will ask for, by source digest."""

    pickled: bytes
    kernels: dict[str, ContentDigest]
    # Inductor's settings for CUDA graphs, which its loader reads.
    graph_settings: dict[str, Setting] = {}
    # The extension modules that Triton builds with a C compiler, by their paths in its cache folder.
    triton_modules: dict[str, ContentDigest] = {}
    # Triton's description of the building machine, which is a part of those paths.
    triton_platform: str = ""


# The number of a piece, counted from 1, and which of its results. Piece 0 stands for the graph's own inputs.
Place = tuple[int, int]


class Piece(Struct, frozen=True):
    program: LeanProgram | TorchProgram
    inputs: list[Place]


class SplitProgram(Struct, frozen=True, tag="split"):
    """Programs that run one after another, each with a backward of its own."""

    pieces: list[Piece]
    outputs: list[Place]


class JoinedProgram(Struct, frozen=True, tag="joined"):
    """A graph that was compiled by regions. One piece serves every block of its kind."""

    # Marshalled. It defines `run(inputs)`, which calls the pieces through the list `pieces`.
    code: bytes
    pieces: list[LeanProgram | TorchProgram]


Program = LeanProgram | TorchProgram | SplitProgram | JoinedProgram


def pieces_of(program: Program) -> list[LeanProgram | TorchProgram]:
    if isinstance(program, JoinedProgram):
        return program.pieces
    return [piece.program for piece in program.pieces] if isinstance(program, SplitProgram) else [program]


def wrappers_of(program: Program) -> list[Wrapper]:
    lean = [piece for piece in pieces_of(program) if isinstance(piece, LeanProgram)]
    return [*(piece.forward for piece in lean), *(piece.backward.wrapper for piece in lean if piece.backward)]


def kernels_of(program: Program) -> set[ContentDigest]:
    """Returns the blobs of a program's C++ kernels."""
    tables = [piece.kernels for piece in pieces_of(program) if isinstance(piece, TorchProgram)]
    tables += [wrapper.kernels for wrapper in wrappers_of(program)]
    return {digest for table in tables for digest in table.values()}


def gpu_parts_of(program: Program) -> list[GpuPart]:
    return [wrapper.gpu for wrapper in wrappers_of(program) if wrapper.gpu]


def triton_modules_of(program: Program) -> set[ContentDigest]:
    pieces = (piece for piece in pieces_of(program) if isinstance(piece, TorchProgram))
    return {digest for piece in pieces for digest in piece.triton_modules.values()}
