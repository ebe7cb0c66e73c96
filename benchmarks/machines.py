"""Runs a program as if on a new machine: a new process, empty temporary folders, and perhaps no compiler."""

from __future__ import annotations

import compileall
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import preheat

WORKER = str(Path(__file__).with_name("worker.py"))
UNDER_PREHEAT = ("-m", "preheat", "run")


def compile_bytecode() -> None:
    """As installing does. A checkout may have none, and would compile preheat's source in every process."""
    compileall.compile_dir(Path(preheat.__file__).parent, quiet=1)


def folder_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def environment(variables: Mapping[str, str] | None) -> dict[str, str]:
    """An empty value takes a variable away."""
    own = {name: text for name, text in os.environ.items() if not name.startswith(("PREHEAT_", "TORCHINDUCTOR_"))}
    return {name: text for name, text in {**own, **(variables or {})}.items() if text}


def command(*arguments: object, variables: Mapping[str, str] | None = None) -> str:
    line = [sys.executable, "-m", "preheat", *map(str, arguments)]
    return subprocess.run(line, env=environment(variables), check=True, stdout=subprocess.PIPE, text=True).stdout


def run(
    arguments: Sequence[object],
    *,
    temporary: Path | None = None,
    store: Path | None = None,
    copy_store: bool = False,
    compiler: bool = True,
    variables: Mapping[str, str] | None = None,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> dict[str, Any]:
    """The program's RESULT line, with its whole time and peak memory. ``temporary`` holds torch's disk caches."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as errors:
        folder = temporary or Path(scratch, "tmp")
        folder.mkdir(exist_ok=True)
        if store is not None and copy_store:
            store = shutil.copytree(store, Path(scratch, "store"))
        env = {"TMPDIR": str(folder), "PREHEAT_DIR": str(store or Path(scratch, "store")), "PREHEAT_STRICT": "1"}
        env["TRITON_HOME"] = str(folder)
        env |= {} if compiler else {"PATH": scratch, "CXX": str(Path(scratch, "no-compiler"))}
        env = environment({**env, **(variables or {})})
        started, result, printed = time.perf_counter(), None, []
        argv = [sys.executable, *map(str, arguments)]
        with subprocess.Popen(argv, env=env, stdout=subprocess.PIPE, stderr=errors, text=True) as process:
            assert process.stdout is not None
            for line in process.stdout:
                word, _, rest = line.partition(" ")
                if word == "PROGRESS":
                    on_progress(*map(int, rest.split()))
                elif word == "RESULT":
                    result = json.loads(rest)
                else:
                    printed.append(line)
            _, status, usage = os.wait4(process.pid, 0)
        if status or result is None:
            errors.seek(0)
            raise SystemExit(f"{' '.join(argv)} failed:\n{errors.read()[-4000:]}")
        return {
            **result,
            "printed": "".join(printed),
            "process_seconds": time.perf_counter() - started,
            "peak_bytes": usage.ru_maxrss * 1024,
        }


def require_direct_hits(result: Mapping[str, Any]) -> None:
    """A fallback to eager would give the right answers in eager's time, and prove nothing."""
    counters = result["counters"]
    if not counters["direct_hits"] or counters["misses"]:
        raise SystemExit(f"the warm start was not all direct hits: {counters}")
