"""A build starts no more workers than its container has cores and memory for."""

import os

import pytest

from preheat.host import capacity


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"cpu.max": "max 100000", "memory.max": "max"}, 8),
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
        ({"memory.max": str(2**32), "memory.current": str(2**30)}, 2),
        ({"memory.max": str(2**30), "memory.current": str(2**30)}, 1),
    ],
)
def test_limits_of_the_cgroup_count(tmp_path, monkeypatch, files, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "meminfo").write_text("MemAvailable:   99000000 kB\n")
    monkeypatch.setattr(capacity, "CGROUP", tmp_path)
    monkeypatch.setattr(capacity, "MEMINFO", tmp_path / "meminfo")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(8))
    assert capacity.compiles_at_once() == expected
