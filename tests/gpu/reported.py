"""Takes reports on the stand-in, and prints what the tests ask of them as one JSON object."""

import json
import os
import sys
import time

import programs
import standin
import torch
from standin import launches

import preheat

measure = preheat.report.measure


def on_cpu():
    with measure() as report:
        torch.ones(3).sum()
    return {"operators": report.total.operators, "started_cuda": torch.cuda.is_initialized()}


def compiled(name):
    """The first of these starts CUDA while it is measured."""
    began = launches.seconds()
    with measure() as report:
        step = programs.named(name)(preheat.compile, "cuda")
        for _ in range(4):
            step()
    (graph,) = report.graphs
    return {
        "hits": report.ranks[0].hits,
        "calls": [graph.calls, graph.backward_calls],
        "forward": graph.forward.seconds,
        "backward": graph.backward.seconds,
        "clock": launches.seconds() - began,
        "notes": report.notes,
    }


library = torch.library.Library("tests", "DEF")
library.define("slow(Tensor x) -> ()")
library.impl("slow", lambda x: launches.spend(100), "CUDA")


def eager():
    x = torch.ones(3, device="cuda")
    with measure() as report:
        torch.ops.tests.slow(x)
    return {name: line.seconds for line in report.uncaptured for name in line.calls}


def own_capture():
    """The capture outlasts a batch of the profiler's events."""
    x, graph = torch.zeros((), device="cuda"), torch.cuda.CUDAGraph()
    with measure() as report:
        with torch.cuda.graph(graph):
            for _ in range(10):
                x.add_(1)
                time.sleep(0.03)
        graph.replay()
        graph.replay()
        value = x.item()
    return {"value": value, "lines": [line.source for line in report.uncaptured], "notes": report.notes}


def fork():
    x = torch.ones(3, device="cuda")
    with measure() as report:
        torch.ops.tests.slow(x)
        if (child := os.fork()) == 0:
            with measure() as own:
                torch.ones(3)
            sys.exit(own.total.operators - 1)
        torch.ops.tests.slow(x)
    return {"status": os.waitpid(child, 0)[1], "seconds": report.total.seconds}


standin.install()
shown = {"on_cpu": on_cpu()} | {name: compiled(name) for name in ("softmax", "training", "graph", "graph_training")}
print(json.dumps(shown | {each.__name__: each() for each in (eager, own_capture, fork)}))
