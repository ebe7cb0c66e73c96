"""What preheat needs of a kind of device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from preheat.entry.digest import ContentDigest
from preheat.entry.program import Constant

Kernel = Callable[..., None]
ReadBlob = Callable[[ContentDigest], bytes]
# A graph that takes its inputs in a list and empties it, so that each can be freed after its last use.
Boxed = Callable[[list[Any]], Sequence[Any]]


class Loader(Protocol):
    """Makes a device's stored code and data usable, without Inductor."""

    def kernel(self, digest: ContentDigest, read: ReadBlob) -> Kernel: ...

    def constant(self, constant: Constant) -> torch.Tensor: ...


class Device(Protocol):
    # torch's names for the devices that this one serves.
    types: frozenset[str]
    # None where graphs go through torch's own loader.
    loader: Loader | None

    def describe(self) -> str:
        """Returns what stored code depends on beyond the host: models and driver. It is "" if there is nothing."""

    def in_use(self) -> Sequence[int]:
        """Returns the indices that have a random generator and a queue of their own. It starts no device."""

    def synchronize(self) -> None:
        """Waits for the work that is queued. It starts no device."""
