"""Files that live in memory, for a machine with no folder that can be written."""

from __future__ import annotations

import ctypes
import errno
import os

_CLOSE_ON_EXEC = 1


def create(name: str) -> int:
    """Returns the descriptor of a new, empty file. It raises OSError if the system has no such files.

    Pythons that are built for old C libraries, conda's among them, lack ``os.memfd_create``. So the C library is asked.
    """
    function = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)
    if function is None:
        raise OSError(errno.ENOSYS, "no temporary folder can be used, and this system has no files in memory")
    descriptor: int = function(name.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return descriptor
