"""Lets the ranks of a job agree on one profile, so that they all build and call the same variants."""

from __future__ import annotations

import dataclasses
import sys
from typing import Any

from preheat.errors import PreheatError, StoreError
from preheat.host import jobs, ranks, stores
from preheat.profile import file, live, model
from preheat.profile.model import Profile
from preheat.profile.storage import ProfileStore


def exchange(group: Any = None) -> Profile:
    """Merges the profiles of all ranks over a process group, and steers by the result. Every rank must call it."""
    distributed = ranks.distributed_module()
    if distributed is None:
        raise PreheatError("preheat.profile.exchange() needs a process group: call init_process_group() first")
    torch: Any = sys.modules["torch"]
    live.agree_on(None)
    # As JSON in tensors: all_gather_object would unpickle what another machine sent.
    on_cpu = any(each.type == "cpu" for each in (group or distributed.group.WORLD)._device_types)
    device = torch.device("cpu") if on_cpu else torch.accelerator.current_accelerator()
    own = torch.frombuffer(bytearray(file.encode(live.current())), dtype=torch.uint8).to(device)
    sizes = [own.new_zeros(1, dtype=torch.int64) for _ in range(distributed.get_world_size(group))]
    distributed.all_gather(sizes, own.new_tensor([len(own)], dtype=torch.int64), group)
    longest = max(map(int, sizes))
    parts = [own.new_empty(longest) for _ in sizes]
    distributed.all_gather(parts, torch.nn.functional.pad(own, (0, longest - len(own)), value=ord(" ")), group)
    whole = model.merge(*(file.decode(bytes(part.tolist())) for part in parts))
    live.agree_on(whole)
    if whole.frames and not jobs.is_caching_off() and (cache := stores.current()) is not None:
        try:
            ProfileStore(cache, jobs.name(), jobs.tag()).add(whole, share=False)
        except (OSError, StoreError) as fault:
            stores.report_fault(fault)
    return dataclasses.replace(whole, job=jobs.name(), tag=jobs.tag())
