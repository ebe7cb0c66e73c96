import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import preheat
from preheat import process, settings
from preheat.counters import Counters, Outcome


class OfMachine(process.State):
    pass


class OfInterpreter(process.SharedState):
    pass


def test_new_machine_has_its_own_state_and_gives_the_old_back():
    with process.new_machine():
        outer = OfMachine.get()
        preheat.configure(job="outer")
        Counters.get().add(Outcome.COMPILE, None)
        with process.new_machine():
            shared = OfInterpreter.get()
            assert OfMachine.get() is not outer
            assert (settings.current().job, preheat.stats().compiles) == (None, 0)
        assert (OfMachine.get(), OfInterpreter.get()) == (outer, shared)
        assert (settings.current().job, preheat.stats().compiles) == ("outer", 1)


def test_flush_waits_for_the_background_after_all_saving_even_if_that_fails():
    calls = []

    class Waiting(process.State):
        def wait(self, explicit):
            calls.append(("wait", explicit))

    class Failing(process.State):
        def save(self, explicit):
            calls.append(("save", explicit))
            raise KeyError

    with process.new_machine():
        Waiting.get(), Failing.get()
        with pytest.raises(KeyError):
            preheat.flush()
    assert calls == [("save", True), ("wait", True)]


def test_hooks_run_at_a_fork_and_at_exit():
    program = """
import os
from preheat import process
class Loud(process.State):
    def after_fork(self): print("after_fork", flush=True)
    def save(self, explicit): print("save", explicit)
    def at_exit(self): print("at_exit")
Loud.get()
with process.new_machine():
    if os.fork() == 0:
        os._exit(0)
    os.wait()
"""
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert printed.splitlines() == ["after_fork", "save False", "at_exit"]


def test_action_runs_once_among_threads_and_again_only_after_a_failure():
    runs, together = [], threading.Barrier(4)

    @process.once
    def act():
        runs.append(None)
        if len(runs) == 1:
            raise KeyError

    with pytest.raises(KeyError):
        act()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: (together.wait(), act()), range(4)))
    assert len(runs) == 2


def test_overridden_setting_is_not_seen_by_another_thread():
    with process.new_machine(), ThreadPoolExecutor(1) as pool, settings.overridden(target="x86-64-v2"):
        assert (settings.current().target, pool.submit(settings.current).result().target) == ("x86-64-v2", "native")
