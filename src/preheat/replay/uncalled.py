"""Warns at exit of what was compiled and never called."""

from __future__ import annotations

import sys
import types
from collections.abc import Iterable
from typing import Any

import torch

from preheat.errors import PreheatWarning
from preheat.notices import warn_once
from preheat.process import SharedState
from preheat.replay.identity.fingerprint import name_of


def expect_a_call(target: Any) -> object:
    """Notes that a module or the user's own function is meant to run, and returns the key of that note.

    A library's function is not noted: libraries compile functions in case they are needed.
    """
    owner = getattr(target, "__self__", target)
    token = object()
    if isinstance(owner, torch.nn.Module):
        token = id(owner)
        Uncalled.get().names[token] = type(owner).__name__
    elif "site-packages" not in getattr(getattr(target, "__code__", None), "co_filename", "site-packages"):
        token = id(target.__code__)
        Uncalled.get().names[token] = name_of(getattr(target, "__func__", target)).removeprefix("__main__.")
    return token


def note_reached(objects: Iterable[Any]) -> None:
    """Notes what an entry reads. A compiled function that another calls is traced with it, and never runs itself."""
    names = Uncalled.get().names
    for each in objects if names else ():
        names.pop(id(each.__code__ if type(each) is types.FunctionType else each), None)


class Uncalled(SharedState):
    """What was compiled and has not been called yet."""

    def __init__(self) -> None:
        self.names: dict[object, str] = {}

    def after_fork_in_parent(self) -> None:
        # The calls may all be made in the children, as under gunicorn's --preload.
        self.names.clear()

    def after_fork(self) -> None:
        # One child among many may get no work.
        self.names.clear()

    def at_exit(self) -> None:
        processes = sys.modules.get("multiprocessing")
        if not self.names or hasattr(sys, "last_value") or (processes and processes.parent_process()):
            return
        try:
            warn_once(
                "never called",
                f"{', '.join(sorted(set(self.names.values())))} was compiled but never called. A module's other "
                "methods, such as generate() or encode(), call the original; "
                "compile its forward, or use model.compile()",
            )
        except PreheatWarning as warning:
            print(warning, file=sys.stderr)
