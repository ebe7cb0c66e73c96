"""Waits for a module that preheat may be waiting for already. One module can have only one watcher."""

from __future__ import annotations

import sys
from collections.abc import Callable

from preheat.runtime import after_import as watchers


def after_import(name: str, action: Callable[[], None]) -> None:
    watching = [each for each in sys.meta_path if isinstance(each, watchers._Watcher) and each.name == name]
    if name in sys.modules or not watching:
        watchers.after_import(name, action)
        return
    earlier = watching[0].action

    def both() -> None:
        earlier()
        action()

    watching[0].action = both
