"""Takes apart what Inductor puts around a wrapper on a GPU: alignment of the inputs, and CUDA graphs."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch._inductor import compile_fx, config

from preheat.entry.gpu import CudaGraph, Setting
from preheat.errors import NotLean
from preheat.replay import tensors
from preheat.replay.identity.fingerprint import cells

_STORED_APART = ("device_index", "stack_traces", "constants", "placeholders")


def graph_settings() -> dict[str, Setting]:
    """Returns Inductor's plain settings for CUDA graphs as they are now, or nothing if those are off."""
    if not config.triton.cudagraphs:
        return {}
    named = {name: it for name, it in config.get_config_copy().items() if name.startswith("triton.cudagraph")}
    return {name: it for name, it in named.items() if isinstance(it, Setting)}


def _is_made_by(function: Any, maker: str) -> bool:
    return str(getattr(getattr(function, "__code__", None), "co_qualname", "")).startswith(f"{maker}.<locals>.")


@dataclass
class Layers:
    """What is around the ``call`` of a generated module, whose globals are ``scope``."""

    scope: dict[str, Any]
    aligned: list[int] = field(default_factory=list)
    changed: list[int] = field(default_factory=list)
    graphs: list[CudaGraph] = field(default_factory=list)
    follows_graph: bool = False
    forward_gpu: int | None = None

    def constants(self) -> set[str]:
        return {name for graph in self.graphs for name in graph.constants}


def _cuda_graph(function: Any, partition: int | None, scope: Mapping[str, Any]) -> CudaGraph:
    held = cells(function)
    given = getattr(held["cudagraphify_fn"], "keywords", {})
    if "device_index" not in given:
        raise NotLean("its CUDA graphs are not kept in torch's graph trees")
    names = {id(value): name for name, value in scope.items()}
    if not names.keys() >= set(map(id, given["constants"])):
        raise NotLean("one of its CUDA graphs has a constant that the wrapper does not")
    others = (name for name in inspect.signature(compile_fx.cudagraphify).parameters if name not in _STORED_APART)
    arguments = {name: given[name] for name in others if name in given}
    return CudaGraph(
        partition=partition,
        gpu=tensors.relative_index(given["device_index"]),
        static_inputs=list(held["static_input_idxs"]),
        input_names=[each.name for each in given["placeholders"]],
        outputs=len(given["stack_traces"]),
        constants=[names[id(each)] for each in given["constants"]],
        arguments={name: it if type(it) is bool else list(it) for name, it in arguments.items()},
    )


def around(call: Any) -> Layers:
    """Returns the layers around a compiled graph's function. Raises NotLean for one that is not known."""
    layers, whole = Layers({}), None
    if _is_made_by(call, "align_inputs_from_check_idxs"):
        held = cells(call)
        call, layers.aligned = held["model"], list(held["inputs_to_check"])
        layers.changed = [index for index in layers.aligned if index in held["mutated_input_idxs"]]
    if _is_made_by(call, "maybe_handle_backward_generation"):
        held = cells(call)
        gpu = held["device_index"] if "device_index" in held else held["manager"].device_index
        call, layers.follows_graph, layers.forward_gpu = (
            held["compiled_graph_callable"],
            True,
            tensors.relative_index(gpu),
        )
    if _is_made_by(call, "cudagraphify"):
        whole, call = call, cells(call)["model"]
    scope = layers.scope = getattr(call, "__globals__", {})
    if scope.get("call") != call:
        raise NotLean("Inductor wraps its call")
    layers.graphs += [_cuda_graph(whole, None, scope)] if whole else []
    for number, partition in enumerate(getattr(scope.get("runner"), "partitions", ())):
        if _is_made_by(partition, "cudagraphify"):
            layers.graphs.append(_cuda_graph(partition, number, scope))
            partition = cells(partition)["model"]
        if getattr(partition, "__globals__", None) is not scope:
            raise NotLean("something else than a CUDA graph wraps one of its partitions")
    return layers
