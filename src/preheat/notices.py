"""Warnings and log lines."""

from __future__ import annotations

import logging
import sys
import warnings

from preheat import settings
from preheat.errors import PreheatWarning
from preheat.process import State

logger = logging.getLogger("preheat")


class _Warned(State):
    def __init__(self) -> None:
        self.topics: set[str] = set()


def is_first(topic: str) -> bool:
    """Returns True the first time that this process asks about a topic."""
    topics = _Warned.get().topics
    is_new = topic not in topics
    topics.add(topic)
    return is_new


def warn_once(topic: str, message: str) -> None:
    """Warns once for each topic, since a fault that touches every frame must not flood a log."""
    if settings.current().strict:
        raise PreheatWarning(f"preheat: {message}")
    if not is_first(topic):
        logger.info("%s", message)
        return
    try:
        warnings.warn(f"preheat: {message}", PreheatWarning, stacklevel=2)
    except PreheatWarning:
        # `-W error` must not make a cache fault fatal. Only `strict` does.
        logger.warning("preheat: %s", message)


def tell(message: str) -> None:
    """Logs a message, and prints it too if ``verbose`` is set."""
    logger.info("%s", message)
    if settings.current().verbose:
        print(f"preheat: {message}", file=sys.stderr, flush=True)
