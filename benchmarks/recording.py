"""Measures what recording costs a call, and what a profile at its limits costs a plan and a serving process."""

from __future__ import annotations

import argparse
import itertools
import json
import random
import resource
import statistics
import tempfile
import time
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from machines import command, compile_bytecode, require_direct_hits, run

import preheat
from preheat.profile import live, model, planner
from preheat.profile.histogram import Count, Shape
from preheat.profile.model import FrameId, FrameProfile, Profile, Run
from preheat.profile.storage import ProfileStore
from preheat.store.cache import Cache
from preheat.store.directory import DirectoryStore

FRAMES, RUNS, SHAPES = 20, 256, 256
JOB = {"PREHEAT_JOB": "serve"}
# Long enough for the first two saves, which come after 2 and 6 s.
SECONDS = 9


def step(x: Any, cache: list[Any]) -> Any:
    """Does next to nothing with 32 tensors that grow at each step, so that recording weighs as much as it can."""
    for each in cache:
        x = x + each[-1]
    return x


def _decoder(compile: Callable[..., Any]) -> Callable[[], float]:
    """Returns a function that makes the next step of the loop, and returns the seconds that the call took."""
    import torch

    torch.set_grad_enabled(False)
    # Code of its own, so that neither rival sees what the other has traced.
    own = types.FunctionType(step.__code__.replace(co_name=f"{compile.__module__[:5]}_step"), globals())
    function, lengths = compile(own, dynamic=True), itertools.cycle(range(20, 4096))
    x, buffers = torch.ones(8), [torch.ones(4096, 8) for _ in range(32)]

    def one_step() -> float:
        length = next(lengths)
        cache = [each[:length] for each in buffers]
        started = time.perf_counter()
        function(x, cache)
        return time.perf_counter() - started

    one_step()
    return one_step


def compile_step() -> dict[str, Any]:
    _decoder(preheat.compile)
    return {}


def against_torch() -> dict[str, Any]:
    """Takes turns of 50 steps. All CPU time of other threads is charged to preheat."""
    import torch

    theirs = _decoder(torch.compile)
    rivals, spent, rounds = (theirs, _decoder(preheat.compile)), [0.0, 0.0], 0
    others, deadline = time.process_time() - time.thread_time(), time.perf_counter() + SECONDS
    while time.perf_counter() < deadline:
        rounds += 1
        for index in (0, 1) if rounds % 2 else (1, 0):
            spent[index] += sum(rivals[index]() for _ in range(50))
    spent[1] += time.process_time() - time.thread_time() - others
    return {"torch": spent[0] / rounds / 50, "preheat": spent[1] / rounds / 50}


def longest_call() -> dict[str, Any]:
    one_step, times = _decoder(preheat.compile), []
    deadline = time.perf_counter() + SECONDS
    while time.perf_counter() < deadline:
        times.append(one_step())
    return {"longest": max(times), "median": statistics.median(times), "calls": len(times)}


def _cpu_seconds(action: Callable[[], object]) -> float:
    started = time.process_time()
    action()
    return time.process_time() - started


def serve() -> dict[str, Any]:
    """The two things that a serving process does with the profile: plan for a compile or a warm-up, and save."""
    _decoder(preheat.compile)

    def plan(frames: range) -> None:
        for number in frames:
            planner.variants_of("", live.stored().find(FrameId(f"serve.part{number}"), {}).frame)

    first, others = (_cpu_seconds(lambda it=it: plan(it)) for it in (range(1), range(1, FRAMES)))
    return {"one": first, "all": first + others, "save": _cpu_seconds(preheat.flush)}


def statement() -> dict[str, Any]:
    """The one statement that recording adds to a call, on its own."""
    import torch

    from preheat.runtime.observe.calls import EntryFrame

    top, nothing = EntryFrame(lambda x, y: x, ()), torch.empty((), device="meta")
    pair, calls = (torch.ones(8, 32), torch.ones(8, 32)), 200_000
    same = _cpu_seconds(lambda: any(top.record(pair, {}) for _ in range(calls))) / calls
    spent, resident = 0.0, []
    for rows in range(2, 1002):
        shapes = [nothing.expand(rows, columns) for columns in range(2, 1002)]
        spent += _cpu_seconds(lambda shapes=shapes: any(top.record((it, it), {}) for it in shapes))
        resident.append(int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize())
    # A call that is being counted at the moment when a save begins may be left out.
    assert 0 <= calls + 10**6 - preheat.profile.current().calls < 10
    return {"same": same, "distinct": spent / 10**6, "growth": resident[-1] - resident[200]}


