"""Bounds the wait for calls that cannot be interrupted: name look-up, a client's retries, a hung mount."""

from __future__ import annotations

import collections
import queue
import threading
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from preheat.errors import Damaged

T = TypeVar("T")
_THREADS = 8
_SLICE_SECONDS = 0.1


def start(work: Callable[[], object], daemon: bool = True) -> threading.Thread | None:
    """Starts a thread. Returns None if none can be started, as in some Pythons once they begin to exit."""
    thread = threading.Thread(target=work, name="preheat", daemon=daemon)
    try:
        thread.start()
    except RuntimeError:
        return None
    return thread


def gather(jobs: Sequence[Callable[[], T]], seconds: float, started: float | None = None) -> list[T | Damaged]:
    """Runs jobs side by side, and raises ``TimeoutError`` once ``seconds`` pass with none succeeding.

    A job that raises ``Damaged`` has that as its result. Any other error is raised here. Jobs that are under way then
    are left to end by themselves.
    """
    waiting = collections.deque(enumerate(jobs))
    finished: queue.SimpleQueue[tuple[int, T | Exception]] = queue.SimpleQueue()

    def work() -> None:
        while True:
            try:
                index, job = waiting.popleft()
            except IndexError:
                return
            try:
                finished.put((index, job()))
            except Exception as error:
                finished.put((index, error))

    deadline = (time.monotonic() if started is None else started) + seconds
    if not [thread for _ in jobs[:_THREADS] if (thread := start(work))]:
        work()
    results: dict[int, T | Damaged] = {}
    try:
        while len(results) < len(jobs):
            asked_at = time.monotonic()
            wait = min(max(0, deadline - asked_at), _SLICE_SECONDS)
            try:
                index, result = finished.get(timeout=wait)
            except queue.Empty:
                # While this process was stopped, or another thread kept the GIL, the jobs could not run either.
                if (overslept := time.monotonic() - asked_at - wait) > _SLICE_SECONDS:
                    deadline += overslept
                if time.monotonic() >= deadline:
                    raise TimeoutError from None
                continue
            if isinstance(result, Damaged):
                results[index] = result
            elif isinstance(result, Exception):
                raise result
            else:
                results[index], deadline = result, time.monotonic() + seconds
    finally:
        waiting.clear()
    return [results[index] for index in range(len(jobs))]


def within(job: Callable[[], T], seconds: float) -> T:
    [result] = gather([job], seconds)
    if isinstance(result, Damaged):
        raise result
    return result
