"""Warnings and log lines."""

from __future__ import annotations

import logging
import sys
import warnings

from preheat import settings
from preheat.errors import PreheatWarning

logger = logging.getLogger("preheat")
_warned: set[str] = set()


def warn_once(topic: str, message: str) -> None:
    """One warning per topic and process: a fault that touches every frame must not flood a log."""
    if settings.current().strict:
        raise PreheatWarning(f"preheat: {message}")
    if topic in _warned:
        logger.info("%s", message)
        return
    _warned.add(topic)
    try:
        warnings.warn(f"preheat: {message}", PreheatWarning, stacklevel=2)
    except PreheatWarning:
        # `-W error` must not make a cache fault fatal. Only `strict` does.
        logger.warning("preheat: %s", message)


def tell(message: str) -> None:
    logger.info("%s", message)
    if settings.current().verbose:
        print(f"preheat: {message}", file=sys.stderr, flush=True)
