"""The in-memory store that counts requests and injects faults."""

import sys
import threading
import time

import pytest

from preheat.testing import Counts, Tier


def test_counts_compare_add_reset_and_print():
    tier = Tier("local")
    tier.put("entries/a/b", b"1")
    tier.get("entries/a/b"), tier.get("blobs/a/b"), tier.list("entries/a"), tier.list("entries/none")
    assert tier.counts("entries") == Counts(1, 1, 1) and tier.counts("graphs") == Counts()
    assert tier.counts() == tier.counts("entries") + tier.counts("blobs") == sum([Counts(1, 1, 0), Counts(misses=2)])
    assert str(tier).splitlines() == [
        "local: puts: 1, hits: 1, misses: 2",
        "  blobs: puts: 0, hits: 0, misses: 1",
        "  entries: puts: 1, hits: 1, misses: 1",
        "    entries/a/b",
    ]
    tier.reset()
    assert tier.counts() == Counts() and tier.keys() == ["entries/a/b"]
    tier.clear()
    assert tier.keys() == []


def test_counts_and_faults_are_exact_under_threads():
    tier, failures = Tier(), []
    fault = tier.fail(on="get", times=100)

    def work(name):
        for index in range(500):
            tier.put(f"entries/{name}/{index}", b"x")
            try:
                tier.get(f"entries/{name}/{index}")
            except OSError as error:
                failures.append(error)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        threads = [threading.Thread(target=work, args=[name]) for name in range(8)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
    finally:
        sys.setswitchinterval(interval)
    assert tier.counts() == Counts(puts=4000, hits=3900) and len(failures) == fault.fired == 100


def test_faults_keep_to_their_operation_kind_and_block(monkeypatch):
    tier, slept = Tier(), []
    monkeypatch.setattr(time, "sleep", slept.append)
    with tier.fail(TimeoutError("stalled"), on="put", kind="blobs"):
        tier.put("entries/a/b", b"1234")
        with pytest.raises(TimeoutError, match="stalled"):
            tier.put("blobs/a/b", b"x")
        assert tier.get("blobs/a/b") is None
    tier.put("blobs/a/b", b"x")
    tier.corrupt(times=1), tier.delay(2.5, on=["get"], times=2)
    assert [tier.get("entries/a/b") for _ in range(3)] == [b"12", b"1234", b"1234"] and slept == [2.5, 2.5]
    with pytest.raises(ValueError, match="no operation 'read'"):
        tier.fail(on="read")
