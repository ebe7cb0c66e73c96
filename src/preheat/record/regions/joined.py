"""Compiles each kind of piece of a graph once, and joins the pieces into one function."""

from __future__ import annotations

import collections
import functools
import itertools
import marshal
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._prims_common import compute_elementwise_output_logical_to_physical_perm
from torch.fx import GraphModule, Node

from preheat.entry.program import JoinedProgram
from preheat.errors import NotReplayable
from preheat.record.graph import capture
from preheat.record.graph.split import Compile
from preheat.record.graph.wrapper import Shelves
from preheat.record.regions import blocks, hazards, modes, sizes
from preheat.record.regions.pieces import Indivisible, Piece, Whole, storage_of, value_of
from preheat.replay.program import joining


@dataclass
class _Compiled:
    """One kind of piece, as it was compiled for the first of that kind."""

    first: Piece
    # The positions of its results among a piece's own nodes.
    results: list[int]
    call: Any
    assembly: capture.AotPieces


@dataclass
class Joined:
    """Stands as the function that runs the whole graph."""

    compiled: list[_Compiled] = field(default_factory=list)
    changed_inputs: set[int] = field(default_factory=set)
    code: bytes = b""

    @functools.cached_property
    def _run(self) -> Callable[[list[Any]], Any]:
        return joining.joined(self.code, [lambda inputs, call=each.call: call(*inputs) for each in self.compiled])

    def __call__(self, *inputs: Any) -> Any:
        return self._run(list(inputs))

    def mutated_inputs(self) -> list[int]:
        return sorted(self.changed_inputs)

    def capture(self, shelves: Shelves) -> JoinedProgram:
        if any(each.assembly.metadata is None for each in self.compiled):
            raise NotReplayable("a piece of its graph did not pass through AOTAutograd")
        return JoinedProgram(self.code, [capture.capture(it.call, it.assembly, shelves) for it in self.compiled])


def _example(whole: Whole, node: Node) -> Any:
    """Returns what a piece is compiled for in the place of one of its inputs."""
    if node in whole.inputs or not isinstance(value := value_of(node), torch.Tensor):
        return whole.inputs.get(node, value_of(node))
    # Dynamo's own fake tensors belong to another mode than the compilers'.
    with torch._guards.TracingContext.get().fake_mode, torch.inference_mode(value.is_inference()):
        made = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)
        return made.requires_grad_(value.requires_grad)


def _memory_order(tensor: torch.Tensor) -> tuple[int, ...]:
    """Returns a dense tensor's dimensions, from the one with the longest stride."""
    found = compute_elementwise_output_logical_to_physical_perm(tensor)
    return tuple(found[0] if found and isinstance(found[0], list) else found)


