"""Writes a file so that a reader sees the old one or the whole new one."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

# How the name of a temporary file begins.
TEMPORARY = ".tmp-"


def temporary_beside(file: Path) -> Path:
    return file.with_name(TEMPORARY + os.urandom(8).hex())


@contextlib.contextmanager
def replacing(file: Path) -> Iterator[Path]:
    """Yields a path to write to, which takes the place of ``file`` if the block succeeds and is removed if not."""
    temporary = temporary_beside(file)
    try:
        yield temporary
        temporary.replace(file)
    except BaseException:
        with contextlib.suppress(OSError):
            temporary.unlink()
        raise
