"""Graphs that DistributedDataParallel has Dynamo cut up, so that gradients are sent while the backward still runs."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._dynamo.backends.distributed import DDPOptimizer
from torch.fx import GraphModule, Node

from preheat.compat import patches
from preheat.entry.program import Piece, SplitProgram
from preheat.errors import NotReplayable
from preheat.record.graph import capture
from preheat.record.graph.wrapper import Shelves

Compile = Callable[[GraphModule, Sequence[Any]], Any]


@dataclass
class _Compiled:
    call: Any
    assembly: capture.AotPieces
    inputs: Sequence[Any]


@dataclass
class Split:
    """The compile of one whole graph. It stands as the function that runs the pieces."""

    pieces: list[_Compiled] = field(default_factory=list)
    module: Any = None

    def __call__(self, *inputs: Any) -> Any:
        return self.module(*inputs)

    def compile_piece(self, compile: Compile, graph: GraphModule, inputs: Sequence[Any]) -> Any:
        with capture.watching_assembly() as assembly:
            call = compile(graph, inputs)
        self.pieces.append(_Compiled(call, assembly, list(inputs)))
        return call

    def _calls(self) -> Iterator[tuple[Node, _Compiled]]:
        nodes = [node for node in self.module.graph.nodes if node.op == "call_module"]
        for node, piece in zip(nodes, self.pieces, strict=True):
            if piece.assembly.metadata is None or len(piece.assembly.metadata.input_info) != len(node.args):
                raise NotReplayable("a piece of its graph changes an input that shares memory with another input")
            if piece.assembly.freezing.frozen:
                raise NotReplayable("it is frozen inside DistributedDataParallel; compile the module that this wraps")
            yield node, piece

    def mutated_inputs(self) -> list[int]:
        """By memory, since a piece may change an input through a view that an earlier piece made."""
        positions = {node: index for index, node in enumerate(self.module.graph.find_nodes(op="placeholder"))}
        storages: dict[int, int] = {}
        changed = set()
        for node, piece in self._calls():
            for index, (argument, value) in enumerate(zip(node.args, piece.inputs, strict=True)):
                if isinstance(value, torch.Tensor):
                    if argument in positions:
                        storages[positions[argument]] = value.untyped_storage()._cdata
                    if index in piece.assembly.mutated_inputs():
                        changed.add(value.untyped_storage()._cdata)
        return sorted(position for position, storage in storages.items() if storage in changed)

    def capture(self, shelves: Shelves) -> SplitProgram:
        inputs = self.module.graph.find_nodes(op="placeholder")
        places = {node: (0, index) for index, node in enumerate(inputs)}
        numbers: dict[Any, int] = {}
        pieces = []

        def place(value: Any) -> tuple[int, int]:
            if isinstance(value, Node) and value.target is operator.getitem and value.args[0] in numbers:
                return numbers[value.args[0]], value.args[1]
            if not isinstance(value, Node) or value not in places:
                raise NotReplayable("the pieces of its graph are joined by more than their results")
            return places[value]

        for number, (node, piece) in enumerate(self._calls(), 1):
            pieces.append(Piece(capture.capture(piece.call, piece.assembly, shelves), list(map(place, node.args))))
            if self.module.get_submodule(node.target).unwrap_singleton_tuple:
                places[node] = (number, 0)
            else:
                numbers[node] = number
        return SplitProgram(pieces, list(map(place, self.module.graph.output_node().args[0])))


@contextlib.contextmanager
def taking_whole_graphs(
    build: Callable[[GraphModule, Sequence[Any], Compile], Any], active: list[Split]
) -> Iterator[None]:
    """Gives ``build`` each graph before it is cut, so that it is looked up and stored as one.

    While its pieces are compiled, the last of ``active`` gathers them.
    """
    cut_and_compile = DDPOptimizer.compile_fn

    def compile_fn(self: Any, whole: GraphModule, given: Sequence[Any], **options: Any) -> Any:
        def compile(graph: GraphModule, inputs: Sequence[Any]) -> Any:
            active.append(split := Split())
            try:
                split.module = cut_and_compile(self, graph, inputs, **options)
            finally:
                active.pop()
            return split if isinstance(split.module, GraphModule) else split.module

        return build(whole, given, compile)

    with patches.SPLIT_FOR_DDP.replaced(compile_fn):
        yield
