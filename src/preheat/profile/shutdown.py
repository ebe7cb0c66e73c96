"""Saves the profile when uvicorn shuts down.

After a graceful shutdown, uvicorn raises the signal again under the default handler. That ends the process with no
exit hooks, as a worker of gunicorn too. So saving becomes the last step of its shutdown, and no handler is touched.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from preheat.notices import logger

MODULE = "uvicorn.server"


def follow(save: Callable[[], None]) -> bool:
    """Has ``save`` called after each server's shutdown. Returns False if uvicorn is not fully imported yet."""
    server: Any = getattr(sys.modules.get(MODULE), "Server", None)
    if server is None:
        return False
    original = getattr(server, "shutdown", None)
    if not inspect.iscoroutinefunction(original) or hasattr(original, "saves_profile"):
        return True

    @functools.wraps(original)
    async def shutdown(*args: Any, **kwargs: Any) -> Any:
        try:
            return await original(*args, **kwargs)
        finally:
            try:
                save()
            except Exception as error:  # The server must end as it would have.
                logger.warning("the profile was not saved at shutdown: %s", error)

    vars(shutdown)["saves_profile"] = True
    server.shutdown = shutdown
    return True
