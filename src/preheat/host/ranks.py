"""This process's rank in a distributed job, and its share of the job's work."""

from __future__ import annotations

import contextlib
import math
import os
import sys
from collections.abc import Sequence
from typing import Any, TypeVar

from preheat import settings

T = TypeVar("T")


def distributed_module() -> Any:
    """Returns torch.distributed if there is a process group, or else None."""
    module: Any = sys.modules.get("torch.distributed")
    return module if hasattr(module, "is_initialized") and module.is_initialized() else None


def _groups() -> list[Any]:
    distributed = distributed_module()
    return list(distributed.distributed_c10d._world.pg_map) if distributed else []


def number_in(variable: str) -> int | None:
    """Returns the number in one of torchrun's environment variables, or None if it holds none."""
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else None


def rank() -> int | None:
    """Returns this process's rank, or None outside a distributed job."""
    if distributed := distributed_module():
        return int(distributed.get_rank())
    return number_in("RANK")


def world_size() -> int:
    if distributed := distributed_module():
        return int(distributed.get_world_size())
    return 1 if rank() is None else number_in("WORLD_SIZE") or 1


def has_peers() -> bool:
    """Returns whether a call may hold a collective, which every rank then has to make, in the same order."""
    return distributed_module() is not None and world_size() > 1


def own_share(work: Sequence[T]) -> Sequence[T]:
    return work[rank() or 0 :: world_size()] if world_size() > 1 else work


def turns(pieces: int) -> int:
    """Returns how many turns the ranks need to divide some work. A process that is alone has nothing to divide."""
    return math.ceil(pieces / world_size()) if world_size() > 1 else 0


def collectives_so_far() -> int:
    total = 0
    for group in _groups():
        with contextlib.suppress(RuntimeError):
            total += group._get_sequence_number_for_group()
    return total


def longest_wait() -> float:
    """Returns the seconds to wait for another process's compile.

    It stays well below the groups' timeouts: other ranks may be in a collective, and this one may yet have to compile.
    """
    limits = [settings.current().lease_wait]
    for group in _groups():
        for device in group._device_types:
            with contextlib.suppress(AttributeError, RuntimeError):
                limits.append(group._get_backend(device).options._timeout.total_seconds() / 3)
    return min(limits)
