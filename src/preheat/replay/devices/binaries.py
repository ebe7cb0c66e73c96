"""Hands stored machine code to a loader that wants a file."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from typing import TypeVar

from preheat.compat import memory_file

T = TypeVar("T")


def load_as_file(binary: bytes, name: str, load: Callable[[str], T]) -> T:
    """Returns ``load(path)`` for a file that holds ``binary``, and whose name ends with ``name``."""
    try:
        with tempfile.NamedTemporaryFile(prefix="preheat-", suffix=f"-{name}") as file:
            file.write(binary)
            file.flush()
            return load(file.name)
    except (OSError, ImportError):
        # The temporary folder may be full, read-only or mounted noexec.
        descriptor = memory_file.create("preheat-kernel")
    # It stays open: the dynamic loader knows a library by its path, and a reused number would give it this one again.
    with open(descriptor, "wb", closefd=False) as memory:
        memory.write(binary)
    return load(f"/proc/self/fd/{descriptor}")
