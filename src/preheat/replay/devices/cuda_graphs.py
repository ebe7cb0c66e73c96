"""Hands a stored wrapper to torch's graph trees, which record and replay CUDA graphs. This imports Inductor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from preheat.compat import inductor
from preheat.entry.gpu import CURRENT_GPU, CudaGraph, GpuPart
from preheat.replay.devices.base import Boxed


def _graphed(call: Boxed, graph: CudaGraph, scope: dict[str, Any]) -> Boxed:
    arguments = {name: tuple(it) if isinstance(it, list) else it for name, it in graph.arguments.items()}
    graphed: Boxed = inductor.cudagraphify(
        call,
        graph.input_names,
        static_input_idxs=tuple(graph.static_inputs),
        device_index=scope[CURRENT_GPU] if graph.gpu is None else graph.gpu,
        # These only say, in a message, which line made an output.
        stack_traces=[None] * graph.outputs,
        constants=tuple(scope[name] for name in graph.constants),
        **arguments,
    )
    return graphed


def applied(call: Boxed, scope: dict[str, Any], part: GpuPart) -> Boxed:
    """Returns a wrapper's ``call``, with CUDA graphs wherever its compile had put them."""
    with inductor.settings(part.graph_settings):
        for graph in part.graphs:
            if graph.partition is None:
                call = _graphed(call, graph, scope)
            else:
                partitions = scope["runner"].partitions
                partitions[graph.partition] = _graphed(partitions[graph.partition], graph, scope)
    if not part.follows_graph:
        return call
    gpu = scope[CURRENT_GPU] if part.forward_gpu is None else part.forward_gpu

    def run(inputs: list[Any]) -> Sequence[Any]:
        inductor.announce_backward(gpu)
        return call(inputs)

    return run
