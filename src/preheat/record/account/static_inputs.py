"""Accounts for the inputs whose address a compiled graph takes as fixed.

GPU kernels assume that such an input is aligned as it was in the compile, and nothing checks that when they run. A CUDA
graph uses it in place, and is left out if it changes any other input. ``freezing`` takes its values as fixed too.
Dynamo guards on none of this.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from preheat.compat import inductor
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
        mark = vars(tensor).get(_MARK)
        is_weight = isinstance(tensor, torch.nn.Parameter)
        if mark is not None or is_weight:
            guards.fact(table.add("is_aligned({0})", path), Probe.ANSWER)
        if not is_weight and not any(mark is each for each in _SET_BY_A_TRACE.values()):
            guards.fact(table.add(f"hasattr({{0}}, {_MARK!r})", path), Probe.ANSWER)
    for built in graphs:
        for index in built.record.frozen if built.record else ():
            tensor, source = built.lifted[index], built.sources[index]
            is_of_module = source is not None and source.guard_source.is_unspecialized_nn_module()
            # Any other tensor is frozen only because of its mark.
            if not (inductor.freezes_weights() and (is_of_module or isinstance(tensor, torch.nn.Parameter))):
                guards.fact(table.add(f"getattr({{0}}, {_MARK!r}, None)", table.locate(tensor)), Probe.ANSWER)
