"""Makes a forked child's requests to an object store in a new process, since obstore does not survive a fork."""

from __future__ import annotations

import contextlib
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any

from preheat.errors import StoreError

_PROGRAM = "import sys; sys.path[:] = sys.argv[1:]; from preheat.store.servers.relay import serve; serve()"


class Relay:
    """A process that opens a store with ``open_store``, which must be picklable. It ends when this process does."""

    def __init__(self, open_store: Callable[[], object]) -> None:
        self._lock = threading.Lock()
        # A session of its own: after Ctrl-C, there may still be uploads to finish.
        self._process = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        # Through the pipe, since any user can read a command line and the URL may hold a secret.
        self.call("open", open_store)

    def call(self, method: str, *arguments: object) -> Any:
        requests, answers = self._process.stdin, self._process.stdout
        assert requests is not None and answers is not None
        with self._lock:
            try:
                pickle.dump((method, arguments), requests)
                requests.flush()
                answer = pickle.load(answers)
            except (OSError, EOFError, pickle.UnpicklingError):
                raise StoreError("the process that reaches it for this forked one has ended") from None
        if isinstance(answer, Exception):
            raise answer
        return answer


def serve() -> None:
    """Answers the requests on standard input. This is the main function of the relay's process."""
    store = None
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            method, arguments = pickle.load(sys.stdin.buffer)
            answer: object = None
            try:
                if method == "open":
                    store = arguments[0]()
                elif method == "scan":
                    answer = list(getattr(store, method)(*arguments))
                else:
                    answer = getattr(store, method)(*arguments)
            except (StoreError, OSError) as error:
                answer = error
            pickle.dump(answer, sys.stdout.buffer)
            sys.stdout.buffer.flush()
