"""Measures what a call of a replayed variant costs beside torch.compile's, for deep models of tiny layers."""

from __future__ import annotations

import argparse
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import machines

CALLS = 50


def work(layers: int) -> dict[str, Any]:
    import torch
    from worker import in_turns

    import preheat

    class Model(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.layers = torch.nn.ModuleList(torch.nn.Linear(4, 4) for _ in range(layers))

    # Two functions, so that neither has to pass over the other's variants.
    def theirs(model: Model, x: torch.Tensor, negate: bool) -> torch.Tensor:
        for layer in model.layers:
            x = layer(x)
        return -x if negate else x

    ours = type(theirs)(theirs.__code__.replace(co_name="ours"), globals())
    torch.set_grad_enabled(False)
    model, x = Model(), torch.ones(2, 4)
    compiled = [torch.compile(theirs), preheat.compile(ours)]
    for each in compiled:
        for negate in (True, False) * CALLS:
            each(model, x, negate)

    def timed(rounds: list[Callable[[], Any]]) -> dict[str, float]:
        result = in_turns(rounds, 1.5)
        return result | {name: result[name] / CALLS for name in ("torch", "preheat")}

    def guard(function: Any, passes: bool) -> Callable[[], Any]:
        local = {"model": model, "x": x, "negate": False}
        variants = torch._C._dynamo.eval_frame._debug_get_cache_entry_list(function.__code__)
        check = next(it.guard_manager.check for it in variants if it.guard_manager.check(local) == passes)
        return lambda: [check(local) for _ in range(CALLS)]

    def calls(each: Any) -> Callable[[], Any]:
        return lambda: [each(model, x, negate) for negate in (True, False) * (CALLS // 2)]

    return {
        "a passing guard": timed([guard(theirs, True), guard(ours, True)]),
        "a failing guard": timed([guard(theirs, False), guard(ours, False)]),
        "a call, two variants in turn": timed(list(map(calls, compiled))),
        "counters": vars(preheat.stats()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[32, 320])
    parser.add_argument("--keep", type=Path, help="keep the store and torch's caches here, for a quicker next run")
    parser.add_argument("--work", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.work:
        print("RESULT", json.dumps(work(*args.layers)))
        return
    with tempfile.TemporaryDirectory() as scratch:
        root = args.keep or Path(scratch)
        for layers in args.layers:
            command, machine = (__file__, "--work", "--layers", layers), {"store": root / "store", "temporary": root}
            if not (result := machines.run(command, **machine))["counters"]["direct_hits"]:
                result = machines.run(command, **machine)
            machines.require_direct_hits(result)
            for title, it in result.items():
                if isinstance(it, dict) and "ratio" in it:
                    times = f"{it['preheat'] * 1e6:7.1f} us against {it['torch'] * 1e6:7.1f}"
                    print(f"{layers:4} layers, {title:30} {times}: {it['ratio']:.2f} x", flush=True)


if __name__ == "__main__":
    main()
