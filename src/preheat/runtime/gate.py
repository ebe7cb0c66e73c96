"""``preheat run --require-hits``: runs a program as a child, and judges what it and its own children were served."""

from __future__ import annotations

import contextlib
import ctypes
import os
import resource
import signal
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence

from preheat.counters import Outcome
from preheat.runtime import tally
from preheat.store import journal

_FORWARDED = {getattr(signal, f"SIG{name}") for name in ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "WINCH")}
# A server's master uses these two to add and remove workers.
_FORWARDED |= {signal.SIGTTIN, signal.SIGTTOU}
_PR_SET_PDEATHSIG = 1
_MAX_DESCRIBED = 10


@contextlib.contextmanager
def _tally_file() -> Iterator[str]:
    with contextlib.ExitStack() as stack:
        try:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="preheat-"))
            file = os.path.join(folder, os.urandom(16).hex())
            os.close(os.open(file, os.O_CREAT | os.O_EXCL))
            # Workers may become another user. Only those who are told the name can find the file.
            os.chmod(file, 0o622)
            os.chmod(folder, 0o711)
        except OSError:
            # An image may have no folder that can be written.
            descriptor = os.memfd_create("preheat-tally")
            stack.callback(os.close, descriptor)
            file = f"/proc/{os.getpid()}/fd/{descriptor}"
        yield file


def _supervise(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """The program's exit code, or its signal negated."""
    awaited = {*_FORWARDED, signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    if (child := os.fork()) == 0:
        try:
            # SIGKILL cannot be forwarded, and must not leave the program running.
            if sys.platform == "linux":
                ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            os.execve(command[0], list(command), environment)
        except OSError as error:
            print(f"preheat: {error}", file=sys.stderr)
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


def _end_by(number: int) -> int:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
    signal.raise_signal(number)
    # A container's first process is not ended by its own signals.
    return 128 + number


def _judge(events: Sequence[journal.Event | None], program_failed: bool) -> tuple[bool, str]:
    hits = sum(event is not None and event.outcome == Outcome.DIRECT_HIT for event in events)
    misses = [
        journal.describe(event) if event else "a report was cut short" for event in events if not event or event.reason
    ]
    counted = f"{hits} direct hit{'s' * (hits != 1)}"
    if misses:
        distinct = list(dict.fromkeys(misses))
        more = [f"and {len(distinct) - _MAX_DESCRIBED} more"] * (len(distinct) > _MAX_DESCRIBED)
        heading = f"--require-hits failed: {len(misses)} miss{'es' * (len(misses) != 1)} and {counted}"
        return False, "\n".join([heading, *distinct[:_MAX_DESCRIBED], *more]).replace("\n", "\n  ")
    if program_failed:
        return False, ""
    if not hits:
        return False, "--require-hits failed: no frame was served; nothing compiled was called, or preheat is disabled"
    return True, f"--require-hits passed: {counted} and no miss"


def run(command: Sequence[str], environment: Mapping[str, str]) -> int:
    with _tally_file() as file:
        files = os.pathsep.join(filter(None, (environment.get(tally.VARIABLE), file)))
        status = _supervise(command, {**environment, tally.VARIABLE: files})
        passed, message = _judge(tally.read(file), program_failed=status != 0)
    if message:
        print(f"preheat: {message}", file=sys.stderr, flush=True)
    return _end_by(-status) if status < 0 else status or int(not passed)
