"""Measures start-up on a GPU, as startup.py does on a CPU."""

from __future__ import annotations

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

import torch
from gpu_workloads import GPU_WORKLOADS, STAND_IN
from machines import compile_bytecode
from startup import console, measure, show


def use_stand_in(folder: Path) -> None:
    """Makes the processes that this one starts run on the stand-in."""
    sys.path.append(home := str(Path(__file__).parents[1] / "tests" / "gpu"))
    import standin

    os.environ |= standin.build(folder) | {STAND_IN: home}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(GPU_WORKLOADS)} (default: all)"
    )
    parser.add_argument("--repeats", type=int, default=3, help="runs of eager and of the warm start (default: 3)")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(GPU_WORKLOADS):
        parser.error(f"no such workload: {', '.join(unknown)}")
    if torch.version.cuda is None:
        parser.error(f"torch {torch.__version__} is not built for CUDA")
    compile_bytecode()
    results, is_real = {}, torch.cuda.is_available()
    with tempfile.TemporaryDirectory() as scratch:
        if not is_real:
            console.print("There is no GPU, so this rehearses with tiny models on the stand-in, and gives no times.")
            use_stand_in(Path(scratch))
        for name in args.workloads or GPU_WORKLOADS:
            workload, root = GPU_WORKLOADS[name], Path(scratch, name)
            result = measure(name, workload.write_config(root / "model"), args.repeats if is_real else 1, True, root)
            if not is_real:
                console.print(f"{name}: direct hits only, and answers equal to eager's")
                continue
            results[name] = result
            show(f"{workload.title}, on {torch.cuda.get_device_name()}", result)
            if args.json:
                args.json.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
