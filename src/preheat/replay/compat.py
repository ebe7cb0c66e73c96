"""The parts of torch's private interface that the warm path uses, and the versions that they are tested on."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Iterator
from types import CellType, CodeType
from typing import Any, Protocol

import torch

TESTED = ((2, 13), (2, 14), (2, 15), (2, 16))

eval_frame = torch._C._dynamo.eval_frame
guards = torch._C._dynamo.guards


class Frame(Protocol):
    """A frame about to run, as torch hands it to a callback."""

    f_code: CodeType
    f_locals: dict[str, Any]
    f_globals: dict[str, Any]
    f_builtins: dict[str, Any]
    closure: tuple[CellType, ...]


def is_tested() -> bool:
    """True for a release of a tested version. A nightly build may differ from the release in any way."""
    release = re.fullmatch(r"(\d+)\.(\d+)\.\d+(\+.*)?", torch.__version__)
    return release is not None and (int(release[1]), int(release[2])) in TESTED


def torch_build() -> str:
    return f"{torch.__version__} ({torch.version.git_version[:8]})"


def gpu() -> str:
    """The GPUs' models and the driver, which Triton's binaries and tuning depend on."""
    if not torch.cuda.is_available():
        return ""
    devices = (torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count()))
    models = sorted({f"{device.name} sm_{device.major}{device.minor}" for device in devices})
    return f"{', '.join(models)}, driver {_driver_version()}"


def _driver_version() -> str:
    import ctypes

    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return str(torch.version.hip)
    return f"{version.value // 1000}.{version.value % 1000 // 10}"


def loaded(name: str) -> Any:
    """A module if the program has finished importing it, or else None."""
    module = sys.modules.get(name)
    return None if getattr(getattr(module, "__spec__", None), "_initializing", False) else module


@contextlib.contextmanager
def frames_unwatched() -> Iterator[None]:
    prior = eval_frame.set_eval_frame(None)
    try:
        yield
    finally:
        eval_frame.set_eval_frame(prior)


def never_compile(code: CodeType) -> None:
    action = eval_frame._FrameAction
    eval_frame.set_code_exec_strategy(code, eval_frame._FrameExecStrategy(action.SKIP, action.DEFAULT))
