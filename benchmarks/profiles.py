"""Measures what a shape profile gains."""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

from machines import UNDER_PREHEAT, WORKER, command, compile_bytecode, require_direct_hits, run
from workloads import WORKLOADS

PROFILED = str(Path(__file__).with_name("profiled.py"))
BUILD = ("-m", "preheat", "build")


def carried_over(root: Path, *program: object) -> Path:
    """Profiles a program where there is no compiler, and gives an otherwise empty store that has imported the file."""
    run((*UNDER_PREHEAT, "--on-miss", "eager", *program), store=root / "served", compiler=False)
    command("profile", "export", root / "profile.json", "--dir", root / "served")
    command("profile", "import", root / "profile.json", "--dir", root / "store")
    return root / "store"


def cold_start(root: Path) -> None:
    start = (WORKER, "start", "minilm", WORKLOADS["minilm"].download())
    ours = run((*UNDER_PREHEAT, *start), store=carried_over(root, *start))
    theirs = run(start)
    print(
        f"MiniLM's six requests, cold: torch.compile {theirs['seconds']:.1f} s; with a profile {ours['seconds']:.1f} s "
        f"and {ours['counters']['compiles']} graphs, {ours['seconds'] / theirs['seconds']:.2f} x"
    )


def hot_shape(root: Path) -> None:
    store = carried_over(root, PROFILED, "softmax")
    print(run((*BUILD, PROFILED, "softmax", "--requests", 1), store=store)["printed"], end="")
    result = run((PROFILED, "softmax-against-torch"), store=store)
    require_direct_hits(result)
    times = f"torch.compile {result['torch'] * 1e3:.2f} ms, preheat {result['preheat'] * 1e3:.2f} ms"
    print(f"Normalise and softmax at 4096 x 256: {times}, {1 / result['ratio']:.2f} x as fast")


def further_requests(root: Path) -> None:
    serve = (PROFILED, "serve", "--model", WORKLOADS["minilm"].download())
    store = carried_over(root, *serve)
    built = run((*BUILD, *serve, "--requests", 1), store=store)
    print(built["printed"], end="")
    result = run((*UNDER_PREHEAT, "--on-miss", "error", *serve, "--seed", 1), store=store, compiler=False)
    require_direct_hits(result)
    print(
        f"MiniLM built from 1,000 requests in {built['process_seconds']:.0f} s served 1,000 others "
        f"with {result['counters']['direct_hits']} variants and no miss"
    )


def side_by_side(root: Path) -> None:
    program = (PROFILED, "four-kinds", "--model", WORKLOADS["minilm"].download())
    seconds = []
    for name, flags in (("in turn", ["--in-turn"]), ("side by side", [])):
        (root / name).mkdir()
        store = carried_over(root / name, *program)
        built = run((*BUILD, "--static-budget", 0, *program, "--requests", 1, *flags), store=store)
        seconds.append(built["process_seconds"])
        print(f"MiniLM, {built['counters']['compiles']} variants {name}: {seconds[-1]:.0f} s")
    print(f"Side by side takes {seconds[1] / seconds[0]:.2f} x as long")


def main() -> None:
    parts = {"cold": cold_start, "hot": hot_shape, "further": further_requests, "side-by-side": side_by_side}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)} (default: all)")
    chosen = parser.parse_args().parts
    if unknown := set(chosen) - set(parts):
        parser.error(f"no such part: {', '.join(unknown)}")
    compile_bytecode()
    for name in chosen or parts:
        with tempfile.TemporaryDirectory() as root:
            parts[name](Path(root))


if __name__ == "__main__":
    main()
