"""Accounts for the inputs whose address a compiled graph takes as fixed.

GPU kernels assume that such an input is aligned as it was in the compile, and nothing checks that when they run. A CUDA
graph uses it in place, and is left out if it changes any other input. ``freezing`` takes its values as fixed too.
Dynamo guards on none of this.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from preheat.entry.guards import Probe
from preheat.record.graph.builder import BuiltGraph
from preheat.record.guards.translator import Translator

_MARK = "_dynamo_static_input_type"
# Equal to torch's marks, and other objects. They tell the marks that a trace has set from the program's own.
_SET_BY_A_TRACE = {mark: "".join(list(mark)) for mark in ("guarded", "unguarded")}


def note_marking(tensor: Any, *arguments: Any) -> Callable[[Any], None]:
    """Is called when Dynamo marks a weight, a buffer or an optimizer's state. A hit sets no such mark."""

    def marked(result: Any) -> None:
        if (mark := getattr(tensor, "__dict__", {}).get(_MARK)) in _SET_BY_A_TRACE:
            vars(tensor)[_MARK] = _SET_BY_A_TRACE[mark]

    return marked


def write(guards: Translator, graphs: Sequence[BuiltGraph]) -> None:
    table = guards.table
    sources = (source for built in graphs if built.record and built.record.target.gpus for source in built.sources)
    for path in map(table.of_source, filter(None, sources)):
        if not (isinstance(tensor := table.values[path], torch.Tensor) and tensor.is_cuda):
            continue
        if _MARK in vars(tensor) or isinstance(tensor, torch.nn.Parameter):
            guards.fact(table.add("is_aligned({0})", path), Probe.ANSWER)
        _own_mark(guards, path)
    for built in graphs:
        for index in built.record.frozen if built.record else ():
            _own_mark(guards, table.locate(built.lifted[index]))


def _own_mark(guards: Translator, path: int) -> None:
    """Requires the program to mark a tensor as it did, unless the tensor counts as marked anyway."""
    tensor = guards.values[path]
    mark = vars(tensor).get(_MARK)
    if not isinstance(tensor, torch.nn.Parameter) and not any(mark is each for each in _SET_BY_A_TRACE.values()):
        guards.fact(guards.table.add(f"hasattr({{0}}, {_MARK!r})", path), Probe.ANSWER)
