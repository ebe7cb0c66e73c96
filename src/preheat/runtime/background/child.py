"""A fork of the program that runs at low priority, holds none of its files or sockets, and dies with it."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import gc
import os
import resource
import select
import signal
import socket
import threading
import warnings
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from preheat.process import SharedState
from preheat.runtime.background import fence

# Low enough that requests go first, and not so low that a busy server's compile never ends.
_NICENESS = 10
# Ends a worker that spins for ever. The program's own limit holds if it is lower.
_MOST_CPU_SECONDS = 2 * 3600
_OMP_PAUSE_SOFT = 1


class Child:
    """The parent's side. The child waits for ``begin()``, and then calls ``work`` with its end of a socket.

    The child leads a process group, which its compilers join. It holds the far end of a *lifeline*: a pipe that is
    never written to. When the near end closes, the kernel kills the whole group, however the parent has ended.
    """

    def __init__(self, work: Callable[[int], None]) -> None:
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            near, far = socket.socketpair()
            self._channel = ours.enter_context(near)
            theirs.enter_context(far)
            watched, held = os.pipe()
            theirs.callback(os.close, watched)
            ours.callback(os.close, held)
            self.pid = _fork(keep=(watched, far.fileno()))
            if not self.pid:
                try:
                    _isolate(watched, far.fileno())
                    if far.recv(1):
                        work(far.fileno())
                finally:
                    os._exit(0)
            self._descriptors = ours.pop_all()

    def begin(self) -> None:
        with contextlib.suppress(OSError):  # It has died, which reading will show.
            self._channel.send(b"!", socket.MSG_NOSIGNAL)

    def read(self, timeout: float) -> bytes | None:
        """Returns what the child has sent, b"" once it has ended, or None after ``timeout`` seconds."""
        self._channel.settimeout(timeout)
        try:
            return self._channel.recv(2**16)
        except TimeoutError:
            return None
        except OSError:
            return b""

    def is_busy(self) -> bool:
        """Returns whether any process of its group is running, or waiting for a core or a disk."""
        return any(state in "RD" for state in _states_in(self.pid))

    def interrupt(self) -> None:
        """Makes ``read`` return as if the child had ended. Any thread may call it, at any time."""
        with contextlib.suppress(OSError):
            self._channel.shutdown(socket.SHUT_RD)

    def end(self) -> None:
        # It may not lead a group yet.
        for kill in (os.killpg, os.kill):
            with contextlib.suppress(OSError):
                kill(self.pid, signal.SIGKILL)
        self.let_go()
        # The program may reap every child itself, as gunicorn does.
        with contextlib.suppress(ChildProcessError):
            os.waitpid(self.pid, 0)

    def let_go(self) -> None:
        """Closes this process's ends. Another fork must, or it would keep the child alive."""
        self._descriptors.close()


def _states_in(group: int) -> Iterator[str]:
    for pid in (group, *filter(str.isdecimal, os.listdir("/proc"))):
        with contextlib.suppress(OSError, ValueError):
            state, _, its_group = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[:3]
            if int(its_group) == group:
                yield state.decode()


class _Forking(SharedState):
    """Silences a worker's descriptors in preheat's fork hook, which runs before those that were registered later."""

    def __init__(self) -> None:
        # By the thread that forks.
        self.kept: dict[int, Collection[int]] = {}

    def after_fork(self) -> None:
        kept, self.kept = self.kept.get(threading.get_ident()), {}
        if kept is not None:
            _silence_descriptors(but=kept)


def _fork(keep: Collection[int]) -> int:
    # GNU OpenMP in the child would wait for ever for this thread's pool. The parent makes a new one when it needs it.
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD).omp_pause_resource_all(_OMP_PAUSE_SOFT)
    # Python warns that the child may meet another thread's lock. The parent ends a child that hangs.
    warnings.filterwarnings("ignore", category=DeprecationWarning, module=__name__)
    kept = _Forking.get().kept
    kept[threading.get_ident()] = keep
    try:
        return os.fork()
    finally:
        del kept[threading.get_ident()]


def _isolate(lifeline: int, channel: int) -> None:
    # The program's garbage is the parent's to finalise.
    gc.freeze()
    fence.hold_other_threads()
    os.setpgid(0, 0)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)) or number == signal.SIGCHLD:
            signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    # Again, since a fork hook may have opened more.
    _silence_descriptors(but=(lifeline, channel))
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    # So that it holds in a new Python too.
    os.set_inheritable(lifeline, True)
    closed = select.poll()
    closed.register(lifeline)
    if closed.poll(0):
        os._exit(0)
    os.nice(_NICENESS)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_CPU, (_MOST_CPU_SECONDS, _MOST_CPU_SECONDS))
    # If memory runs out, the kernel is to kill the worker and not the program.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def _silence_descriptors(but: Collection[int]) -> None:
    """Points every descriptor at /dev/null. If closed, their owners would write to whatever took the numbers."""
    inherited = set(map(int, os.listdir("/proc/self/fd")))
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in inherited.difference(but, [null]):
        os.dup2(null, descriptor, inheritable=descriptor <= 2)
