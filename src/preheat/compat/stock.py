"""torch's own functions, whether or not ``install()`` has replaced them. Importing this module imports no torch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from preheat.compat import patches
from preheat.compat.patches import Patch
from preheat.process import SharedState


class _Originals(SharedState):
    def __init__(self) -> None:
        self.by_patch: dict[Patch, Callable[..., Any]] = {}


def _original(patch: Patch) -> Callable[..., Any]:
    return _Originals.get().by_patch.get(patch) or getattr(patch.owner, patch.name)


def replace(patch: Patch, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Puts ``wrap(torch's function)`` in the place of torch's function, for good."""
    original = _Originals.get().by_patch[patch] = getattr(patch.owner, patch.name)
    patch.install(wrap(original))


def stock_compile() -> Callable[..., Any]:
    return _original(patches.COMPILE)


def stock_load_cache_artifacts() -> Callable[[bytes], Any]:
    return _original(patches.LOAD_ARTIFACTS)
