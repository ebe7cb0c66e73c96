"""The CPU. Inductor's C++ kernels for it are Python extension modules, which are loaded here from bytes."""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
import os
from collections.abc import Sequence
from typing import Any

from preheat.compat import evaluator, version
from preheat.entry import target
from preheat.entry.digest import ContentDigest
from preheat.entry.program import Wrapper
from preheat.process import SharedState
from preheat.replay.devices.base import Boxed, Kernel, Origin, ReadBlob
from preheat.replay.devices.binaries import load_as_file

_DATA_POINTER = "_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR"
# The one function of a module that holds a whole graph, as `cpp_wrapper` builds it. That of any other is "kernel".
WHOLE_GRAPH = "inductor_entry_cpp"


class _LoadedKernels(SharedState):
    def __init__(self) -> None:
        self.by_digest: dict[ContentDigest, Kernel] = {}


class Cpu:
    types = frozenset({"cpu", "meta"})

    def describe(self) -> str:
        """Returns "", since a target has fields of its own for the host's CPU."""
        return ""

    def shortfalls(self, needs: target.Target) -> list[str]:
        return target.shortfalls(needs, version.torch_build())

    def kernels(self, wrapper: Wrapper, origin: Origin) -> dict[str, Any]:
        return {name: load_kernel(digest, origin.cache.blob) for name, digest in wrapper.kernels.items()}

    def prepare_call(self, call: Boxed, scope: dict[str, Any], wrapper: Wrapper, origin: Origin) -> Boxed:
        return call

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
        name = f"preheat_{digest}.{WHOLE_GRAPH if is_whole_graph(binary) else 'kernel'}"
        loaded.setdefault(digest, load_as_file(binary, f"{digest[:16]}.so", functools.partial(_function_of, name)))
    return loaded[digest]


def digest_of(kernel: Kernel) -> ContentDigest | None:
    return next((digest for digest, each in _LoadedKernels.get().by_digest.copy().items() if each is kernel), None)


def is_whole_graph(binary: bytes) -> bool:
    return f"\0PyInit_{WHOLE_GRAPH}\0".encode() in binary


def _function_of(name: str, path: str) -> Any:
    """Imports an extension module, and returns the function that it is named after."""
    loader = importlib.machinery.ExtensionFileLoader(name, path)
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, loader, origin=path))
    return getattr(module, name.rpartition(".")[2])
