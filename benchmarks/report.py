"""What reports cost: a first compile's time spent on figures, and a program's time while it is measured.

python benchmarks/report.py [--layers 6] [--steps 200] [--dynamic]
"""

from __future__ import annotations

import argparse
import os
import tempfile
import time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--dynamic", action="store_true")
    args = parser.parse_args()

    import torch
    from transformers import BertConfig, BertModel

    import preheat
    from preheat.record.trace import figures

    config = BertConfig(hidden_size=384, num_attention_heads=12, intermediate_size=1536, num_hidden_layers=args.layers)
    model, tokens = BertModel(config).eval().requires_grad_(False), torch.randint(1000, (4, 32))
    counting, of_graph = [], figures.of_graph

    def timed(graph: torch.fx.GraphModule) -> object:
        started = time.perf_counter()
        found = of_graph(graph)
        counting.append(time.perf_counter() - started)
        return found

    def seconds(function: torch.nn.Module, steps: int) -> float:
        started = time.perf_counter()
        for _ in range(steps):
            function(tokens)
        return time.perf_counter() - started

    figures.of_graph = timed
    fast = preheat.compile(model, dynamic=args.dynamic)
    first = seconds(fast, 1)
    assert preheat.stats().compiles, preheat.stats()
    print(f"first compile {first:.1f} s, of which figures {sum(counting):.3f} s ({sum(counting) / first:.1%})")
    for name, function in (("compiled", fast), ("eager", model)):
        plain = seconds(function, args.steps)
        started = time.perf_counter()
        with preheat.report.measure() as report:
            seconds(function, args.steps)
        measured = time.perf_counter() - started
        step = f"{plain / args.steps * 1e3:.2f} ms a step"
        print(
            f"{name}: {step}; {measured / plain:.2f} x when measured; reported as {report.total.seconds / plain:.2f} x"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(PREHEAT_DIR=f"{folder}/store", TORCHINDUCTOR_CACHE_DIR=f"{folder}/torch")
        main()
