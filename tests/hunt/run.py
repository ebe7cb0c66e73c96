"""Takes batches of programs through two processes: one fills a store, and one with another hash seed replays."""

import json
import math
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hunt.report import Report

TESTS = Path(__file__).resolve().parents[1]
SOURCE = TESTS.parent / "src"
LARGEST_BATCH = 1250


def _environment(source, folder, hash_seed):
    inherited = {name: text for name, text in os.environ.items() if not name.startswith("PREHEAT_")}
    return inherited | {
        "PYTHONPATH": os.pathsep.join([str(Path(source).resolve()), str(TESTS)]),
        "PYTHONHASHSEED": str(hash_seed),
        "PREHEAT_DIR": str(folder / "store"),
        "PREHEAT_STRICT": "1",
        # Threads do not survive a fork.
        "OMP_NUM_THREADS": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }


def _run_step(step, seed, indices, folder, environment):
    results = folder / f"{step}.jsonl"
    results.touch()
    job = json.dumps({"step": step, "seed": seed, "indices": indices, "results": str(results)})
    command = [sys.executable, "-m", "hunt.worker", job]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"the process that was to {step} ended with {done.returncode}:\n{done.stderr[-4000:]}")
    return [json.loads(line) for line in results.read_text().splitlines()]


def _run_batch(seed, indices, source):
    with tempfile.TemporaryDirectory(prefix="preheat-hunt-") as name:
        folder, hash_seed = Path(name), seed % 2**31
        recorded = _run_step("record", seed, indices, folder, _environment(source, folder, hash_seed + 1))
        usable = [it["index"] for it in recorded if not (it.get("set_aside") or it.get("wrong"))]
        return recorded + _run_step("replay", seed, usable, folder, _environment(source, folder, hash_seed + 2))


def hunt(seed, indices, jobs=1, source=SOURCE):
    """Runs the programs against the preheat in the folder `source`."""
    if not Path(source, "preheat").is_dir():
        raise FileNotFoundError(f"{source} does not hold the package preheat")
    indices = list(indices)
    count = min(len(indices), jobs * math.ceil(len(indices) / (jobs * LARGEST_BATCH)))
    with ThreadPoolExecutor(jobs) as pool:
        batches = pool.map(lambda start: _run_batch(seed, indices[start::count], source), range(count))
        return Report(seed, [outcome for batch in batches for outcome in batch])
