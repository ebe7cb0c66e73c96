"""Which GPUs a traced graph uses, and whether its compiled form can move to another."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from preheat.entry.target import Target
from preheat.replay.devices import cuda

# These take a device among their positional arguments, where a number is a GPU's index.
_TAKE_A_DEVICE = frozenset(
    {"to", "cuda", "as_tensor", "asarray", "device_put", "pin_memory", "_pin_memory", "is_pinned"}
)


def _nodes(graph: GraphModule) -> Iterator[Node]:
    for module in graph.modules():
        yield from module.graph.nodes if isinstance(module, GraphModule) else ()


def devices_in(graph: GraphModule, inputs: Sequence[Any]) -> set[torch.device]:
    values = [*inputs, *(each for node in _nodes(graph) for each in tree_leaves(node.meta.get("example_value")))]
    with torch._C.DisableTorchFunction():
        return {each.device for each in values if isinstance(each, torch.Tensor)}


def _names_a_gpu(node: Node) -> bool:
    name = str(getattr(node.target, "__name__", node.target)).partition(".")[0]
    home = str(getattr(node.target, "__module__", ""))
    if home.startswith(("torch.cuda", "torch.accelerator")) or (node.op == "call_function" and "_device" in name):
        return True
    as_device = [node.kwargs.get("device"), *(node.args if name in _TAKE_A_DEVICE else ())]
    texts = (each for each in tree_leaves((node.args, node.kwargs)) if type(each) is str)
    # A node may give the index as a dynamic number.
    numbers = (each.meta.get("example_value") if isinstance(each, Node) else each for each in as_device)
    return any(type(each) in (int, torch.SymInt) for each in numbers) or any("cuda:" in each for each in texts)


def target_of(
    host: Target, graph: GraphModule, devices: Collection[torch.device], runs_unseen_code: bool, tie: str
) -> Target:
    """Returns ``host``, with what the graph needs of the GPUs. ``tie`` is a reason that its capture has found."""
    if not (gpus := {device.index for device in devices if device.type == "cuda"}):
        return host
    if gpus != {torch.cuda.current_device()}:
        tie = "it uses another GPU than the current one"
    elif runs_unseen_code:
        tie = "it calls code that Dynamo does not look into"
    elif any(map(_names_a_gpu, _nodes(graph))):
        tie = "its code names or reads a GPU's index"
    needs = cuda.built_for(host, gpus)
    return cuda.tied(needs, tie) if tie else needs
