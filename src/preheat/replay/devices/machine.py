"""This machine's devices, taken together."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

import torch

from preheat import settings
from preheat.entry import target
from preheat.replay.devices.base import Device
from preheat.replay.devices.cpu import Cpu
from preheat.replay.devices.cuda import Cuda

HOST: Device = Cpu()
DEVICES: tuple[Device, ...] = (HOST, Cuda())


def unknown_among(types: Iterable[str]) -> list[str]:
    """Returns the kinds of device among these for which preheat stores no code."""
    # torch shows AMD's GPUs under the same name as NVIDIA's.
    named = {"ROCm" if each == "cuda" and torch.version.hip else each for each in types}
    return sorted(named.difference(*(device.types for device in DEVICES)))


def accelerators() -> str:
    """Returns the models and drivers of this machine's accelerators."""
    return "; ".join(filter(None, (device.describe() for device in DEVICES)))


def accelerators_in_use() -> list[int]:
    return [index for device in DEVICES for index in device.in_use()]


def synchronize() -> None:
    for device in DEVICES:
        device.synchronize()


def generators_restored() -> contextlib.AbstractContextManager[None]:
    """Puts torch's random generators back as they were before the block."""
    forked: contextlib.AbstractContextManager[None] = torch.random.fork_rng(devices=accelerators_in_use())
    return forked


def shortfalls(needs: target.Target) -> list[str]:
    """Returns why code that was built for ``needs`` cannot be used here. The list is empty if it can."""
    found = [text for device in DEVICES for text in device.shortfalls(needs)]
    # A build for other machines must not be satisfied by code that runs only here.
    if (wanted := settings.current().target) not in ("native", needs.label):
        found.append(f"it was built for the target {needs.label}, and the setting asks for {wanted}")
    return found
