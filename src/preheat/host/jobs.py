"""The name of the job that this process belongs to. Profiles are kept under it."""

from __future__ import annotations

import os
import re
import sys
from pathlib import PurePath
from typing import Any

from preheat import settings
from preheat.process import SharedState

_APPLICATION = re.compile(r"(?P<module>[A-Za-z_][\w.]*):[A-Za-z_][\w.]*(\(.*\))?|(?P<file>[^-].*\.py)(:+\w+)?")
_INSTALLED = ("site-packages", "dist-packages")


class _Program(SharedState):
    def __init__(self) -> None:
        # The first of the user's files that asked for a compile.
        self.compiling_file = ""
        self.name = ""


def torch_setting(name: str) -> Any:
    """Returns a value of ``torch.compiler.config``, or None if torch has not been imported."""
    return getattr(sys.modules.get("torch.compiler.config"), name, None)


def named_after(file: str) -> str:
    path = PurePath(file)
    return path.parent.name if path.stem in ("__main__", "__init__") and path.parent.name else path.stem


def _is_launcher(file: str) -> bool:
    """Returns True for an installed program, such as gunicorn or celery, which runs the user's."""
    path = PurePath(file)
    return any(part in _INSTALLED for part in path.parts) or (path.parent.name == "bin" and path.suffix != ".py")


def note_caller() -> None:
    """Remembers the user's file that first asks for a compile, in case a launcher's arguments name none."""
    program = _Program.get()
    frame: Any = sys._getframe(1)
    while not program.compiling_file and frame is not None:
        file, module = (str(frame.f_globals.get(name, "")) for name in ("__file__", "__name__"))
        if file and not _is_launcher(file) and module.partition(".")[0] not in {"preheat", *sys.stdlib_module_names}:
            program.compiling_file = file
        frame = frame.f_back
    # Now, since Python removes the script's name before it runs the exit hooks.
    _program()


def _program() -> str:
    program = _Program.get()
    program.name = program.name or _guess_name(program.compiling_file)
    return program.name


def _guess_name(compiling_file: str) -> str:
    main = str(getattr(sys.modules.get("__main__"), "__file__", None) or "")
    if main and not _is_launcher(main):
        return named_after(main)
    arguments = sys.argv[1:] if main else []
    for before, argument in zip(["", *arguments], arguments, strict=False):
        if before in ("-c", "--config") or not (found := _APPLICATION.fullmatch(argument)):
            continue
        if found["file"]:
            return named_after(found["file"])
        # An option's value may have the same form, as in `--bind unix:app.sock` and `-p no:cacheprovider`.
        if found["module"] in sys.modules or not before.startswith("-"):
            return found["module"].rpartition(".")[2]
    return named_after(compiling_file or main) or "interactive"


def likely_name() -> str:
    """Returns the program's name as far as it can be told before the first compile, and does not fix it."""
    return _Program.get().name or _guess_name("")


def name() -> str:
    return str(settings.current().job or torch_setting("job_id") or _program())


def tag() -> str:
    return settings.current().tag or str(torch_setting("cache_key_tag") or "")


def is_caching_off() -> bool:
    """Returns True if preheat's setting or torch's turns every cache off."""
    return bool(settings.current().disable or torch_setting("force_disable_caches"))


def is_switched_off() -> bool:
    """Returns True if caching is off, or compiling itself."""
    return is_caching_off() or "1" in map(os.environ.get, ("TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE"))
