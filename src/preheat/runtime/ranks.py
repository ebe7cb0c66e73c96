"""What a process does as one rank of a distributed job."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from preheat import settings
from preheat.errors import PreheatError, StoreError
from preheat.runtime import jobs, profiling, stores

if TYPE_CHECKING:
    from preheat.profile.model import Profile

T = TypeVar("T")


def _distributed() -> Any:
    """torch.distributed, if there is a process group."""
    module: Any = sys.modules.get("torch.distributed")
    return module if hasattr(module, "is_initialized") and module.is_initialized() else None


def _groups() -> list[Any]:
    distributed = _distributed()
    return list(distributed.distributed_c10d._world.pg_map) if distributed else []


def world_size() -> int:
    text = os.environ.get("WORLD_SIZE", "")
    if distributed := _distributed():
        return int(distributed.get_world_size())
    return max(1, int(text)) if text.isdecimal() and jobs.rank() is not None else 1


def has_peers() -> bool:
    """Whether a call may hold a collective, which every rank then has to make, in the same order."""
    return _distributed() is not None and world_size() > 1


def own_share(work: Sequence[T]) -> Sequence[T]:
    return work[jobs.rank() or 0 :: world_size()] if world_size() > 1 else work


def turns(pieces: int) -> int:
    """How many turns the ranks need to divide some work. A process that is alone has nothing to divide."""
    return math.ceil(pieces / world_size()) if world_size() > 1 else 0


def collectives_so_far() -> int:
    total = 0
    for group in _groups():
        with contextlib.suppress(RuntimeError):
            total += group._get_sequence_number_for_group()
    return total


def longest_wait() -> float:
    """For another rank's compile. Others may be in a collective meanwhile, and this rank may yet have to compile."""
    limits = [settings.current().lease_wait]
    for group in _groups():
        for device in group._device_types:
            with contextlib.suppress(AttributeError, RuntimeError):
                limits.append(group._get_backend(device).options._timeout.total_seconds() / 3)
    return min(limits)


def exchange_profiles(group: Any) -> Profile:
    import torch

    from preheat.profile import file, model
    from preheat.profile.storage import Shelf

    distributed = _distributed()
    if distributed is None:
        raise PreheatError("preheat.profile.exchange() needs a process group: call init_process_group() first")
    profiling.agree_on(None)
    # As JSON in tensors: all_gather_object would unpickle what another machine sent.
    on_cpu = any(each.type == "cpu" for each in (group or distributed.group.WORLD)._device_types)
    device = torch.device("cpu") if on_cpu else torch.accelerator.current_accelerator()
    own = torch.frombuffer(bytearray(file.encode(profiling.everything())), dtype=torch.uint8).to(device)
    sizes = [own.new_zeros(1, dtype=torch.int64) for _ in range(distributed.get_world_size(group))]
    distributed.all_gather(sizes, own.new_tensor([len(own)], dtype=torch.int64), group)
    longest = max(map(int, sizes))
    parts = [own.new_empty(longest) for _ in sizes]
    distributed.all_gather(parts, torch.nn.functional.pad(own, (0, longest - len(own)), value=ord(" ")), group)
    whole = model.merge(*(file.decode(bytes(part.tolist())) for part in parts))
    profiling.agree_on(whole)
    if whole.frames and not profiling.is_off() and (cache := stores.current()) is not None:
        try:
            Shelf(cache, jobs.name(), jobs.tag()).add(whole, share=False)
        except (OSError, StoreError) as fault:
            stores.report_fault(fault)
    return dataclasses.replace(whole, job=jobs.name(), tag=jobs.tag())
