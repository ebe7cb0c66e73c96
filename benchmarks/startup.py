"""Measures how soon real models answer: eager, torch.compile with each of its caches, and preheat."""

from __future__ import annotations

import argparse
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

from machines import UNDER_PREHEAT, WORKER, command, compile_bytecode, folder_bytes, require_direct_hits, run
from rich.console import Console
from rich.table import Table
from servers import redis_server, s3_server
from workloads import WORKLOADS

MEASURES = ("seconds", "process_seconds", "peak_bytes")
COLD, DISK, MEGA = (f"torch.compile, {route}" for route in ("cold", "warm disk cache", "Mega-Cache"))
SHIPPED = ("minilm",)
console = Console(width=110)


def measure(name: str, folder: str, args: argparse.Namespace, root: Path) -> dict[str, Any]:
    repeats, rivals = args.repeats, not args.without_torch
    job = (name, folder)
    start = (WORKER, "start", *job)
    disk, mega, store = root / "disk", root / "mega.bin", root / "store"
    routes: dict[str, dict[str, Any]] = {}

    def step(title: str, *arguments: object, **machine: Any) -> dict[str, Any]:
        console.print(f"  {name}: {title}", style="dim")
        variables = machine.pop("variables", {}) | ({"PREHEAT_REGIONS": "auto"} if args.regions else {})
        return run(arguments, variables=variables, **machine)

    first = step("preheat, first compile", *UNDER_PREHEAT, *start, store=store)
    if rivals:
        routes[COLD] = step(COLD, *start, *["--save-mega", mega] * (not args.without_caches), temporary=disk)
    if rivals and not args.without_caches:
        routes[DISK] = step(DISK, *start, temporary=disk) | {"stored_bytes": folder_bytes(disk)}
        routes[MEGA] = step(MEGA, *start, "--load-mega", mega) | {"stored_bytes": mega.stat().st_size}
    routes["preheat, first compile"] = first
    empty_machine = {"store": store, "copy_store": True, "compiler": False}
    require_direct_hits(step("answers against eager's", *UNDER_PREHEAT, WORKER, "compare", *job, **empty_machine))
    eager, warm = [], []
    for _ in range(repeats):
        eager.append(step("eager", *start, "--eager"))
        warm.append(step("preheat, warm", *UNDER_PREHEAT, *start, **empty_machine))
        require_direct_hits(warm[-1])
    routes = {"eager": _median(eager), **routes, "preheat, warm, no compiler": _median(warm)}
    routes["preheat, warm, no compiler"]["stored_bytes"] = folder_bytes(store)
    if name in SHIPPED:
        routes |= _shipped(step, start, store, repeats, root)
    if not rivals:
        return {"routes": routes}
    steady = step("steady state", WORKER, "steady", *job, temporary=disk, store=store)
    require_direct_hits(steady)
    return {"routes": routes, "steady": steady, "first_compile_ratio": first["seconds"] / routes[COLD]["seconds"]}


def _shipped(step: Any, start: tuple[Any, ...], store: Path, repeats: int, root: Path) -> dict[str, dict[str, Any]]:
    """Starts with an empty local store and no compiler."""
    bundle, routes = root / "model.bundle", {}
    command("export", bundle, "--dir", store)

    def median_of(title: str, *arguments: object, **machine: Any) -> dict[str, Any]:
        runs = [step(title, *UNDER_PREHEAT, *start, *arguments, compiler=False, **machine) for _ in range(repeats)]
        for each in runs:
            require_direct_hits(each)
        return _median(runs)

    routes["preheat, from a bundle"] = median_of("bundle", "--bundle", bundle) | {"stored_bytes": bundle.stat().st_size}
    for title, server in (("Redis", redis_server), ("S3", s3_server)):
        with server() as variables:
            command("push", "--dir", store, variables=variables)
            routes[f"preheat, from {title}"] = median_of(title, variables=variables)
    return routes


def _median(runs: list[dict[str, Any]]) -> dict[str, Any]:
    return {key: statistics.median(each[key] for each in runs) for key in MEASURES}


def show(title: str, result: dict[str, Any]) -> None:
    table = Table(title=title, title_justify="left", box=None)
    table.add_column("")
    for heading in ("ready s", "x eager", "process s", "x eager", "peak MB", "x eager", "stored MB"):
        table.add_column(heading, justify="right")
    eager = result["routes"]["eager"]
    for route, figures in result["routes"].items():
        cells = []
        for key in MEASURES:
            cells += [f"{figures[key] / 1e6:.0f}" if key == "peak_bytes" else f"{figures[key]:.2f}"]
            cells += [f"{figures[key] / eager[key]:.2f}"]
        table.add_row(route, *cells, f"{figures['stored_bytes'] / 1e6:.1f}" if "stored_bytes" in figures else "")
    console.print(table)
    if "steady" not in result:
        return
    first, steady = result["first_compile_ratio"], result["steady"]["ratio"]
    console.print(f" preheat against torch.compile: first compile {first:.2f} x, steady state {steady:.3f} x\n")


def measure_tiny(root: Path) -> dict[str, Any]:
    machine = {"store": root / "store", "temporary": root / "disk"}
    run((WORKER, "tiny"), **machine)
    result = run((WORKER, "tiny"), **machine)
    require_direct_hits(result)
    costs = f"torch.compile {result['torch'] * 1e6:.1f} us, preheat {result['preheat'] * 1e6:.1f} us"
    console.print(f"One call of a tiny function: {costs}")
    return result


def main() -> None:
    choices = [*WORKLOADS, "tiny"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(choices)} (default: all)")
    parser.add_argument("--repeats", type=int, default=5, help="runs of eager and of the warm start (default: 5)")
    parser.add_argument("--without-torch", action="store_true", help="leave out torch.compile and its caches")
    parser.add_argument("--without-caches", action="store_true", help="leave out torch's caches alone")
    parser.add_argument("--regions", action="store_true", help='compile with regions="auto"')
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(choices):
        parser.error(f"no such workload: {', '.join(unknown)}")
    compile_bytecode()
    results = {}
    for name in args.workloads or choices:
        with tempfile.TemporaryDirectory() as root:
            results[name] = (
                measure_tiny(Path(root))
                if name == "tiny"
                else measure(name, WORKLOADS[name].download(), args, Path(root))
            )
        if name != "tiny":
            show(WORKLOADS[name].title, results[name])
        if args.json:
            args.json.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
