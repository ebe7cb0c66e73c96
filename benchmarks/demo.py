"""A real model three ways: eager, compiled for the first time, and warm on a machine with no compiler."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

from machines import UNDER_PREHEAT, WORKER, compile_bytecode, folder_bytes, require_direct_hits, run
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TimeElapsedColumn
from rich.table import Table
from workloads import TEXT_SHAPES, WORKLOADS


def main() -> None:
    console, workload = Console(), WORKLOADS["minilm"]
    console.print(f"{workload.repository} answers six requests of different shapes, each time in a new process.\n")
    job = ("minilm", workload.download())
    columns = (SpinnerColumn(finished_text="✓"), "{task.description}", BarColumn(20), MofNCompleteColumn())
    compile_bytecode()
    results = {}
    with tempfile.TemporaryDirectory() as root, Progress(*columns, TimeElapsedColumn(), console=console) as progress:
        store = Path(root, "store")
        empty_machine = {"store": store, "copy_store": True, "compiler": False}

        def step(title: str, *arguments: str, **machine: Any) -> dict[str, Any]:
            if not console.is_terminal:
                console.print(f"{title} ...")
            task = progress.add_task(title, total=len(TEXT_SHAPES))
            result = run(arguments, on_progress=lambda done, _: progress.update(task, completed=done), **machine)
            progress.update(task, completed=len(TEXT_SHAPES))
            return result

        start = (WORKER, "start", *job)
        results["eager"] = step("eager", *start, "--eager")
        results["first compile"] = step("first compile (up to a minute)", *UNDER_PREHEAT, *start, store=store)
        results["warm, no compiler"] = step("warm, no compiler", *UNDER_PREHEAT, *start, **empty_machine)
        require_direct_hits(results["warm, no compiler"])
        require_direct_hits(step("answers against eager's", *UNDER_PREHEAT, WORKER, "compare", *job, **empty_machine))
        stored = folder_bytes(store)

    table = Table(box=None)
    table.add_column("")
    for heading in ("ready in", "x eager", "compiles", "direct hits"):
        table.add_column(heading, justify="right")
    for title, result in results.items():
        counts = (str(result["counters"].get(name, "")) for name in ("compiles", "direct_hits"))
        table.add_row(
            title, f"{result['seconds']:.2f} s", f"{result['seconds'] / results['eager']['seconds']:.1f}", *counts
        )
    console.print("", table, f"\nThe answers equal eager's. The store takes {stored / 1e6:.1f} MB.")


if __name__ == "__main__":
    main()
