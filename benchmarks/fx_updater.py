"""Measures one update after one edit in a large graph: preheat's updater, torch's, and a full propagation."""

from __future__ import annotations

import argparse
import gc
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.table import Table
from torch._inductor.fx_utils import FakeTensorUpdater as TorchUpdater
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.passes.fake_tensor_prop import FakeTensorProp

from preheat import fx

aten = torch.ops.aten
OURS, TORCH = "preheat", "torch"
GOAL = 10


def build(nodes: int, mode: FakeTensorMode) -> GraphModule:
    """A stack of residual blocks, with views, products and pointwise operators."""
    graph = Graph()
    x, weight = graph.placeholder("x"), graph.placeholder("weight")
    while len(graph.nodes) < nodes:
        hidden = graph.call_function(aten.mm.default, (x, graph.call_function(aten.permute.default, (weight, [1, 0]))))
        hidden = graph.call_function(aten.view.default, (graph.call_function(aten.relu.default, (hidden,)), [8, 16]))
        x = graph.call_function(aten.add.Tensor, (x, hidden))
    graph.output((x,))
    module = GraphModule(torch.nn.Module(), graph)
    FakeTensorProp(module, mode).propagate(torch.empty(8, 16), torch.empty(16, 16))
    return module


def swap_operator(node: Node) -> None:
    node.target = aten.tanh.default


def insert_operator(node: Node) -> None:
    with node.graph.inserting_after(node):
        added = node.graph.call_function(aten.sigmoid.default, (node,))
    node.replace_all_uses_with(added, lambda user: user is not added)


EDITS = {"swap an operator": swap_operator, "insert an operator": insert_operator}


def timed(function: Callable[[], Any]) -> tuple[float, Any]:
    gc.collect()
    started = time.process_time()
    result = function()
    return time.process_time() - started, result


def layouts(module: GraphModule) -> list[Any]:
    values = [node.meta["val"] for node in module.graph.nodes if node.op != "output"]
    return [(each.shape, each.stride(), each.dtype) for each in values]


def measure(nodes: int, repeats: int) -> dict[str, dict[str, float]]:
    mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)
    modules = {name: build(nodes, mode) for name in (OURS, TORCH)}
    seconds: dict[str, dict[str, float]] = {"make the updater": {}}
    seconds["make the updater"][OURS], ours = timed(lambda: fx.FakeTensorUpdater(modules[OURS]))
    seconds["make the updater"][TORCH], theirs = timed(lambda: TorchUpdater(modules[TORCH]))
    with V.set_fake_mode(mode):
        for title, edit in EDITS.items():
            seconds[title] = {}
            for name, update in ((OURS, ours.update), (TORCH, theirs.incremental_update)):
                places = modules[name].graph.find_nodes(op="call_function", target=aten.relu.default)
                samples = []
                for node in places[:: max(1, len(places) // repeats)][:repeats]:
                    edit(node)
                    samples.append(timed(update)[0])
                seconds[title][name] = statistics.median(samples)
    incremental = layouts(modules[OURS])
    full = FakeTensorProp(modules[OURS], mode)
    seconds["full propagation"] = {TORCH: timed(lambda: full.propagate(torch.empty(8, 16), torch.empty(16, 16)))[0]}
    if not incremental == layouts(modules[OURS]) == layouts(modules[TORCH]):
        raise SystemExit("the updaters disagree with a full propagation")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=10_000)
    parser.add_argument("--repeats", type=int, default=9, help="edits of each kind, spread over the graph")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    options = parser.parse_args()
    if options.repeats < 1 or options.nodes < 10 * options.repeats:
        parser.error("there must be at least one repeat, and ten nodes for each")
    # Both updaters import and cache things on first use.
    measure(50, 1)
    seconds = measure(options.nodes, options.repeats)
    table = Table("", OURS, TORCH, "ratio", title=f"CPU time, {options.nodes:,} nodes, torch {torch.__version__}")
    for title, row in seconds.items():
        cells = [f"{row[name] * 1000:.1f} ms" if name in row else "" for name in (OURS, TORCH)]
        table.add_row(title, *cells, f"{row[TORCH] / row[OURS]:.1f} x" if OURS in row else "")
    Console().print(table)
    if options.json:
        options.json.write_text(json.dumps({"nodes": options.nodes, "torch": torch.__version__, "seconds": seconds}))
    if options.nodes >= 10_000 and any(seconds[title][TORCH] < GOAL * seconds[title][OURS] for title in EDITS):
        raise SystemExit(f"an update is less than {GOAL} times as fast as torch's")


if __name__ == "__main__":
    main()
