"""Stores four variants of two models, or times a call that none of them fits. serving.py runs it."""

from __future__ import annotations

import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

import preheat

CALLS, ROUNDS = 200, 50


class Stack(torch.nn.Module):
    def __init__(self, depth: int) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(8, 8) for _ in range(depth))

    def forward(self, x: torch.Tensor, mode: str) -> torch.Tensor:
        if mode == "never":
            x = x + 1
        for layer in self.layers:
            x = layer(x)
        return x


def microseconds(function: Callable[..., Any], x: torch.Tensor) -> float:
    started = time.perf_counter()
    for _ in range(CALLS):
        function(x, "z")
    return (time.perf_counter() - started) / CALLS * 1e6


@torch.no_grad()
def main(phase: str) -> None:
    x, times = torch.ones(2, 8), {}
    for depth in (1, 32):
        model = Stack(depth).eval()
        for mode in "abcd" if phase == "fill" else ():
            preheat.compile(model)(x, mode)
        if phase == "time":
            missing = preheat.compile(model, on_miss="eager")
            rounds = [(microseconds(model, x), microseconds(missing, x)) for _ in range(ROUNDS)]
            times[f"{depth} layer{'s' * (depth > 1)}"] = [statistics.median(each) for each in zip(*rounds, strict=True)]
    if phase == "time" and preheat.stats().eager_calls != 2 * CALLS * ROUNDS:
        raise SystemExit(f"not every call missed: {preheat.stats()}")
    print("RESULT", json.dumps({"microseconds": times}))


if __name__ == "__main__":
    main(sys.argv[1])
