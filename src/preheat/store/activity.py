"""Tells whoever listens which records this process writes or uses."""

from __future__ import annotations

from collections.abc import Callable

listeners: list[Callable[[str], None]] = []


def note(key: str) -> None:
    for listener in tuple(listeners):
        listener(key)
