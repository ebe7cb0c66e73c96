"""The process that runs programs: `python -m hunt.worker JOB`. It knows only preheat's public interface and journal.

Each version of the programs runs in forks of its own, which are new processes to preheat. So no process meets two
versions of a program, and a crash costs one program.
"""

import functools
import gc
import json
import logging
import os
import signal
import sys
import traceback
import warnings
from pathlib import Path

import torch
import torch._inductor.compile_fx

import preheat
from hunt.answers import answer_of
from hunt.compose import MOST_CHANGES, generate

PROGRAMS_PER_FORK = 500
MOST_COMPILED_CHANGES = 2
SECONDS_UNTIL_HUNG = 600


def eager(program, version, runs=1):
    return answer_of(program, version, lambda model: model, runs)


def under_torch(program, version, backend):
    torch.compiler.reset()
    return answer_of(program, version, functools.partial(torch.compile, backend=backend))


def fresh_trace(program, version):
    # Under Inductor, untraced code runs on fake tensors only. Of the quick back ends, aot_eager does the same.
    return under_torch(program, version, "aot_eager" if program.is_untraced else "eager")


def under_preheat(program, version, on_miss):
    """Returns the answer, and by how much each counter rose."""
    torch.compiler.reset()
    before = preheat.stats()
    answer = answer_of(program, version, functools.partial(preheat.compile, on_miss=on_miss))
    after = preheat.stats()
    names = ("direct_hits", "graph_hits", "compiles", "eager_fallbacks")
    return answer, {name: getattr(after, name) - getattr(before, name) for name in names}


def take_journal():
    events = []
    for file in Path(os.environ["PREHEAT_DIR"]).glob("*/journal.jsonl"):
        events += [json.loads(line) for line in file.read_text().splitlines() if line]
        file.unlink()
    return events


def judged(program, version, answer, plain):
    """Compares an answer with a fresh trace's. One that plain Python gives too is right, which saves most traces."""
    if not answer.differences(plain):
        return {}
    if program.is_untraced and any(plain.differences(eager(program, version, runs)) for runs in (2, 3)):
        return {"set_aside": "its untraced code depends on how often it is run"}
    expected = fresh_trace(program, version)
    if expected.error and type(expected.error) is not type(plain.error):
        return {"set_aside": "Dynamo fails on it"}
    if not (differences := answer.differences(expected)):
        return {}
    if expected.differences(fresh_trace(program, version)):
        return {"set_aside": "two fresh traces disagree"}
    is_torch_s_error = isinstance(answer.error, torch._dynamo.exc.TorchDynamoException)
    if is_torch_s_error and not answer.differences(under_torch(program, version, "inductor")):
        return {"set_aside": "Inductor fails on it"}
    name = differences[0]
    got = "".join(traceback.format_exception(answer.error, limit=-2)) if answer.error else answer.facts.get(name)
    return {"wrong": {"what": name, "preheat": got, "fresh": expected.facts.get(name)}}


def record(program, version):
    plain = eager(program, version)
    if plain.error:
        return {"set_aside": "it raises in plain Python"}
    answer, counters = under_preheat(program, version, "compile")
    declined = [event["unstored"] for event in take_journal() if event.get("unstored")]
    # Even a first trace can be wrong, if its graph or its resume code comes from a cache.
    return {"declined": declined, **counters, **judged(program, version, answer, plain)}


def replay(program, version):
    plain = eager(program, version)
    is_altered = bool(version and plain.differences(eager(program, 0)))
    if version > 1 and not is_altered:
        # A stale hit would give the right answer. The first change is run regardless, since a hit may also raise.
        return {"idle": True}
    # Leaving a miss to eager saves a trace. Only a graph of the program's own is worth looking up after one.
    on_miss = "compile" if program.has_own_graph and is_altered and version <= MOST_COMPILED_CHANGES else "eager"
    answer, counters = under_preheat(program, version, on_miss)
    missed = [text for event in take_journal() for text in event.get("differences", [])]
    if counters["eager_fallbacks"] and answer.differences(plain):
        # Part was replayed and part ran eagerly, and such a mixture need not agree with either eager or a trace.
        answer, _ = under_preheat(program, version, "compile")
        take_journal()
    return {"altered": is_altered, "missed": missed, **counters, **judged(program, version, answer, plain)}


def status_of_fork(work):
    if (child := os.fork()) == 0:
        try:
            work()
            os._exit(0)
        finally:
            traceback.print_exc()
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def run_all(step, programs, version, results):
    def write(program, outcome):
        with results.open("a") as file:
            print(json.dumps({"index": program.index, "version": version, "step": step.__name__} | outcome), file=file)

    def run_some(some):
        for program in some:
            signal.alarm(SECONDS_UNTIL_HUNG)
            write(program, step(program, version))

    def trace_alone(program):
        signal.alarm(SECONDS_UNTIL_HUNG)
        fresh_trace(program, version)

    while programs:
        before = results.read_text().count("\n")
        status = status_of_fork(functools.partial(run_some, programs[:PROGRAMS_PER_FORK]))
        programs = programs[results.read_text().count("\n") - before :]
        if status:
            crashed, *programs = programs
            if status_of_fork(functools.partial(trace_alone, crashed)):
                write(crashed, {"set_aside": "Dynamo crashes on it"})
            else:
                write(crashed, {"wrong": {"what": "exit status", "preheat": str(status), "fresh": "0"}})


def warm_up():
    """Does once, and without preheat, what every fork would otherwise do for itself."""
    torch.compile(lambda x: x + 1)(torch.arange(4.0))
    torch.compiler.reset()
    gc.collect()
    gc.freeze()


def main(job):
    warnings.simplefilter("ignore")
    logging.getLogger("torch").setLevel(logging.ERROR)
    # Dynamo times each new set of guards for its logs, which takes longer than tracing one of these programs.
    torch._dynamo.guards.profile_guard_manager = lambda *arguments: 0.0
    programs = [generate(job["seed"], index) for index in job["indices"]]
    results = Path(job["results"])
    warm_up()
    if job["step"] == "record":
        run_all(record, programs, 0, results)
    else:
        for version in range(MOST_CHANGES + 1):
            run_all(replay, [program for program in programs if version <= len(program.changes)], version, results)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
