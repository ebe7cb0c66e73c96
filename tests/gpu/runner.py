"""Runs programs on the GPU `DEVICE`, and prints a line of JSON for each: runner.py NAME..."""

import contextlib
import dataclasses
import json
import os
import sys
import traceback

import programs
import standin
import torch
from torch.utils._pytree import tree_leaves

import preheat

CALLS = 4
COUNTERS = ("direct_hits", "graph_hits", "compiles", "eager_fallbacks")


def tracing():
    launches = sys.modules.get("standin.launches")
    return launches.tracing() if launches else contextlib.nullcontext([])


def run(name, device):
    before = dataclasses.asdict(preheat.stats())
    torch.manual_seed(0)
    step = programs.named(name)(preheat.compile, device)
    torch.manual_seed(0)
    on_cpu = programs.named(name)(lambda model, **options: model, "cpu")
    traces = []
    for _ in range(CALLS):
        with tracing() as trace:
            got = tree_leaves(step())
        traces.append([event for event in trace if event[0] != "load"])
        for mine, expected in zip(got, tree_leaves(on_cpu()), strict=True):
            torch.testing.assert_close(mine.cpu(), expected, rtol=1e-3, atol=1e-3)
    after = dataclasses.asdict(preheat.stats())
    return {
        "served": {key: after[key] - before[key] for key in COUNTERS if after[key] != before[key]},
        "traces": traces,
        "imported": sorted({"triton", "torch._dynamo", "torch._inductor"} & sys.modules.keys()),
    }


if __name__ == "__main__":
    if "libcuda" in os.environ.get("LD_PRELOAD", ""):
        standin.install()
    torch.cuda.set_device(device := f"cuda:{os.environ.get('DEVICE', 0)}")
    for name in sys.argv[1:]:
        try:
            result = run(name, device)
        except Exception:
            result = {"error": traceback.format_exc()[-3000:]}
        print("RESULT", json.dumps(result | {"name": name}), flush=True)
