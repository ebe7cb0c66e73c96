"""How many compiles this machine, or this container, has room for at once."""

from __future__ import annotations

import contextlib
import math
import os
import re
from pathlib import Path

# What a worker and its compiler add to the process that it is a fork of.
_BYTES_PER_COMPILE = 3 * 2**29
CGROUP = Path("/sys/fs/cgroup")
MEMINFO = Path("/proc/meminfo")


def _numbers(*names: str) -> list[int]:
    """Returns the numbers in some files of this container's cgroup, or none if one is missing or says "max"."""
    try:
        return [int(word) for name in names for word in (CGROUP / name).read_text().split()]
    except (OSError, ValueError):
        return []


def cores() -> int:
    count = len(os.sched_getaffinity(0))
    quota = _numbers("cpu.max") or _numbers("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    return min(count, math.ceil(quota[0] / quota[1])) if quota and quota[0] > 0 else count


def free_bytes() -> int:
    free = 0
    with contextlib.suppress(OSError):
        if found := re.search(r"MemAvailable:\s+(\d+) kB", MEMINFO.read_text()):
            free = int(found[1]) * 1024
    limit = _numbers("memory.max", "memory.current")
    limit = limit or _numbers("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes")
    return min(free, limit[0] - limit[1]) if limit else free


def compiles_at_once() -> int:
    return max(1, min(cores(), free_bytes() // _BYTES_PER_COMPILE))
