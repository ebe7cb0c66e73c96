"""Exports and imports a large bundle, each in a process of its own, and checks their peak memory.

    python benchmarks/large_bundle.py [--size 1GB] [--blob 4MB] [--limit 200MB]

The blobs are random bytes, so the file is as large as its content. It needs three times that much free disk.
"""

from __future__ import annotations

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from preheat.entry.digest import of_content, of_inputs
from preheat.entry.records import Kernel
from preheat.entry.target import Target
from preheat.settings import parse_bytes
from preheat.store.cache import Cache
from preheat.store.directory import DirectoryStore
from preheat.store.verify import verify

# The process says its own peak: what wait4() reports starts from that of the process which forked it.
MEASURED = """
import re, sys
from preheat.cli import main
status = main()
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
sys.exit(status)
"""


def fill(folder: Path, numbers: range, blob_size: int) -> None:
    cache = Cache(DirectoryStore(folder))
    for number in numbers:
        data = random.Random(number).randbytes(blob_size)
        digest = of_content(data)
        cache.publish(of_inputs(number), Kernel(blobs=[digest], target=Target("", "", "")), {digest: data})


def measure(title: str, *arguments: object) -> int:
    environment = {name: text for name, text in os.environ.items() if not name.startswith("PREHEAT_")}
    started = time.perf_counter()
    command = [sys.executable, "-c", MEASURED, *map(str, arguments)]
    output = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout
    peak = int(output.split()[-1]) * 1024
    print(f"{title:<14}{time.perf_counter() - started:6.1f} s{peak / 1e6:8.0f} MB at most")
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", type=parse_bytes, default="1GB")
    parser.add_argument("--blob", type=parse_bytes, default="4MB", help="size of each blob")
    parser.add_argument("--limit", type=parse_bytes, default="200MB", help="the most memory that a step may take")
    parser.add_argument("--folder", help="where to work (default: the temporary folder)")
    args = parser.parse_args()
    count = -(-args.size // args.blob)
    with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
        source, file, destination = (Path(scratch, name) for name in ("source", "large.bundle", "destination"))
        fill(source, range(count), args.blob)
        peaks = [measure("export", "export", "--dir", source, file)]
        fill(source, range(count, count + 1), args.blob)
        peaks.append(measure("add one blob", "export", "--dir", source, file))
        peaks.append(measure("import", "import", "--dir", destination, "--max-size", 2 * args.size + 10**6, file))
        findings = verify(DirectoryStore(destination))
        if findings.damaged or findings.checked != 2 * (count + 1):
            raise SystemExit(f"the imported store is not the exported one: {findings}")
        verdict = "within" if max(peaks) <= args.limit else "NOT within"
        print(f"a bundle of {file.stat().st_size / 1e6:.0f} MB, {verdict} {args.limit / 1e6:.0f} MB of memory")
    sys.exit(max(peaks) > args.limit)


if __name__ == "__main__":
    main()
