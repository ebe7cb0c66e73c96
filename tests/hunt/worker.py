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

PROGRAMS_PER_FORK = 250
SECONDS_UNTIL_HUNG = 600


def eager(program, version):
    return answer_of(program, version, lambda model: model)


def fresh_trace(program, version):
    torch.compiler.reset()
    return answer_of(program, version, functools.partial(torch.compile, backend="eager"))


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


def judged(program, version, answer):
    """Compares an answer with the oracle's."""
    expected = fresh_trace(program, version)
    if expected.error and type(expected.error) is not type(eager(program, version).error):
        return {"set_aside": "Dynamo fails on it"}
    if not (differences := answer.differences(expected)):
        return {}
    if expected.differences(fresh_trace(program, version)):
        return {"set_aside": "two fresh traces disagree"}
    name = differences[0]
    got = "".join(traceback.format_exception(answer.error, limit=-2)) if answer.error else answer.facts.get(name)
    return {"wrong": {"what": name, "preheat": got, "fresh": expected.facts.get(name)}}


def record(program, version):
    if eager(program, version).error:
        return {"set_aside": "it raises in plain Python"}
    answer, counters = under_preheat(program, version, "compile")
    declined = [event["unstored"] for event in take_journal() if event.get("unstored")]
    # A graph that is not the shared one may have come from the store or from torch's caches, and be stale.
    verdict = judged(program, version, answer) if answer.error or program.has_own_graph else {}
    return {"declined": declined, "raised": bool(answer.error), **counters, **verdict}


def replay(program, version):
    plain = eager(program, version)
    is_altered = bool(version) and plain.facts["result"] != eager(program, 0).facts["result"]
    # Leaving a miss to eager saves a trace. Only a graph of the program's own is worth looking up after one.
    on_miss = "compile" if program.has_own_graph and is_altered else "eager"
    answer, counters = under_preheat(program, version, on_miss)
    missed = [text for event in take_journal() for text in event.get("differences", [])]
    outcome = {"altered": is_altered, "missed": missed, **counters}
    if counters["eager_fallbacks"]:
        if not answer.differences(plain):
            return outcome
        # Part was replayed and part ran eagerly, and such a mixture need not agree with either eager or a trace.
        answer, _ = under_preheat(program, version, "compile")
        take_journal()
    return outcome | judged(program, version, answer)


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


def warm_up(is_recording):
    """Does once, and without preheat, what every fork would otherwise do for itself."""
    torch.compile(lambda x: x + 1, backend="inductor" if is_recording else "eager")(torch.arange(4.0))
    torch.compiler.reset()
    gc.collect()
    gc.freeze()


def main(job):
    warnings.simplefilter("ignore")
    logging.getLogger("torch").setLevel(logging.ERROR)
    programs = [generate(job["seed"], index) for index in job["indices"]]
    results = Path(job["results"])
    warm_up(job["step"] == "record")
    if job["step"] == "record":
        run_all(record, programs, 0, results)
    else:
        for version in range(MOST_CHANGES + 1):
            run_all(replay, [program for program in programs if version <= len(program.changes)], version, results)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