def _runs_at_the_limits() -> list[Profile]:
    """Each run has two inputs of 256 random shapes in each frame."""
    rng, every = random.Random(0), list(itertools.product(range(1, 33), range(2, 513)))

    def rows() -> dict[Any, Count]:
        shapes = (Shape((batch, length)) for batch, length in rng.sample(every, SHAPES))
        return {(("L['ids']", it), ("L['mask']", it)): Count(rng.randint(1, 50)) for it in shapes}

    inputs = model.seen_in(rows())
    names = [FrameId(f"serve.part{number}") for number in range(FRAMES)]
    return [
        Profile({it: FrameProfile(inputs, {f"20260101T{number:06}-00": Run(1.7e9, None, rows())}) for it in names})
        for number in range(RUNS)
    ]


def _fill(store: Path, runs: list[Profile]) -> None:
    """Saves the runs as their processes would have, and leaves so many records that the next process merges them."""
    profiles = ProfileStore(Cache(DirectoryStore(store)), "serve", "")
    for number, each in enumerate(runs):
        profiles.add(each, f"20260101T{number:06}-00")
        if number < RUNS - 16:
            profiles.compact(share=False)
    assert len(profiles.keys()) >= 32


def _warm(task: Callable[[], object], store: Path, **variables: str) -> dict[str, Any]:
    result = run((__file__, task.__name__), store=store, copy_store=True, variables=JOB | variables)
    require_direct_hits(result)
    return result


def measure(store: Path) -> None:
    run((__file__, "compile_step"), store=store, variables=JOB | {"PREHEAT_RECORD": "off"})
    result = _warm(against_torch, store)
    print(
        f"A decoding step: torch.compile {result['torch'] * 1e6:.0f} us, preheat with recording "
        f"{result['preheat'] * 1e6:.0f} us, {result['preheat'] / result['torch']:.2f} x"
    )
    result = run((__file__, "statement"))
    print(
        f"Recording a call with two tensors: {result['same'] * 1e6:.1f} us; each of a million distinct shapes "
        f"{result['distinct'] * 1e6:.1f} us, and {result['growth'] / 1e6:.1f} MB more after the first 200,000"
    )
    without, runs = _warm(serve, store), _runs_at_the_limits()
    print(f"Merging and planning all its rows: {_cpu_seconds(lambda: planner.plan(model.merge(*runs))):.2f} s")
    _fill(store, runs)
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    command("profile", "plan", "--dir", store, "--job", "serve")
    print(
        f"`preheat profile plan` on its store: {sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before:.2f} s"
    )
    result = _warm(serve, store)
    added = {part: (result[part] - without[part]) * 1e3 for part in ("save", "one", "all")}
    print(
        f"It adds to a serving process: {added['save']:.0f} ms to a save that merges; {added['one']:.0f} ms to plan "
        f"one frame, {added['all']:.0f} ms to plan all"
    )
    on, off = (_warm(longest_call, store, PREHEAT_RECORD=it) for it in ("on", "off"))
    print(
        f"Longest of {on['calls']:,} steps, beside two saves and that merge: {on['longest'] * 1e3:.1f} ms; "
        f"with recording off {off['longest'] * 1e3:.1f} ms"
    )


def main() -> None:
    tasks = {each.__name__: each for each in (compile_step, against_torch, longest_call, serve, statement)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", nargs="?", choices=list(tasks), help="one part, in this process (default: all)")
    if (task := parser.parse_args().task) is not None:
        from worker import counters

        print("RESULT", json.dumps(tasks[task]() | {"counters": counters()}))
        return
    compile_bytecode()
    with tempfile.TemporaryDirectory() as root:
        measure(Path(root, "store"))


if __name__ == "__main__":
    main()