class _Joiner:
    def __init__(self, whole: Whole, compile: Compile) -> None:
        self.whole, self.compile, self.joined = whole, compile, Joined()
        self.pieces = blocks.cut(whole)
        self.outputs = list(whole.module.graph.output_node().args[0])
        self.env = torch._guards.TracingContext.get().fake_mode.shape_env
        self.taken = {node for piece in self.pieces for node in piece.inputs}
        if not all(isinstance(each, Node) and each.op != "get_attr" for each in self.outputs):
            raise Indivisible("it returns a constant")
        hazards.refuse(whole, self.taken, self.outputs)
        # How many pieces take each storage.
        self.takers = collections.Counter(each for it in self.pieces for each in set(map(storage_of, it.inputs)))
        self._returned_storages = set(map(storage_of, self.outputs))
        self._changed_storages: set[int] = set()

    def join(self) -> Joined:
        used = self.taken.union(self.outputs)
        numbers: dict[Piece, int] = {}
        for kind in self._kinds(used):
            # A result that any piece of the kind hands on.
            results = sorted({index for piece in kind for index, node in enumerate(piece.own) if node in used})
            known: list[int] = []
            for piece in kind:
                numbers[piece] = next((it for it in known if self._serves(it, piece)), len(self.joined.compiled))
                if numbers[piece] not in known:
                    known.append(numbers[piece])
                    self._compile(piece, results)
                self._check_changes(piece, self.joined.compiled[numbers[piece]].assembly.metadata)
        self._check_gradients(numbers)
        self.joined.code = marshal.dumps(compile(self._source(numbers), "<preheat pieces>", "exec"))
        return self.joined

    def _kinds(self, used: set[Node]) -> list[list[Piece]]:
        """Keeps equal pieces apart if one has a result to differentiate that the other would drop."""
        kinds = collections.defaultdict(list)
        for number, kind in enumerate(blocks.by_kind(self.pieces)):
            for piece in kind:
                tracked = (it in used and getattr(value_of(it), "requires_grad", False) for it in piece.own)
                kinds[number, self.whole.has_grad and tuple(tracked)].append(piece)
        return list(kinds.values())

    def _serves(self, number: int, piece: Piece) -> bool:
        renamed = dict(zip(self.joined.compiled[number].first.symbols, piece.symbols, strict=True))
        if all(old == new for old, new in renamed.items()):
            return True
        return sizes.require(self.env, sizes.facts_about(self.env, renamed), renamed)

    def _compile(self, piece: Piece, results: list[int]) -> None:
        module = piece.module([piece.own[index] for index in results])
        with capture.watching_assembly() as assembly, modes.restored():
            call = self.compile(module, [_example(self.whole, node) for node in piece.inputs])
        self.joined.compiled.append(_Compiled(piece, results, call, assembly))

    def _check_changes(self, piece: Piece, metadata: Any) -> None:
        """Notes which of the graph's inputs a piece changes. Refuses a change that only a whole graph can order."""
        if metadata is None or len(metadata.input_info) != len(piece.inputs):
            raise Indivisible("AOTAutograd rearranges the inputs of a piece")
        storages = list(map(storage_of, piece.inputs))
        for node, storage, use in zip(piece.inputs, storages, metadata.input_info, strict=True):
            if not (use.mutates_data or use.mutates_metadata):
                continue
            # Inductor may have made one buffer of two results, and a piece may have saved it for the backward.
            is_shared = node not in self.whole.inputs or (self.whole.has_grad and self.takers[storage] > 1)
            if use.mutates_metadata or storage is None or storages.count(storage) > 1 or is_shared:
                raise Indivisible(f"a piece changes {node.name}, which is also reached in another way")
            self._changed_storages.add(storage)
            inputs = enumerate(self.whole.inputs)
            self.joined.changed_inputs.update(index for index, each in inputs if storage_of(each) == storage)

    def _check_gradients(self, numbers: dict[Piece, int]) -> None:
        if not self.whole.has_grad:
            return
        by_number = [hazards.differentiated_inputs(each.assembly) for each in self.joined.compiled]
        served = {piece.inputs[index] for piece, number in numbers.items() for index in by_number[number]}
        left = self.taken.difference(served, self.outputs, self.whole.inputs)
        if any(getattr(value_of(node), "requires_grad", False) for node in left):
            raise Indivisible(hazards.GETS_NO_GRADIENT)

    def _must_be_apart(self, result: Node, given: Node) -> bool:
        """Returns True if it would show that Inductor has handed back a piece's input in the place of a copy."""
        made, taken = storage_of(result), storage_of(given)
        if None in (made, taken) or made == taken:
            return False
        if taken in self._changed_storages and self.takers[taken] > 1:
            return True
        # To autograd it would be a view that the caller may not change.
        return self.whole.has_grad and given not in self.whole.inputs and made in self._returned_storages

    def _source(self, numbers: dict[Piece, int]) -> str:
        """Returns the function that calls the pieces in turn. It drops each value after its last use."""
        names = {node: f"v{index}" for index, node in enumerate(self.whole.module.graph.nodes)}
        last_taker = {node: piece for piece in self.pieces for node in piece.inputs}

        def listed(nodes: Sequence[Node]) -> str:
            return f"[{', '.join(map(names.__getitem__, nodes))}]"

        lines = [f"{listed(list(self.whole.inputs))} = inputs", "inputs.clear()"]
        for piece in self.pieces:
            results = [piece.own[index] for index in self.joined.compiled[numbers[piece]].results]
            spent = [it for it in piece.inputs if last_taker[it] is piece and it.op != "placeholder"]
            spent = [it for it in (*spent, *(it for it in results if it not in self.taken)) if it not in self.outputs]
            lines.append(f"{listed(results)} = pieces[{numbers[piece]}]({listed(piece.inputs)})")
            for node in (each for each in results if each in self.taken and storage_of(each) is not None):
                lines.append(f"{names[node]} = dense({names[node]}, {_memory_order(value_of(node))})")
            for node, given in itertools.product(results, piece.inputs):
                if self._must_be_apart(node, given):
                    lines.append(f"{names[node]} = unshared({names[node]}, {names[given]})")
            lines.append(f"del {listed(spent)}")
        return "\n    ".join(["def run(inputs):", *lines, f"return {listed(self.outputs)}"])


def compile_by_regions(compile: Compile, graph: GraphModule, inputs: Sequence[Any]) -> Joined:
    """Raises Indivisible if the graph is to be compiled whole. The graph itself is left as it was."""
    return _Joiner(Whole(graph, inputs), compile).join()
