"""Routes torch.compile through preheat. Imports torch no sooner than the program does."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from preheat.runtime.after_import import after_import

_ON_THE_USERS_BEHALF = ("torch.nn.modules.module", "torch.compiler")
_stock: Callable[..., Any] | None = None
_installed = False


def stock_compile() -> Callable[..., Any]:
    """torch's own ``compile``."""
    return _stock or sys.modules["torch"].compile


def _replace_compile() -> None:
    global _stock
    torch: Any = sys.modules["torch"]
    stock = _stock = torch.compile

    @functools.wraps(stock)
    def compile(*args: Any, **kwargs: Any) -> Any:
        # torch compiles small things for its own ends, torch.cond for one, and calls itself for the decorator form.
        caller = str(sys._getframe(1).f_globals.get("__name__"))
        if caller.partition(".")[0] == "torch" and caller not in _ON_THE_USERS_BEHALF:
            return stock(*args, **kwargs)
        from preheat.runtime import api

        return api.compile(*args, **kwargs)

    # nn.Module.compile and torch.compiler.compile look this up each time.
    torch.compile = compile


def install() -> None:
    """Make ``torch.compile`` and ``nn.Module.compile`` use preheat from now on. Calling it again does nothing."""
    global _installed
    if not _installed:
        _installed = True
        after_import("torch", _replace_compile)


def load_ipython_extension(shell: object) -> None:
    """``%load_ext preheat``"""
    install()
