"""NVIDIA's GPUs, and AMD's, which torch shows as the same device. Nothing here has run on a real one."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from preheat.replay.devices.base import Loader


class Cuda:
    types = frozenset({"cuda"})
    loader: Loader | None = None

    def describe(self) -> str:
        if not torch.cuda.is_available():
            return ""
        devices = (torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count()))
        models = sorted({f"{device.name} sm_{device.major}{device.minor}" for device in devices})
        return f"{', '.join(models)}, driver {_driver_version()}"

    def in_use(self) -> Sequence[int]:
        return range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)

    def synchronize(self) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()


def _driver_version() -> str:
    import ctypes

    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return str(torch.version.hip)
    return f"{version.value // 1000}.{version.value % 1000 // 10}"
