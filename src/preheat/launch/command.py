"""Turns the words after ``preheat run`` into a command line that can be executed, and executes it."""

from __future__ import annotations

import ast
import errno
import os
import re
import shutil
import signal
import sys
import sysconfig
import warnings
from collections.abc import Mapping, Sequence
from typing import NoReturn

from preheat import wording
from preheat.errors import SettingsError

_PYTHON_SUFFIXES = (".py", ".pyw", ".pyc", ".pyz", ".zip")
_SHELL_SUFFIXES = (".sh", ".bash")
_PYTHON = re.compile(r"(python|pypy)[\d.]*t?")
_MOST_READ = 2**20


def _refusal(name: str, reason: str) -> SettingsError:
    return SettingsError(wording.printable(f"cannot run {name}: {reason}", keep=""))


def _start_of(file: str) -> bytes:
    try:
        with open(file, "rb") as stream:
            return stream.read(_MOST_READ)
    except OSError:
        # A binary can be executed without being readable.
        return b"\0"


def _interpreter(start: bytes) -> list[str]:
    """Returns the words of a ``#!`` line. A carriage return stays in its word, as it does for the kernel."""
    line = start.partition(b"\n")[0]
    return re.findall(r"[^ \t]+", os.fsdecode(line[2:])) if line.startswith(b"#!") else []


def _past_env(words: Sequence[str]) -> Sequence[str]:
    """Returns the command that ``env`` would run, or the words as they are if they do not call it."""
    if not words or os.path.basename(words[0]) != "env":
        return words
    return next((words[index:] for index, it in enumerate(words) if index and it[0] != "-" and "=" not in it), [])


def _is_python(words: Sequence[str]) -> bool:
    return bool(words) and _PYTHON.fullmatch(os.path.basename(words[0].strip())) is not None


def _parses_as_python(source: bytes) -> bool:
    with warnings.catch_warnings(action="ignore"):
        try:
            ast.parse(source)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return len(source) == _MOST_READ
    return True


def _lies_beside(python: str, file: str) -> bool:
    """Returns whether a script is in its interpreter's folder, as the programs of a virtual environment are."""
    return os.path.isabs(python) and os.path.realpath(os.path.dirname(python)) == os.path.dirname(
        os.path.realpath(file)
    )


def _runner_of(name: str, file: str, is_installed: bool) -> list[str]:
    """Returns the interpreter to put before a file, or nothing if the file can be executed itself."""
    start, can_execute = _start_of(file), os.access(file, os.X_OK)
    if interpreter := _interpreter(start):
        wanted = _past_env(interpreter)
        # The user's own script runs in this Python, which has preheat. An installed program needs its own packages.
        if _is_python(wanted) and not (is_installed or _lies_beside(wanted[0], file)):
            return [sys.executable]
        if any(word.endswith("\r") for word in interpreter):
            raise _refusal(name, "its lines end as on Windows; save it with Unix line endings")
        if not os.path.exists(interpreter[0]):
            raise _refusal(name, f"its interpreter {interpreter[0]} does not exist")
        return [] if can_execute else interpreter
    if b"\0" in start[:1024]:
        if not can_execute and (start.startswith(b"\x7fELF") or start == b"\0"):
            raise _refusal(name, "permission denied")
        return [] if can_execute and not start.startswith(b"PK") else [sys.executable]
    if file.endswith(_SHELL_SUFFIXES) or (can_execute and not _parses_as_python(start)):
        return [shutil.which("bash") or "/bin/sh"]
    return [sys.executable]


def _has_main(folder: str) -> bool:
    return any(os.path.exists(os.path.join(folder, f"__main__{suffix}")) for suffix in (".py", ".pyc"))


def resolved(words: Sequence[str]) -> list[str]:
    """Returns the command line for a file or a program's name, with its arguments. Its first word is a path."""
    name, *arguments = words
    if os.path.isfile(name) and not name.lower().endswith(_PYTHON_SUFFIXES):
        runner = _runner_of(name, name, is_installed=False)
        return [*runner, name if runner or os.sep in name else os.path.join(os.curdir, name), *arguments]
    # Python also runs a pipe, and a folder with a __main__.py.
    if os.path.exists(name) and (not os.path.isdir(name) or _has_main(name)):
        return [sys.executable, *words]
    # Beside this Python last, for a virtual environment that has not been activated.
    if found := shutil.which(name) or shutil.which(name, path=sysconfig.get_path("scripts")):
        return [*_runner_of(name, found, is_installed=True), found, *arguments]
    if os.path.isdir(name):
        raise _refusal(name, "it is a folder with no __main__.py")
    is_file = os.sep in name or name.lower().endswith(_PYTHON_SUFFIXES + _SHELL_SUFFIXES)
    raise _refusal(name, "no such file" if is_file else "no such file, and no such program on PATH")


def isolating_option(command: Sequence[str]) -> str:
    """Returns the option that keeps preheat out of the Python that the command starts, or "" if it has none."""
    words = command if _is_python(command) else _past_env(_interpreter(_start_of(command[0])))
    options = iter(words[1:] if _is_python(words) else ())
    for word in options:
        # What follows c, m, W or X is that option's value.
        if not (found := re.match(r"-([a-zA-Z]*?)(?:([cmWX])(.*))?$", word)):
            break
        if letter := re.search("[IES]", found[1]):
            return f"-{letter[0]}"
        if found[2] in ("c", "m"):
            break
        if found[2] and not found[3]:
            next(options, None)
    return ""


def become(command: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    """Replaces this process with the program."""
    # Python ignores these, and a program that is not Python would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execve(command[0], list(command), environment)
    except OSError as error:
        reason = "it is not a program for this machine" if error.errno == errno.ENOEXEC else str(error.strerror).lower()
        raise _refusal(command[0], reason) from None
