"""Which build of each Triton kernel is the fastest.

That is known only once the kernel has run, which is after its program was stored. So it is a record of its own.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from preheat import process
from preheat.entry import records
from preheat.entry.digest import of_content
from preheat.entry.gpu import GpuPart, TritonKernels
from preheat.entry.records import Tuning
from preheat.errors import StoreError
from preheat.notices import logger
from preheat.replay.devices.base import Boxed, Origin


def fastest_known(origin: Origin, part: GpuPart) -> TritonKernels:
    """Returns a wrapper's kernels, each with its fastest build alone if that is stored, and else with all of them."""
    cache = origin.cache
    found = ((key, it) for key, it in cache.find(Tuning, origin.program).records.items() if it.kernels == part.kernels)
    chosen: TritonKernels = {}
    for key, record in sorted(found, key=lambda pair: (not pair[1].by_inductor, pair[0])):
        if chosen.keys() >= set(part.kernel_names):
            break
        try:
            chosen = records.unpack(cache.blob(record.blobs[0]), TritonKernels) | chosen
            process.note_use(key)
        except StoreError as fault:
            logger.info("autotuning results were not read: %s", fault)
            cache.discard(key)
    if chosen.keys() >= set(part.kernel_names):
        return chosen
    return records.unpack(cache.blob(part.kernels), TritonKernels) | chosen


def keeping(
    call: Boxed, origin: Origin, part: GpuPart, chosen: Callable[[], TritonKernels], by_inductor: bool
) -> Boxed:
    """Returns ``call``, made to store the choices that ``chosen`` gives after it has run."""
    kept, calls = 0, itertools.count(1)

    def keep() -> None:
        nonlocal kept
        if len(now := chosen()) > kept:
            kept, data = len(now), records.pack(now)
            record = Tuning(blobs=[of_content(data)], files={}, kernels=part.kernels, by_inductor=by_inductor)
            origin.cache.publish(origin.program, record, {of_content(data): data})

    def run(inputs: list[Any]) -> Sequence[Any]:
        results = call(inputs)
        # A kernel in a branch may run late or never, so this looks less and less often.
        if kept < len(part.kernel_names) and next(calls).bit_count() == 1:
            try:
                keep()
            except (OSError, StoreError) as fault:
                logger.info("autotuning results were not stored: %s", fault)
        return results

    return run
