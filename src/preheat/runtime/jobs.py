"""Which job this process belongs to, and which rank of it it is."""

from __future__ import annotations

import functools
import os
import re
import sys
from pathlib import PurePath
from typing import Any

from preheat import settings

_APPLICATION = re.compile(r"(?P<module>[A-Za-z_][\w.]*):[A-Za-z_][\w.]*(\(.*\))?|(?P<file>[^-].*\.py)(:+\w+)?")
# Set by `preheat build`, to the file that the program reports to.
BUILD_VARIABLE = "_PREHEAT_BUILD"
_INSTALLED = ("site-packages", "dist-packages")
_compiling_file: str | None = None


def torch_setting(name: str) -> Any:
    return getattr(sys.modules.get("torch.compiler.config"), name, None)


def named_after(file: str) -> str:
    path = PurePath(file)
    return path.parent.name if path.stem in ("__main__", "__init__") and path.parent.name else path.stem


def _is_launcher(file: str) -> bool:
    """Installed programs, such as gunicorn or celery, run the user's."""
    path = PurePath(file)
    return any(part in _INSTALLED for part in path.parts) or (path.parent.name == "bin" and path.suffix != ".py")


def note_caller() -> None:
    """Remembers the user's file that first asks for a compile, in case a launcher's arguments name none."""
    global _compiling_file
    frame: Any = sys._getframe(1)
    while _compiling_file is None and frame is not None:
        file, module = (str(frame.f_globals.get(name, "")) for name in ("__file__", "__name__"))
        if file and not _is_launcher(file) and module.partition(".")[0] not in {"preheat", *sys.stdlib_module_names}:
            _compiling_file = file
        frame = frame.f_back
    # Now, since Python removes the script's name before it runs what atexit has.
    _program()


@functools.cache
def _program() -> str:
    main = str(getattr(sys.modules.get("__main__"), "__file__", None) or "")
    if main and not _is_launcher(main):
        return named_after(main)
    arguments = sys.argv[1:] if main else []
    for before, argument in zip(["", *arguments], arguments, strict=False):
        if before not in ("-c", "--config") and (found := _APPLICATION.fullmatch(argument)):
            return named_after(found["file"]) if found["file"] else found["module"].rpartition(".")[2]
    return named_after(_compiling_file or main) or "interactive"


def name() -> str:
    return str(settings.current().job or torch_setting("job_id") or _program())


def tag() -> str:
    return settings.current().tag or str(torch_setting("cache_key_tag") or "")


def rank() -> int | None:
    """None outside a distributed job."""
    distributed: Any = sys.modules.get("torch.distributed")
    if hasattr(distributed, "is_initialized") and distributed.is_initialized():
        return int(distributed.get_rank())
    text = os.environ.get("RANK", "")
    return int(text) if text.isdecimal() else None
