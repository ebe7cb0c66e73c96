"""Measures a lookup in a large store, among many models behind one decorator, and with a broken remote store.

Each figure is the first call of a compiled model in a new process: finding, checking and loading its entry, and one
run. The model that is timed was stored first, so it is tried last.
"""

from __future__ import annotations

import argparse
import functools
import json
import shutil
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import machines
import servers

import preheat


def decorated(forward: Any) -> Any:
    @functools.wraps(forward)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    return wrapper


def make_model(family: str, number: int, layers: int) -> Any:
    """Models differ in their class, or in a setting that is read last. Their graph is the same, and compiled once."""
    import torch

    class Model(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.layers = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(layers)))

        @decorated
        def forward(self, x: Any) -> Any:
            y = self.layers(x)
            return y if self.setting != "negate" else -y

    model = (type(f"Model{number}", (Model,), {}) if family == "classes" else Model)()
    model.setting = str(number) if family == "configurations" else ""
    return model


def work(family: str, models: int, layers: int) -> None:
    import torch

    torch.set_grad_enabled(False)
    x, seconds = torch.ones(2, 8), []
    # What is done once in a process is no part of a lookup.
    preheat.compile(lambda x: x @ x.T)(x)
    for number in range(models):
        forward = preheat.compile(make_model(family, number, layers).forward)
        started = time.perf_counter()
        forward(x)
        seconds.append(time.perf_counter() - started)
        if models > 1:
            torch.compiler.reset()
    print("RESULT", json.dumps({"seconds": seconds[0], "counters": vars(preheat.stats())}))


def work_without_remote() -> None:
    """All that a start asks of the remote store, for ten frames that miss."""
    from preheat.entry.records import Entry, Tuning
    from preheat.host import stores

    cache = stores.current()
    assert cache is not None
    for frame in map(str, range(10)):
        cache.fetch(Entry, frame)
        with stores.lease(frame):
            cache.publish(frame, Tuning(files={}), {})
    print("RESULT", json.dumps({"counters": vars(preheat.stats())}))


def pad(folder: Path, total: int) -> None:
    """Copies of the entries that are there, under the keys of other frames."""
    from preheat.entry.digest import of_inputs
    from preheat.entry.records import Entry
    from preheat.store import DirectoryStore
    from preheat.store.cache import Cache

    cache = Cache(DirectoryStore(folder))
    entries = [entry for _, entry in cache.every(Entry)]
    for number in range(len(entries), total):
        cache.publish(of_inputs("padding", number), entries[number % len(entries)], {})


def crowd(folder: Path, total: int) -> None:
    """Newer copies of each entry under its own key, as edits of its code would leave them."""
    import msgspec

    from preheat.entry.records import Entry
    from preheat.store import DirectoryStore
    from preheat.store.cache import Cache

    cache = Cache(DirectoryStore(folder))
    for key, entry in list(cache.every(Entry)):
        for number in range(1, total):
            copy = msgspec.structs.replace(entry, code=str(number), created=entry.created + number)
            cache.publish(key.split("/")[1], copy, {})


def measure(args: argparse.Namespace, root: Path) -> None:
    def start(family: str, models: int, store: Path, **machine: Any) -> dict[str, Any]:
        arguments = (__file__, "--work", family, "--models", models, "--layers", args.layers)
        return machines.run(arguments, store=store, **machine)

    def report(title: str, family: str, store: Path) -> None:
        runs = [start(family, 1, store, compiler=False) for _ in range(args.repeats)]
        for run in runs:
            machines.require_direct_hits(run)
        print(f"{title:48} {1000 * statistics.median(run['seconds'] for run in runs):7.1f} ms", flush=True)

    start("classes", 1, root / "one")
    shutil.copytree(root / "one", root / "padded")
    for total in args.entries:
        pad(root / "padded", total)
        report(f"{total} entries in the store", "classes", root / "padded")
    report("one entry under its key", "classes", root / "one")
    crowd(shutil.copytree(root / "one", root / "crowded"), args.crowd)
    report(f"{args.crowd} entries under its key", "classes", root / "crowded")
    for family, title in (
        ("classes", "classes behind one decorator"),
        ("configurations", "configurations of one class"),
    ):
        start(family, args.models, shutil.copytree(root / "one", root / family))
        report(f"{args.models} {title}", family, root / family)


def measure_outages() -> None:
    """Whole processes, so that importing the client and exiting are counted."""
    arguments = (__file__, "--work", "outage")
    baseline = machines.run(arguments)["process_seconds"]
    for kind in ("redis", "s3"):
        for fault in ("refusing", "stalling", "lying"):
            with servers.broken_server(kind, fault) as variables:
                run = machines.run(arguments, variables=variables | {"PREHEAT_STRICT": "0"})
            cost = 1000 * (run["process_seconds"] - baseline)
            print(f"{f'added by a {fault} {kind} server':48} {cost:7.1f} ms  {run['counters']['remote_failures']}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entries", type=int, nargs="+", default=[100, 10_000])
    parser.add_argument("--models", type=int, default=200)
    parser.add_argument("--crowd", type=int, default=1000)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--only", choices=("lookups", "outages"))
    parser.add_argument("--work", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.work:
        work_without_remote() if args.work == "outage" else work(args.work, args.models, args.layers)
        return
    machines.compile_bytecode()
    if args.only != "outages":
        with tempfile.TemporaryDirectory() as root:
            measure(args, Path(root))
    if args.only != "lookups":
        measure_outages()


if __name__ == "__main__":
    main()
