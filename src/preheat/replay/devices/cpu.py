"""The CPU. Inductor's C++ kernels for it are Python extension modules, which are loaded here from bytes."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import tempfile
from collections.abc import Sequence
from typing import Any

import torch

from preheat.compat import evaluator
from preheat.entry.digest import ContentDigest
from preheat.entry.program import Constant
from preheat.process import SharedState
from preheat.replay.devices.base import Kernel, Loader, ReadBlob

_DATA_POINTER = "_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR"


class _LoadedKernels(SharedState):
    def __init__(self) -> None:
        self.by_digest: dict[ContentDigest, Kernel] = {}


class _CpuLoader:
    def kernel(self, digest: ContentDigest, read: ReadBlob) -> Kernel:
        return load_kernel(digest, read)

    def constant(self, constant: Constant) -> torch.Tensor:
        dtype = getattr(torch, constant.dtype)
        with torch.inference_mode(False), torch._C.DisableTorchFunction():
            flat = torch.frombuffer(bytearray(constant.data or bytes(16)), dtype=torch.uint8).clone()
            return flat.view(dtype).as_strided(constant.sizes, constant.strides).detach()


class Cpu:
    types = frozenset({"cpu", "meta"})
    loader: Loader | None = _CpuLoader()

    def describe(self) -> str:
        """Returns "", since a target has fields of its own for the host's CPU."""
        return ""

    def in_use(self) -> Sequence[int]:
        return ()

    def synchronize(self) -> None:
        """Returns at once: a call on the CPU has ended when it returns."""


def load_kernel(digest: ContentDigest, read: ReadBlob) -> Kernel:
    loaded = _LoadedKernels.get().by_digest
    if digest not in loaded:
        binary = read(digest)
        # Each kernel reads this address when it is imported, to reach a tensor's data without torch's headers.
        address = str(evaluator.guards._torchinductor_pyobject_tensor_data_ptr)
        # Set only once, since setenv is not safe beside another thread's getenv.
        if os.environ.get(_DATA_POINTER) != address:
            os.environ[_DATA_POINTER] = address
        try:
            module = _through_temporary_file(digest, binary)
        except (OSError, ImportError):
            if not hasattr(os, "memfd_create"):
                raise
            module = _through_memory(digest, binary)
        loaded.setdefault(digest, module.kernel)
    return loaded[digest]


def digest_of(kernel: Kernel) -> ContentDigest | None:
    return next((digest for digest, each in _LoadedKernels.get().by_digest.copy().items() if each is kernel), None)


def _import(digest: str, path: str) -> Any:
    loader = importlib.machinery.ExtensionFileLoader(f"preheat_{digest}.kernel", path)
    return importlib.util.module_from_spec(importlib.machinery.ModuleSpec(loader.name, loader, origin=path))


def _through_temporary_file(digest: str, binary: bytes) -> Any:
    with tempfile.NamedTemporaryFile(prefix=f"preheat-{digest[:16]}-", suffix=".so") as file:
        file.write(binary)
        file.flush()
        return _import(digest, file.name)


def _through_memory(digest: str, binary: bytes) -> Any:
    """Loads a kernel with no file, for a temporary folder that is full, read-only or mounted noexec."""
    descriptor = os.memfd_create("preheat-kernel")
    # It stays open: the dynamic loader knows a library by its path, and a reused number would give it this one again.
    with open(descriptor, "wb", closefd=False) as file:
        file.write(binary)
    return _import(digest, f"/proc/self/fd/{descriptor}")
