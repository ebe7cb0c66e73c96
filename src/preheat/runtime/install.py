"""Routes torch.compile through preheat. Imports torch no sooner than the program does."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

from preheat import process
from preheat.compat import patches, stock
from preheat.compat.imports import after_import
from preheat.replay import collector

_ON_THE_USERS_BEHALF = ("torch.nn.modules.module", "torch.compiler")


def _caller(depth: int = 2) -> str:
    """Returns the module that has called one of the replaced functions."""
    return str(sys._getframe(depth).f_globals.get("__name__"))


def _is_called_by_torch() -> bool:
    caller = _caller(3)
    return caller.partition(".")[0] == "torch" and caller not in _ON_THE_USERS_BEHALF


def _lacks_a_dependency() -> bool:
    """Returns True, with a warning, in a Python that finds preheat's source but not all that it needs."""
    try:
        importlib.import_module("preheat.runtime.api")
    except ModuleNotFoundError as error:
        from preheat.notices import warn_once

        problem = f"{sys.executable} lacks {error.name}, so plain torch.compile is used"
        warn_once("install", f"{problem}; install preheat there")
        return True
    return False


def _our_compile(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def compile(*args: Any, **kwargs: Any) -> Any:
        # torch calls itself for the decorator form, and only traces what it gives another back end, as for torch.cond.
        is_torchs_own = _caller() == "torch" or (
            kwargs.get("backend", "inductor") != "inductor" and _is_called_by_torch()
        )
        if is_torchs_own or _lacks_a_dependency():
            return original(*args, **kwargs)
        from preheat.runtime import api

        return api.compile(*args, **kwargs)

    return compile


def _our_save(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def save_cache_artifacts() -> Any:
        # Inductor's standalone_compile keeps its one graph this way.
        if _is_called_by_torch() or _lacks_a_dependency():
            return original()
        from preheat.runtime import torch_artifacts

        return torch_artifacts.save(original)

    return save_cache_artifacts


def _our_load(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def load_cache_artifacts(serialized_artifacts: bytes) -> Any:
        if _is_called_by_torch() or _lacks_a_dependency():
            return original(serialized_artifacts)
        from preheat.runtime import torch_artifacts

        return torch_artifacts.load(serialized_artifacts, original)

    return load_cache_artifacts


def _patch_torch() -> None:
    # nn.Module.compile and torch.compiler.compile look torch.compile up each time.
    stock.replace(patches.COMPILE, _our_compile)
    stock.replace(patches.SAVE_ARTIFACTS, _our_save)
    stock.replace(patches.LOAD_ARTIFACTS, _our_load)
    # With the program's other imports, so that a first request does not wait for it. compile() reports any failure.
    with contextlib.suppress(ImportError, AttributeError), collector.paused():
        if importlib.import_module("preheat.compat.version").is_tested():
            importlib.import_module("preheat.runtime.api")
            importlib.import_module("preheat.runtime.wrap")
            importlib.import_module("preheat.host.unserved").watch()
            importlib.import_module("preheat.runtime.read_ahead").start()


@process.once
def install() -> None:
    """Makes ``torch.compile`` and ``nn.Module.compile`` use preheat from now on. Calling it again does nothing."""
    after_import("torch", _patch_torch)


def load_ipython_extension(shell: object) -> None:
    """Installs preheat. IPython calls this for ``%load_ext preheat``."""
    install()
