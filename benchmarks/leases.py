"""Simulates many clients that miss on one key together, against a real Redis, and counts what they ask of it."""

from __future__ import annotations

import argparse
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import redis
from servers import redis_server

from preheat.entry.digest import of_content
from preheat.entry.records import Graph
from preheat.entry.target import Target
from preheat.store import MemoryStore, open_store
from preheat.store.cache import Cache
from preheat.store.leases import placement
from preheat.store.remote import Remote

KEY = "cold"
PROGRAM = b"compiled code" * 1000
# The clients are threads of one process, so they answer their sockets far later than real ones would.
TIMEOUT = 60.0


class Outcome(NamedTuple):
    compiles: int
    loads: int
    # Every command that the server ran, those inside scripts and for setting up connections included.
    requests: int


def _load(cache: Cache) -> bool:
    found = cache.find(Graph, KEY).records or (cache.fetch(Graph, KEY) and cache.find(Graph, KEY).records)
    for key, record in (found or {}).items():
        cache.used(key)
        return cache.blob(record.program) == PROGRAM
    return False


def simulate(url: str, clients: int, compile_seconds: float = 0.0) -> Outcome:
    """Each client has its own empty local store and its own connections. The compile ends once all others wait."""
    server = redis.Redis.from_url(url)
    server.flushall()
    server.config_resetstat()
    missed = threading.Barrier(clients)

    def compile(cache: Cache) -> None:
        give_up = time.monotonic() + TIMEOUT
        while server.info("clients")["blocked_clients"] < clients - 1 and time.monotonic() < give_up:
            time.sleep(0.05)
        time.sleep(compile_seconds)
        digest = of_content(PROGRAM)
        graph = Graph(
            blobs=[digest], program=digest, target=Target("", "", ""), shape_guards="", mutated_inputs=[], seconds=1
        )
        cache.publish(KEY, graph, {digest: PROGRAM})

    def client(_: int) -> str:
        cache = Cache(MemoryStore(), remote=Remote(lambda: open_store(url, TIMEOUT), TIMEOUT))
        if _load(cache):
            return "early"
        missed.wait()
        with placement.lease(KEY, None, cache.remote, wait=300):
            if _load(cache):
                return "load"
            compile(cache)
            return "compile"

    with ThreadPoolExecutor(clients) as pool:
        done = list(pool.map(client, range(clients)))
    calls = server.info("commandstats")
    requests = sum(it["calls"] for name, it in calls.items() if not name.startswith(("cmdstat_info", "cmdstat_config")))
    return Outcome(done.count("compile"), done.count("load"), requests)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, nargs="+", default=[64, 128, 256])
    parser.add_argument("--compile-seconds", type=float, default=1.0)
    args = parser.parse_args()
    print(f"{'clients':>8} {'compiles':>9} {'requests':>9} {'per client':>11}")
    with redis_server() as variables:
        for clients in args.clients:
            outcome = simulate(variables["PREHEAT_REMOTE"], clients, args.compile_seconds)
            print(f"{clients:8} {outcome.compiles:9} {outcome.requests:9} {outcome.requests / clients:11.1f}")


if __name__ == "__main__":
    main()
