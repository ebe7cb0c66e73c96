"""Loads a stored program as the function that rewritten bytecode calls."""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from preheat.compat import evaluator
from preheat.entry import records
from preheat.entry.digest import ContentDigest
from preheat.entry.program import JoinedProgram, LeanProgram, Program, TorchProgram
from preheat.replay.devices.base import Boxed, Origin
from preheat.replay.program import joining, lean, torch_loader
from preheat.replay.report_hooks import ReportHooks
from preheat.store.cache import Cache

GraphCall = Callable[..., Sequence[Any]]


def read(cache: Cache, digest: ContentDigest) -> Program:
    program: Program = records.unpack(cache.blob(digest), Program)  # type: ignore[arg-type]
    return program


@contextlib.contextmanager
def _modes_cleared() -> Iterator[None]:
    modes = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
    try:
        yield
    finally:
        for mode in reversed(modes):
            torch._C._push_on_torch_function_stack(mode)


def _boxed(program: Program, digest: ContentDigest, cache: Cache, lifted: Sequence[torch.Tensor] = ()) -> Boxed:
    if isinstance(program, LeanProgram):
        return lean.load(program, Origin(cache, digest), lifted)
    if isinstance(program, TorchProgram):
        return torch_loader.load(program, digest, cache)
    if isinstance(program, JoinedProgram):
        return joining.joined(program.code, [_boxed(piece, digest, cache) for piece in program.pieces])
    pieces = [(_boxed(piece.program, digest, cache), piece.inputs) for piece in program.pieces]

    def run(inputs: list[Any]) -> Sequence[Any]:
        results: list[Sequence[Any]] = [inputs]
        for call, places in pieces:
            results.append(call([results[number][index] for number, index in places]))
        return [results[number][index] for number, index in program.outputs]

    return run


def load(
    cache: Cache, digest: ContentDigest, lifted: Sequence[torch.Tensor] = (), without_modes: bool = False
) -> GraphCall:
    """Returns the stored graph as a function.

    ``lifted`` are its first inputs, which the caller does not pass. Guards on their identity keep them valid.
    """
    program = read(cache, digest)
    with _modes_cleared():
        boxed = _boxed(program, digest, cache, lifted)
    if without_modes:
        boxed = _modes_cleared()(boxed)
    set_eval_frame, hooks = evaluator.eval_frame.set_eval_frame, ReportHooks.get()
    held = [weakref.ref(tensor) for tensor in lifted]

    def call(*inputs: Any) -> Sequence[Any]:
        prior = set_eval_frame(None)
        try:
            arguments = [*(each() for each in held), *inputs] if held else list(inputs)
            if (listener := hooks.listener) is not None:
                return listener.on_graph_call(digest, sys._getframe(1), inputs, functools.partial(boxed, arguments))
            return boxed(arguments)
        finally:
            set_eval_frame(prior)

    return call
