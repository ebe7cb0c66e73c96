"""How a program's processes report to the ``preheat`` command that started them: by lines appended to its file."""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator

from preheat.compat import memory_file

# Set by `preheat build`, to its file.
BUILD_VARIABLE = "_PREHEAT_BUILD"
# Set by `preheat build --watch`, to a file of the missed calls to build in place of the profile's plan.
MISSED_VARIABLE = "_PREHEAT_MISSED"


@contextlib.contextmanager
def created() -> Iterator[str]:
    """Yields the name of a new, empty log, which lasts until the block ends."""
    with contextlib.ExitStack() as stack:
        try:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="preheat-"))
            file = os.path.join(folder, os.urandom(16).hex())
            os.close(os.open(file, os.O_CREAT | os.O_EXCL))
            # Workers may become another user. Only those who are told the name can find the file.
            os.chmod(file, 0o622)
            os.chmod(folder, 0o711)
        except OSError:
            # An image may have no folder that can be written.
            descriptor = memory_file.create("preheat-log")
            stack.callback(os.close, descriptor)
            file = f"/proc/{os.getpid()}/fd/{descriptor}"
        yield file


def append(file: str, line: bytes, if_lost: str) -> None:
    """Adds a line in one write. If that fails, it prints ``if_lost`` and the program goes on."""
    try:
        # Opened each time, since a program may close descriptors that it does not know.
        with open(os.open(file, os.O_WRONLY | os.O_APPEND), "wb", buffering=0) as stream:
            stream.write(line + b"\n")
    except OSError as error:
        print(f"preheat: {if_lost}: {error}", file=sys.stderr)
