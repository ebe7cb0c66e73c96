"""Runs a program as a child that gets this process's signals, for commands that have work to do once it ends."""

from __future__ import annotations

import contextlib
import ctypes
import os
import resource
import signal
import sys
from collections.abc import Iterator, Mapping, Sequence

from preheat.errors import SettingsError
from preheat.launch.command import become

_FORWARDED = {getattr(signal, f"SIG{name}") for name in ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "WINCH")}
# A server's master uses these two to add and remove workers.
_FORWARDED |= {signal.SIGTTIN, signal.SIGTTOU}
_PR_SET_PDEATHSIG = 1


def run(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Runs the program, and returns its exit code or its signal negated. The forwarded signals stay blocked."""
    awaited = {*_FORWARDED, signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    if (child := os.fork()) == 0:
        try:
            # SIGKILL cannot be forwarded, and must not leave the program running.
            if sys.platform == "linux":
                ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            become(command, environment)
        except SettingsError as error:
            print(f"preheat: {error}", file=sys.stderr, flush=True)
        finally:
            os._exit(127)
    while True:
        caught = signal.sigwaitinfo(awaited)
        if caught.si_signo == signal.SIGCHLD:
            ended, status = os.waitpid(child, os.WNOHANG)
            if ended:
                return os.waitstatus_to_exitcode(status)
        # What the terminal sends, such as Ctrl-C, has reached the program too.
        elif caught.si_code <= 0:
            os.kill(child, caught.si_signo)
        elif caught.si_signo in (signal.SIGTTIN, signal.SIGTTOU):
            signal.raise_signal(signal.SIGSTOP)


def exit_code(status: int) -> int:
    """Returns the code for this process to end with. If a signal ended the program, it ends this process too."""
    if status >= 0:
        return status
    number = -status
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
    signal.raise_signal(number)
    # A container's first process is not ended by its own signals.
    return 128 + number


@contextlib.contextmanager
def signals_held() -> Iterator[None]:
    """Holds signals back for the block. A thread that starts in it never takes one that ``run`` waits for."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*_FORWARDED, signal.SIGCHLD})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def resume_signals() -> None:
    """Lets signals act on this process again, after ``run``."""
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {*_FORWARDED, signal.SIGCHLD})


def stop_forwarding() -> None:
    """Lets signals act on this process again. Those that came for the program after its end are dropped."""
    while signal.sigtimedwait(_FORWARDED, 0) is not None:
        pass
    resume_signals()
