"""This machine's devices, taken together."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

import torch

from preheat import settings
from preheat.compat import version
from preheat.entry import target
from preheat.replay.devices.base import Device, Loader
from preheat.replay.devices.cpu import Cpu
from preheat.replay.devices.cuda import Cuda

HOST: Device = Cpu()
DEVICES: tuple[Device, ...] = (HOST, Cuda())


def loader_for(types: Iterable[str] = ()) -> Loader | None:
    """Returns the loader of kernels and constants for these types of device, or None if torch must load the graph."""
    beyond_host = set(types) - HOST.types
    return next((device.loader for device in DEVICES if beyond_host <= device.types), None)


def has_accelerator(types: Iterable[str]) -> bool:
    return not HOST.types.issuperset(types)


def accelerators() -> str:
    """Returns the models and drivers of this machine's accelerators, as a target names them."""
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
    found = target.shortfalls(needs, version.torch_build(), accelerators() if needs.gpu else "")
    # A build for other machines must not be satisfied by code that runs only here.
    if (wanted := settings.current().target) not in ("native", needs.label):
        found.append(f"it was built for the target {needs.label}, and the setting asks for {wanted}")
    return found
