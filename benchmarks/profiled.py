"""The programs that profiles.py measures. Each prints a line of JSON."""

from __future__ import annotations

import argparse
import json
import random
import types
from typing import Any

import torch
from worker import counters, in_turns
from workloads import WORKLOADS, tokens

HOT = (4096, 256)


def normalise_and_softmax(x: torch.Tensor) -> torch.Tensor:
    return torch.softmax((x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + 1e-5), -1)


def _call_as_a_service_would(function: Any, requests: int) -> None:
    for shape in [(4, 20), (6, 24), *[HOT] * 50][:requests]:
        x = torch.randn(shape)
        torch.testing.assert_close(function(x), normalise_and_softmax(x))


def softmax(args: argparse.Namespace) -> dict[str, Any]:
    _call_as_a_service_would(torch.compile(normalise_and_softmax), args.requests)
    return {}


def softmax_against_torch(args: argparse.Namespace) -> dict[str, Any]:
    import preheat

    # Code of its own, so that neither sees what the other has traced.
    twin = types.FunctionType(normalise_and_softmax.__code__.replace(co_name="twin"), globals())
    rivals, x = (torch.compile(twin), preheat.compile(normalise_and_softmax)), torch.randn(HOT)
    for each in rivals:
        _call_as_a_service_would(each, args.requests)
    return in_turns([lambda each=each: each(x) for each in rivals], 5)


def serve(args: argparse.Namespace) -> dict[str, Any]:
    """Mostly single sentences; log-normal lengths with a median of 22 tokens, padded to the longest of the batch."""
    model, rng = torch.compile(WORKLOADS["minilm"].load(args.model)), random.Random(args.seed)
    with torch.no_grad():
        for _ in range(args.requests):
            batch = rng.choices([1, 2, 3, 4, 8, 16], [60, 15, 8, 10, 5, 2])[0]
            model(**tokens(batch, max(min(256, 2 + int(rng.lognormvariate(3, 0.7))) for _ in range(batch))))
    return {}


def four_kinds(args: argparse.Namespace) -> dict[str, Any]:
    """A batch or a length of 1 needs a variant of its own."""
    if args.in_turn:
        from preheat.host import capacity

        capacity.compiles_at_once = lambda: 1
    model = torch.compile(WORKLOADS["minilm"].load(args.model))
    with torch.no_grad():
        for shape in [(2, 8), (3, 9), (1, 8), (1, 9), (2, 1), (3, 1), (1, 1)][: args.requests]:
            model(**tokens(*shape))
    return {}


def main() -> None:
    tasks = {each.__name__.replace("_", "-"): each for each in (softmax, softmax_against_torch, serve, four_kinds)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=list(tasks))
    parser.add_argument("--model")
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--in-turn", action="store_true", help="build as if there were room for one compile")
    args = parser.parse_args()
    print("RESULT", json.dumps(tasks[args.task](args) | {"counters": counters()}))


if __name__ == "__main__":
    main()
