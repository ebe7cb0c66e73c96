"""Lets a worker run the program's code between two graphs, without any effect outside the worker.

The code after a graph break can be compiled only with the values that reach it, so the code before it has to run. The
worker's inherited descriptors lead nowhere, its shared memory is copied, and behind the fence the kernel gives it no
new descriptor. Whatever else would reach outside, and Python audits, ends the worker first. The frames that it did not
reach are left to later workers.
"""

from __future__ import annotations

import ctypes
import mmap
import resource
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from preheat.compat import evaluator

# Behind the fence, in all. The code may be waiting for a thread that the fork left behind.
_MOST_SECONDS = 30
_MOST_BYTES_COPIED = 2**29
_MAP_FIXED = 0x10
_OUTWARD = (
    *("open", "os.", "shutil.", "mmap.", "fcntl.", "sqlite3.", "socket.", "syslog.", "builtins.input", "ctypes."),
    *("subprocess.", "_posixsubprocess.", "_thread.", "signal.", "resource.", "builtins.breakpoint"),
)


def unshare_memory() -> bool:
    """Replaces the memory that other processes would see written, such as a loader's batch, with a private copy.

    Returns False if that fails, or if there is too much of it.
    """
    rows = (line.split()[:2] for line in Path("/proc/self/maps").read_bytes().splitlines())
    shared = [[int(it, 16) for it in span.split(b"-")] for span, access in rows if b"w" in access and b"s" in access]
    if sum(end - start for start, end in shared) > _MOST_BYTES_COPIED:
        return False
    place = ctypes.CDLL(None).mmap
    place.restype, place.argtypes = ctypes.c_size_t, [ctypes.c_size_t] * 2 + [ctypes.c_int] * 3 + [ctypes.c_long]
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
    for start, end in shared:
        content = ctypes.string_at(start, end - start)
        if place(start, end - start, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0) != start:
            return False
        ctypes.memmove(start, content, len(content))
    return True


def hold_other_threads() -> None:
    """Stops the threads that the program's fork hooks have started, such as exporters, if they reach outside."""
    others = sys._current_frames().keys() - {threading.get_ident()}

    def hold(event: str, _: object) -> None:
        if event.startswith(_OUTWARD) and threading.get_ident() in others:
            threading.Event().wait()

    if others:
        evaluator.never_compile(hold.__code__, below=True)
        sys.addaudithook(hold)


class Fence:
    """``stop`` is called, with the fence down, when the code behind it reaches outside."""

    def __init__(self, stop: Callable[[], NoReturn]) -> None:
        self._stop = stop
        self._limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._fenced_thread: int | None = None
        self._is_hooked = False
        self._seconds_left: float = _MOST_SECONDS

    def put_up(self) -> None:
        if not self._is_hooked:
            self._is_hooked = True
            evaluator.never_compile(self._audit.__code__, below=True)
            sys.addaudithook(self._audit)
        signal.setitimer(signal.ITIMER_REAL, self._seconds_left)
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, self._limits[1]))
        self._fenced_thread = threading.get_ident()

    def take_down(self) -> None:
        self._fenced_thread = None
        resource.setrlimit(resource.RLIMIT_NOFILE, self._limits)
        self._seconds_left = signal.setitimer(signal.ITIMER_REAL, 0)[0] or self._seconds_left

    def _audit(self, event: str, _: object) -> None:
        if self._fenced_thread and event.startswith(_OUTWARD) and self._fenced_thread == threading.get_ident():
            self.take_down()
            self._stop()
