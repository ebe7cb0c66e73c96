"""What preheat needs of a kind of device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from preheat.entry.digest import ContentDigest
from preheat.entry.program import Wrapper
from preheat.entry.target import Target
from preheat.store.cache import Cache

Kernel = Callable[..., None]
ReadBlob = Callable[[ContentDigest], bytes]
# A graph that takes its inputs in a list and empties it, so that each can be freed after its last use.
Boxed = Callable[[list[Any]], Sequence[Any]]


class Origin(NamedTuple):
    """The stored program that a wrapper is a part of."""

    cache: Cache
    program: ContentDigest


class Device(Protocol):
    # torch's names for the devices that this one serves.
    types: frozenset[str]

    def describe(self) -> str:
        """Returns the models and the driver of this machine's devices, or "" if there are none."""

    def shortfalls(self, needs: Target) -> list[str]:
        """Returns why these devices cannot run code that was built for ``needs``."""

    def kernels(self, wrapper: Wrapper, origin: Origin) -> dict[str, Any]:
        """Loads the wrapper's kernels for this device, and returns the globals that it knows them by."""

    def prepare_call(self, call: Boxed, scope: dict[str, Any], wrapper: Wrapper, origin: Origin) -> Boxed:
        """Returns the wrapper's ``call``, with all that Inductor puts around it on this device."""

    def in_use(self) -> Sequence[int]:
        """Returns the indices that have a random generator and a queue of their own. It starts no device."""

    def synchronize(self) -> None:
        """Waits for the work that is queued. It starts no device."""
