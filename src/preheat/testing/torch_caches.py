"""Puts torch's own caches in memory, and hides the compiler, for the time of a sandbox."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch._dynamo import config as dynamo_config
from torch._functorch import config as functorch_config
from torch._inductor import config
from torch._inductor.exc import InvalidCxxCompiler
from torch._inductor.utils import clear_caches
from torch.utils._config_module import _UNSET_SENTINEL

from preheat.compat import patches
from preheat.entry.digest import of_inputs
from preheat.process import SharedState
from preheat.testing.tier import Tier

_LOCAL_CACHES = {"LocalAutotuneCache": "autotune"}
_REMOTE_CACHES = {
    "RemoteFxGraphCache": "fx_graph",
    "RemoteAOTAutogradCache": "aot_autograd",
    "RemoteDynamoPGOCache": "dynamo_pgo",
    "RemoteAutotuneCache": "autotune",
    "RemoteBundledAutotuneCache": "bundled_autotune",
    # The base class, for any cache that a later torch or a library adds.
    "RedisRemoteCache": "other",
}
# Not force_disable_caches, which switches preheat off too.
_SWITCHES = {
    config: (
        "fx_graph_cache",
        "fx_graph_remote_cache",
        "autotune_local_cache",
        "autotune_remote_cache",
        "bundled_autotune_remote_cache",
    ),
    functorch_config: ("enable_autograd_cache", "enable_remote_autograd_cache"),
    dynamo_config: ("automatic_dynamic_local_pgo", "automatic_dynamic_remote_pgo", "caching_precompile"),
}
_GRAPH_FOLDERS = ("fxgraph", "aotautograd", "dynamo")


class _TierBackend:
    def __init__(self, tier: Tier, kind: str) -> None:
        self._tier = tier
        self._kind = kind

    def _key(self, key: str) -> str:
        return f"{self._kind}/torch/{of_inputs(key)}"

    def get(self, key: str) -> bytes | None:
        return self._tier.get(self._key(key))

    def put(self, key: str, data: bytes) -> None:
        self._tier._shown_as[self._key(key)] = key
        self._tier.put(self._key(key), data)


class _BuildFolder(SharedState):
    """Inductor's folder for all sandboxes. They share it, since preheat reads the files of kernels that stay loaded."""

    def __init__(self) -> None:
        self.path: Path | None = None
        self.maker = 0

    def at_exit(self) -> None:
        if self.path is not None and os.getpid() == self.maker:
            shutil.rmtree(self.path, ignore_errors=True)


def _build_folder() -> Path:
    folder = _BuildFolder.get()
    if folder.path is None:
        folder.path, folder.maker = Path(tempfile.mkdtemp(prefix="preheat-sandbox-")), os.getpid()
    return folder.path


def forget_compiles() -> None:
    torch.compiler.reset()
    clear_caches()


@contextlib.contextmanager
def _graph_caches_empty() -> Iterator[None]:
    folders = [_build_folder() / name for name in _GRAPH_FOLDERS]
    with tempfile.TemporaryDirectory(dir=_build_folder()) as aside:
        moved = [(folder.rename(Path(aside, folder.name)), folder) for folder in folders if folder.exists()]
        try:
            yield
        finally:
            for folder in folders:
                shutil.rmtree(folder, ignore_errors=True)
            for kept, folder in moved:
                kept.rename(folder)


def folder_variables() -> dict[str, str]:
    return {"TORCHINDUCTOR_CACHE_DIR": str(_build_folder()), "TRITON_CACHE_DIR": str(_build_folder() / "triton")}


@contextlib.contextmanager
def caches_replaced(local: Tier, remote: Tier) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(_graph_caches_empty())
        for tier, caches in ((local, _LOCAL_CACHES), (remote, _REMOTE_CACHES)):
            for name, kind in caches.items():
                backend = functools.partial(_TierBackend, tier, kind)
                stack.enter_context(patches.CACHE_BACK_ENDS[name].replaced(backend))
        stack.enter_context(_switches_restored())
        yield


@contextlib.contextmanager
def _switches_restored() -> Iterator[None]:
    """Undoes whatever the block sets the caches' switches to."""
    with contextlib.ExitStack() as stack:
        for module, names in _SWITCHES.items():
            stack.enter_context(module.patch({name: getattr(module, name) for name in names}))
        yield


@contextlib.contextmanager
def switched_off() -> Iterator[None]:
    """Switches all of torch's caches off. The block may switch any of them on again."""
    with _switches_restored(), contextlib.ExitStack() as stack:
        for module, names in _SWITCHES.items():
            for name in names:
                # A variable in the environment would overrule what is set, and other threads see only the default.
                defaults = {"env_value_force": _UNSET_SENTINEL, "env_value_default": False}
                stack.enter_context(mock.patch.multiple(module._config[name], **defaults))
                setattr(module, name, False)
        yield


def no_compiler() -> contextlib.AbstractContextManager[Any]:
    return patches.FIND_COMPILER.replaced(mock.Mock(side_effect=InvalidCxxCompiler))
