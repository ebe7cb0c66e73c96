"""The check behind a server's readiness probe."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from preheat import counters
from preheat.errors import CacheMiss
from preheat.host import jobs
from preheat.notices import warn_once
from preheat.runtime.observe.outermost import Outermost


def _calls() -> int:
    now = counters.stats()
    return now.compiled_calls + now.eager_calls


def ready(compiled: Callable[..., Any], /, *args: Any, **kwargs: Any) -> bool:
    """Calls ``compiled(*args, **kwargs)``, and returns False if a miss left any of it to eager, or was refused.

    ``compiled`` may be any function that calls compiled ones on this thread. Other threads' misses do not count.
    """
    thread = Outermost.get().of_thread
    notes, calls = thread.eager_notes, _calls()
    try:
        compiled(*args, **kwargs)
    except CacheMiss:
        return False
    # Not False: where preheat has stood aside for torch.compile, a server must still come up.
    if _calls() == calls and not jobs.is_caching_off():
        warn_once("ready", "ready() called nothing that preheat serves, so it says nothing about compiled code")
    return thread.eager_notes == notes
