"""Loads Inductor's C++ kernels, which are Python extension modules, from bytes."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import tempfile
from collections.abc import Callable
from typing import Any

from preheat.entry.digest import ContentDigest
from preheat.replay import compat

Kernel = Callable[..., None]
ReadBlob = Callable[[ContentDigest], bytes]

_loaded: dict[ContentDigest, Kernel] = {}


def load(digest: ContentDigest, read: ReadBlob) -> Kernel:
    if digest not in _loaded:
        binary = read(digest)
        # Each kernel reads this address when it is imported, to reach a tensor's data without torch's headers.
        address = compat.guards._torchinductor_pyobject_tensor_data_ptr
        os.environ["_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR"] = str(address)
        try:
            module = _through_temporary_file(digest, binary)
        except (OSError, ImportError):
            if not hasattr(os, "memfd_create"):
                raise
            module = _through_memory(digest, binary)
        _loaded[digest] = module.kernel
    return _loaded[digest]


def digest_of(kernel: Kernel) -> ContentDigest | None:
    return next((digest for digest, each in _loaded.items() if each is kernel), None)


def _import(digest: str, path: str) -> Any:
    loader = importlib.machinery.ExtensionFileLoader(f"preheat_{digest}.kernel", path)
    return importlib.util.module_from_spec(importlib.machinery.ModuleSpec(loader.name, loader, origin=path))


def _through_temporary_file(digest: str, binary: bytes) -> Any:
    with tempfile.NamedTemporaryFile(prefix=f"preheat-{digest[:16]}-", suffix=".so") as file:
        file.write(binary)
        file.flush()
        return _import(digest, file.name)


def _through_memory(digest: str, binary: bytes) -> Any:
    """For a temporary folder that is full, read-only or mounted noexec."""
    descriptor = os.memfd_create("preheat-kernel")
    # It stays open: the dynamic loader knows a library by its path, and a reused number would give it this one again.
    with open(descriptor, "wb", closefd=False) as file:
        file.write(binary)
    return _import(digest, f"/proc/self/fd/{descriptor}")
