"""Shortens a process's first compile on an x86 CPU.

Before its first kernel, Inductor builds a test program for every vector instruction set that the CPU has, though it
uses only the best, and then precompiles a header. That is 20 s on one core. Here the sets are tried only as far as they
are asked for, and both steps run beside the tracing.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import os
import shlex
import signal
import subprocess
import threading
from typing import Any

from torch._inductor import codecache, config, cpp_builder, cpu_vec_isa

from preheat import process
from preheat.compat import patches
from preheat.entry import target
from preheat.host import toolchain
from preheat.notices import logger
from preheat.process import SharedState
from preheat.record.cpu import kernels, vectors
from preheat.replay.devices import machine

_SECONDS_TO_STOP = 2


class _HeaderThread(threading.Thread):
    """Probes and precompiles. It may be stopped at any time, since each file gets its name only once it is whole."""

    def __init__(self) -> None:
        super().__init__(name="preheat-header", daemon=True)
        self._settings = contextvars.copy_context()
        self._owner = os.getpid()
        self._starting = threading.Lock()
        self._is_stopping = False
        self._compiler: subprocess.Popen[bytes] | None = None

    def run(self) -> None:
        plain = cpp_builder.CppBuilder.build

        def build(builder: Any) -> None:
            (self._build if threading.current_thread() is self else plain)(builder)

        try:
            with patches.RUN_COMPILER.replaced(build):
                # This builds the header, and leaves the source itself to a call that is never made.
                self._settings.run(codecache.CppPythonBindingsCodeCache.load_async, "", "cpu")
        except Exception:  # The compile that needs the header meets the same error, and raises it.
            logger.debug("the header was not precompiled ahead", exc_info=True)

    def _build(self, builder: Any) -> None:
        whole = builder.get_target_file_path()
        partial = f"{whole}.{self._owner}.partial"
        command = [partial if word == whole else word for word in shlex.split(builder.get_command_line())]
        quiet = subprocess.DEVNULL
        try:
            with self._starting:
                if self._is_stopping:
                    raise InterruptedError("the process is ending")
                # A process group of its own keeps Ctrl-C from ending it, since a notebook goes on after that.
                self._compiler = subprocess.Popen(
                    command, stdin=quiet, stdout=quiet, stderr=quiet, env=dict(os.environ), process_group=0
                )
            if status := self._compiler.wait():
                raise subprocess.CalledProcessError(status, command)
            if partial in command:
                os.replace(partial, whole)
        finally:
            with contextlib.suppress(OSError):
                os.unlink(partial)

    def stop(self) -> None:
        """Ends the compiler, and gives the thread a moment to remove its files. In a forked child it does nothing."""
        if os.getpid() != self._owner:
            return
        with self._starting, contextlib.suppress(OSError):
            self._is_stopping = True
            if self._compiler is not None and self._compiler.returncode is None:
                os.killpg(self._compiler.pid, signal.SIGTERM)
        self.join(_SECONDS_TO_STOP)


class _Header(SharedState):
    def __init__(self) -> None:
        self.thread: _HeaderThread | None = None

    def at_exit(self) -> None:
        if self.thread is not None:
            self.thread.stop()


def is_under_way() -> bool:
    thread = _Header.get().thread
    return thread is not None and thread.is_alive()


@process.once
def begin() -> None:
    """Starts the probe and the header. Call it when a compile is likely."""
    has_begun = cpu_vec_isa.valid_vec_isa_list.cache_info().currsize
    if has_begun or target.system() != "linux-x86_64" or machine.accelerators_in_use() or not toolchain.has_compiler():
        return
    patches.VECTOR_SETS.install(functools.cache(vectors.TriedOnDemand))
    # Made here, so that both threads wait for one probe.
    cpu_vec_isa.valid_vec_isa_list()
    if len(os.sched_getaffinity(0)) > 1 and config.compile_threads != 1:
        with config.patch(kernels.build_settings()):
            thread = _HeaderThread()
        thread.start()
        _Header.get().thread = thread
