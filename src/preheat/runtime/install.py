"""Routes torch.compile through preheat. Imports torch no sooner than the program does."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

from preheat.runtime.after_import import after_import

_ON_THE_USERS_BEHALF = ("torch.nn.modules.module", "torch.compiler")
_stock: Callable[..., Any] | None = None
_stock_load: Callable[[bytes], Any] | None = None
_installed = False


def stock_compile() -> Callable[..., Any]:
    """torch's own ``compile``."""
    return _stock or sys.modules["torch"].compile


def stock_load_cache_artifacts() -> Callable[[bytes], Any]:
    return _stock_load or sys.modules["torch"].compiler.load_cache_artifacts


def _is_called_by_torch() -> bool:
    caller = str(sys._getframe(2).f_globals.get("__name__"))
    return caller.partition(".")[0] == "torch" and caller not in _ON_THE_USERS_BEHALF


def _replace_compile() -> None:
    global _stock
    torch: Any = sys.modules["torch"]
    stock = _stock = torch.compile

    @functools.wraps(stock)
    def compile(*args: Any, **kwargs: Any) -> Any:
        # torch compiles small things for its own ends, torch.cond for one, and calls itself for the decorator form.
        if _is_called_by_torch():
            return stock(*args, **kwargs)
        from preheat.runtime import api

        return api.compile(*args, **kwargs)

    # nn.Module.compile and torch.compiler.compile look this up each time.
    torch.compile = compile


def _replace_saving_and_loading() -> None:
    global _stock_load
    compiler: Any = sys.modules["torch"].compiler
    stock_save = compiler.save_cache_artifacts
    stock_load = _stock_load = compiler.load_cache_artifacts

    @functools.wraps(stock_save)
    def save_cache_artifacts() -> Any:
        # Inductor's standalone_compile keeps its one graph this way.
        if _is_called_by_torch():
            return stock_save()
        from preheat.runtime import torch_artifacts

        return torch_artifacts.save(stock_save)

    @functools.wraps(stock_load)
    def load_cache_artifacts(serialized_artifacts: bytes) -> Any:
        if _is_called_by_torch():
            return stock_load(serialized_artifacts)
        from preheat.runtime import torch_artifacts

        return torch_artifacts.load(serialized_artifacts, stock_load)

    compiler.save_cache_artifacts, compiler.load_cache_artifacts = save_cache_artifacts, load_cache_artifacts


def _patch_torch() -> None:
    _replace_compile()
    _replace_saving_and_loading()
    # With the program's other imports, so that a first request does not wait for it. compile() reports any failure.
    with contextlib.suppress(ImportError, AttributeError):
        if importlib.import_module("preheat.replay.compat").is_tested():
            importlib.import_module("preheat.runtime.api")
            importlib.import_module("preheat.runtime.wrap")


def install() -> None:
    """Make ``torch.compile`` and ``nn.Module.compile`` use preheat from now on. Calling it again does nothing."""
    global _installed
    if not _installed:
        _installed = True
        after_import("torch", _patch_torch)


def load_ipython_extension(shell: object) -> None:
    """``%load_ext preheat``"""
    install()
