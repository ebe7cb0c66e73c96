"""One measured process. It prints a line of JSON. Under `preheat run`, its torch.compile is preheat's."""

from __future__ import annotations

import argparse
import dataclasses
import importlib
import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from gpu_workloads import GPU_WORKLOADS, STAND_IN
from workloads import WORKLOADS, Workload

EVERY_WORKLOAD = WORKLOADS | GPU_WORKLOADS


def uncompiled(model: Any, **options: Any) -> Any:
    return model


def counters() -> dict[str, Any]:
    preheat = sys.modules.get("preheat")
    return dataclasses.asdict(preheat.stats()) if preheat else {}


def start(workload: Workload, args: argparse.Namespace) -> dict[str, Any]:
    """From model loaded to every request answered."""
    model = workload.load(args.folder)
    started = time.perf_counter()
    if args.load_mega:
        torch.compiler.load_cache_artifacts(args.load_mega.read_bytes())
    if args.bundle:
        importlib.import_module("preheat.bundle").load(args.bundle)
    requests = workload.requests(model, uncompiled if args.eager else torch.compile)
    for number, request in enumerate(requests, 1):
        request()
        print(f"PROGRESS {number} {len(requests)}", flush=True)
    seconds = time.perf_counter() - started
    if args.save_mega:
        args.save_mega.write_bytes(torch.compiler.save_cache_artifacts()[0])
    return {"seconds": seconds, "counters": counters()}


def largest_float(answer: Any) -> float:
    """It is 0 for tokens, which must match exactly."""
    tensors = answer.values() if isinstance(answer, Mapping) else [answer]
    return max((each.abs().max().item() for each in tensors if each.is_floating_point()), default=0)


def compare(workload: Workload, args: argparse.Namespace) -> dict[str, Any]:
    """Raises unless every answer equals eager's in type and value."""
    compiled = workload.requests(workload.load(args.folder), torch.compile)
    eager = workload.requests(workload.load(args.folder), uncompiled)
    for request, reference in zip(compiled, eager, strict=True):
        got, expected = request(), reference()
        if type(got) is not type(expected):
            raise AssertionError(f"got a {type(got)} in place of a {type(expected)}")
        torch.testing.assert_close(got, expected, rtol=0, atol=workload.rounding * largest_float(expected))
    return {"counters": counters()}


def in_turns(rivals: Sequence[Callable[[], Any]], seconds: float) -> dict[str, Any]:
    """Times two functions turn about, so that a change in the machine's speed falls on both."""
    times: list[list[float]] = [[], []]
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline or len(times[0]) < 10:
        for index in (0, 1) if len(times[0]) % 2 else (1, 0):
            started = time.perf_counter()
            rivals[index]()
            times[index].append(time.perf_counter() - started)
    ratio = statistics.median(ours / theirs for theirs, ours in zip(*times, strict=True))
    return {"torch": statistics.median(times[0]), "preheat": statistics.median(times[1]), "ratio": ratio}


def steady(workload: Workload, args: argparse.Namespace) -> dict[str, Any]:
    """torch.compile against replayed entries, in one process and on the same weights."""
    import preheat

    model = workload.load(args.folder)
    # generate() is reached by patching the model, so there each needs its own.
    models = [model, workload.load(args.folder) if args.workload == "generate" else model]
    rounds = []
    for each, compile in zip(models, (torch.compile, preheat.compile), strict=True):
        requests = workload.requests(each, compile)
        rounds.append(lambda requests=requests: [request() for request in requests])
        rounds[-1]()
        rounds[-1]()
    return in_turns(rounds, 12) | {"counters": counters()}


def tiny() -> dict[str, Any]:
    import preheat

    def ours(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return x * y + 1

    def theirs(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return x * y + 1

    x, y, calls = torch.ones(4), torch.ones(4), 1000
    rounds = [lambda f=f: [f(x, y) for _ in range(calls)] for f in (torch.compile(theirs), preheat.compile(ours))]
    for each in rounds:
        each()
    result = in_turns(rounds, 3)
    return {name: result[name] / calls for name in ("torch", "preheat")} | {"counters": counters()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["start", "compare", "steady", "tiny"])
    parser.add_argument("workload", nargs="?", choices=list(EVERY_WORKLOAD))
    parser.add_argument("folder", nargs="?")
    parser.add_argument("--eager", action="store_true")
    parser.add_argument("--bundle", type=Path)
    parser.add_argument("--load-mega", type=Path)
    parser.add_argument("--save-mega", type=Path)
    args = parser.parse_args()
    if STAND_IN in os.environ:
        sys.path.append(os.environ[STAND_IN])
        importlib.import_module("standin").install()
    tasks = {"start": start, "compare": compare, "steady": steady}
    result = tiny() if args.task == "tiny" else tasks[args.task](EVERY_WORKLOAD[args.workload], args)
    print("RESULT", json.dumps(result))


if __name__ == "__main__":
    main()
