"""One process does the work, the others wait for it, and nobody waits for the dead."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.servers import entry, load, tiers_replaced

from preheat.host import stores
from preheat.store import MemoryStore
from preheat.store.leases.lease import Lease

WAITERS = 4
HOLDER = """
import sys
from preheat.host import stores
with stores.lease("k", expiry=1) as turn:
    print(turn.held, flush=True)
    sys.stdin.read()
"""


@pytest.fixture(params=["local", "directory", "redis"])
def cache(request, machines, empty_remote):
    if request.param != "local":
        machines.use(empty_remote(request.param))
    return machines.new()


@pytest.fixture
def waiting(monkeypatch):
    """Returns once so many threads have found a lease busy."""
    seen, contend = threading.Semaphore(0), Lease._contend

    def watched(self, lock):
        pause = lock.pause

        def first_pause(seconds):
            lock.pause = pause
            seen.release()
            pause(seconds)

        lock.pause = first_pause
        return contend(self, lock)

    def wait_for(count):
        assert all(seen.acquire(timeout=60) for _ in range(count))

    monkeypatch.setattr(Lease, "_contend", watched)
    return wait_for


def take_turn(**options):
    with stores.lease("k", **options) as turn:
        return "held" if turn.held else "timed out" if turn.timed_out else "woken", turn.waited


def in_thread(**options):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(take_turn, **options).result()


def test_free_lease_is_held_at_once_again_and_again(cache):
    assert [take_turn(), take_turn()] == [("held", False)] * 2
    with stores.lease("other"), stores.lease("k"):
        assert take_turn() == ("held", False)
        assert in_thread(wait=0.05) == ("timed out", True)


@pytest.mark.parametrize("in_process", [False, True])
def test_waiters_all_wake_when_the_holder_is_done_and_find_its_result(cache, waiting, in_process):
    def waiter():
        turn, here = take_turn(), stores.current()
        return turn, (here.local if here.remote is None else here.remote.store()).list("entries/k")

    replaced = tiers_replaced(MemoryStore(), MemoryStore()) if in_process else contextlib.nullcontext()
    with replaced, ThreadPoolExecutor(WAITERS) as pool:
        with stores.lease("k"):
            waiters = [pool.submit(waiter) for _ in range(WAITERS)]
            waiting(WAITERS)
            key = stores.current().publish("k", *entry("one"))
        assert [it.result() for it in waiters] == [(("woken", True), [key])] * WAITERS


def test_holder_that_raises_hands_over_to_one_waiter(cache, waiting):
    with ThreadPoolExecutor(WAITERS) as pool, pytest.raises(ZeroDivisionError), stores.lease("k", expiry=600):
        waiters = [pool.submit(take_turn, expiry=600, wait=60) for _ in range(WAITERS)]
        waiting(WAITERS)
        raise ZeroDivisionError
    assert sorted(it.result() for it in waiters) == [("held", True)] + [("woken", True)] * (WAITERS - 1)


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP])
def test_one_waiter_takes_over_from_a_dead_or_stopped_holder(cache, waiting, blow):
    variables = {"PREHEAT_DIR": str(cache.local.folder), "PREHEAT_TIMEOUT": "30"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER], env=os.environ | variables, **pipes) as holder:
        try:
            assert holder.stdout.readline() == b"True\n"
            with ThreadPoolExecutor(WAITERS) as pool:
                waiters = [pool.submit(take_turn, expiry=1, wait=60) for _ in range(WAITERS)]
                waiting(WAITERS)
                holder.send_signal(blow)
            assert sorted(it.result() for it in waiters) == [("held", True)] + [("woken", True)] * (WAITERS - 1)
            # Should it come back, it cannot end the turn of whoever holds the lease by then.
            with stores.lease("k"):
                holder.send_signal(signal.SIGCONT)
                holder.communicate()
                assert in_thread(wait=0.05) == ("timed out", True)
        finally:
            holder.kill()


def test_heartbeat_keeps_a_lease_past_its_expiry(cache):
    with stores.lease("k", expiry=1):
        assert in_thread(expiry=1, wait=1.5) == ("timed out", True)


def test_forked_child_neither_ends_nor_inherits_a_lease(cache):
    with stores.lease("k") as turn:
        if (child := os.fork()) == 0:
            try:
                turn.__exit__(None, None, None)
                os._exit(int(take_turn(wait=0.05) != ("timed out", True)))
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        assert in_thread(wait=0.05) == ("timed out", True)
    assert in_thread() == ("held", False)


@pytest.mark.parametrize("trouble", ["readonly", "a file"])
def test_without_a_store_to_write_to_everyone_goes_ahead(machines, tmp_path, trouble):
    (tmp_path / "file").write_text("")
    cache = machines.new(**{"readonly": True} if trouble == "readonly" else {"dir": tmp_path / "file"})
    with stores.lease("k"):
        assert in_thread() == ("held", False)
    assert not cache.local.root.exists() and load(cache, "k") == []


def test_object_store_leaves_the_lease_to_the_local_folder(machines, empty_remote):
    machines.use(empty_remote("s3"))
    machines.new()
    with stores.lease("k"):
        assert in_thread(wait=0.05) == ("timed out", True) and not stores.used_remote()
        machines.new()
        assert in_thread() == ("held", False)


def test_many_clients_compile_once_and_each_costs_the_same():
    from leases import redis_server, simulate

    with redis_server() as variables:
        outcomes = {count: simulate(variables["PREHEAT_REMOTE"], count) for count in (64, 128, 256)}
    assert [outcome[:2] for outcome in outcomes.values()] == [(1, 63), (1, 127), (1, 255)]
    each = [outcome.requests / count for count, outcome in outcomes.items()]
    assert max(each) < 1.25 * min(each), each
