"""Shortens a process's first compile on an x86 CPU.

Before its first kernel, Inductor builds a test program for every vector instruction set that the CPU has, though it
uses only the best, and then precompiles a header. That is 20 s on one core. Here the sets are tried only as far as they
are asked for, and both steps run beside the tracing.
"""

from __future__ import annotations

import contextvars
import functools
import os
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch._inductor import codecache, config, cpu_vec_isa

from preheat.entry import target
from preheat.notices import logger
from preheat.record import kernels


class _TriedOnDemand(Sequence[Any]):
    """The instruction sets that work, best first."""

    def __init__(self) -> None:
        features = set(cpu_vec_isa.x86_isa_checker())
        self._untried = [isa for isa in cpu_vec_isa.supported_vec_isa_list if features.issuperset(str(isa).split())]
        self._working: list[Any] = []
        self._renew_lock()
        os.register_at_fork(after_in_child=self._renew_lock)

    def _renew_lock(self) -> None:
        self._lock = threading.Lock()

    def _first(self, count: float) -> list[Any]:
        with self._lock:
            while self._untried and len(self._working) < count:
                self._working += filter(None, self._untried[:1])
                del self._untried[0]
        return self._working

    def __getitem__(self, index: Any) -> Any:
        return self._first(index + 1 if isinstance(index, int) and index >= 0 else float("inf"))[index]

    def __bool__(self) -> bool:
        return bool(self._first(1))

    def __len__(self) -> int:
        return len(self._first(float("inf")))


def _precompile_header() -> None:
    try:
        # This builds the header, and leaves the source itself to a call that is never made.
        codecache.CppPythonBindingsCodeCache.load_async("", "cpu")
    except Exception:  # The compile that needs the header meets the same error, and raises it.
        logger.debug("the header was not precompiled ahead", exc_info=True)


@functools.cache
def begin() -> None:
    """Call it when a compile is likely. It acts once."""
    has_begun = cpu_vec_isa.valid_vec_isa_list.cache_info().currsize
    if has_begun or target.system() != "linux-x86_64" or torch.cuda.is_initialized() or not kernels.has_compiler():
        return
    working = _TriedOnDemand()
    cpu_vec_isa.valid_vec_isa_list = functools.cache(lambda: working)
    if len(os.sched_getaffinity(0)) > 1 and config.compile_threads != 1:
        with config.patch(kernels.build_settings()):
            settings = contextvars.copy_context()
        # Not a daemon: a header that is cut short would stay in torch's cache.
        threading.Thread(target=settings.run, args=(_precompile_header,), name="preheat-header").start()
