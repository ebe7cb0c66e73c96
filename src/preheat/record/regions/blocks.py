"""Finds the calls of modules that a graph repeats, and cuts the graph around them."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Hashable, Sequence

from torch.fx import Node

from preheat.record.regions.pieces import Indivisible, Piece, Whole

# A piece costs as much to compile as this many calls, and each cut keeps Inductor from fusing across it.
_LEAST_CALLS_SAVED = 16
_LEAST_CALLS_IN_A_BLOCK = 4
_LEAST_SHARE_SAVED = 0.25


def _module_at(depth: int, node: Node) -> str | None:
    """Returns which call of which module a node is in, at one depth of the modules that call each other."""
    return next(itertools.islice(node.meta.get("nn_module_stack") or (), depth, None), None)


def _calls_of_modules(whole: Whole, nodes: Sequence[Node], depth: int) -> list[Piece]:
    runs = ((name, list(run)) for name, run in itertools.groupby(nodes, lambda node: _module_at(depth, node)))
    return [Piece(whole, run) for name, run in runs if name is not None and len(run) >= _LEAST_CALLS_IN_A_BLOCK]


def _key(piece: Piece) -> Hashable:
    """Returns the piece itself, which equals no other, if it cannot stand alone."""
    modes = piece.whole.modes
    try:
        return piece.key if modes[piece.own[0]].can_cut and modes[piece.own[-1].next].can_cut else piece
    except Indivisible:
        return piece


def by_kind(pieces: Sequence[Piece]) -> list[list[Piece]]:
    kinds = collections.defaultdict(list)
    for piece in pieces:
        kinds[_key(piece)].append(piece)
    return list(kinds.values())


def calls_saved(pieces: Sequence[Piece]) -> int:
    return sum(len(piece.own) for kind in by_kind(pieces) for piece in kind[1:])


def _repeated(whole: Whole, spans: Sequence[Sequence[Node]], depth: int) -> list[Piece]:
    """Returns the outermost repeated blocks within the spans, or the blocks in those where that saves much more."""
    blocks, others = list[Piece](), list[Sequence[Node]]()
    for kind in by_kind([piece for span in spans for piece in _calls_of_modules(whole, span, depth)]):
        size = len(kind[0].own)
        is_repeated = (len(kind) - 1) * size >= _LEAST_CALLS_SAVED
        if is_repeated and 2 * calls_saved(_repeated(whole, [kind[0].own], depth + 1)) < size:
            blocks += kind
        else:
            others += [piece.own for piece in kind]
    return blocks + (_repeated(whole, others, depth + 1) if others else [])


def cut(whole: Whole) -> list[Piece]:
    """Returns the repeated blocks and what is between them, in order. Raises Indivisible if that would save little."""
    block_of = {node: block for block in _repeated(whole, [whole.body], 0) for node in block.own}
    pieces = [block or Piece(whole, list(run)) for block, run in itertools.groupby(whole.body, block_of.get)]
    if calls_saved(pieces) < max(_LEAST_CALLS_SAVED, _LEAST_SHARE_SAVED * len(whole.body)):
        raise Indivisible("it has no repeated blocks")
    return pieces
