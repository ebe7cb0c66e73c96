"""The journal behind ``preheat stats`` and ``preheat why``.

One JSON object a line, each with a format version, appended as it happens, so that a killed process loses nothing.
When the file is full it becomes ``journal.1.jsonl``, in place of the one before. The journal of a store that cannot
be written is kept *aside*, in the temporary folder.
"""

from __future__ import annotations

import contextlib
import os
import stat
import tempfile
from pathlib import Path

import msgspec

from preheat.counters import Outcome, Reason
from preheat.entry.digest import of_inputs

VERSION = 1
MAX_BYTES = 4 * 2**20
FILES = ("journal.1.jsonl", "journal.jsonl")


class Event(msgspec.Struct, kw_only=True, omit_defaults=True):
    version: int
    time: float
    frame: str
    job: str = ""
    rank: int | None = None
    outcome: str | None = None
    # For a miss: its reason, and how the nearest stored entry differs.
    reason: str | None = None
    differences: list[str] = []
    # Why the result could not be stored.
    unstored: str = ""
    seconds: float = 0.0
    saved: float = 0.0
    kernels_built: int = 0
    # A trace has confirmed an entry of an older recorder. That is no miss, so there is no reason.
    confirmed: bool = False


def append(root: Path, event: Event) -> None:
    older, file = (root / name for name in FILES)
    descriptor = os.open(file, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
    try:
        # The newline leads, so that a line cut short by a full disk does not take the next one with it.
        os.write(descriptor, b"\n" + msgspec.json.encode(event))
        if os.fstat(descriptor).st_size > MAX_BYTES and os.path.samestat(os.fstat(descriptor), file.stat()):
            os.replace(file, older)
    finally:
        os.close(descriptor)


def read(root: Path) -> list[Event]:
    events = []
    decoder = msgspec.json.Decoder(Event)
    for name in FILES:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            for line in (root / name).read_bytes().splitlines():
                with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
                    events.append(decoder.decode(line))
    return [event for event in events if event.version <= VERSION]


def aside(root: Path, create: bool = False) -> Path:
    """Returns the folder for the journal of a store that cannot be written. Raises ``OSError`` if there is none."""
    top = Path(tempfile.gettempdir(), f"preheat-{os.geteuid()}-journals")
    if create:
        top.mkdir(mode=0o700, exist_ok=True)
    # Anyone may have made a link or a folder of this name.
    if (info := top.lstat()).st_uid != os.geteuid() or not stat.S_ISDIR(info.st_mode):
        raise PermissionError(f"{top} is not a folder of this user's")
    folder = top / of_inputs(os.fsencode(os.path.realpath(root)))
    if create:
        folder.mkdir(exist_ok=True)
    return folder


def read_aside(root: Path) -> list[Event]:
    try:
        return read(aside(root))
    except OSError:
        return []


def clear(root: Path) -> None:
    folders = [root]
    with contextlib.suppress(OSError):
        folders.insert(0, aside(root))
    # On a read-only file system, even removing a file that is not there is an error.
    for file in filter(os.path.lexists, (folder / name for folder in folders for name in FILES)):
        file.unlink(missing_ok=True)


_WHAT_HAPPENED: dict[str | None, str] = {
    Outcome.DIRECT_HIT: "was loaded from the store",
    Outcome.GRAPH_HIT: "was traced again; its native code came from the store",
    Outcome.COMPILE: "was compiled",
    Outcome.EAGER_FALLBACK: "ran eagerly",
    Outcome.ERROR: "was refused",
    Outcome.TRACED: "was traced, and holds no graph",
    None: "was left to torch.compile",
}


def describe(event: Event) -> str:
    again = " again" if event.outcome == Outcome.COMPILE and event.differences and event.reason != Reason.REMOTE else ""
    took = f" ({event.seconds:.1f} s)" if event.seconds >= 0.05 else ""
    lines = [f"{event.frame} {_WHAT_HAPPENED.get(event.outcome, event.outcome)}{again}{took}", *causes(event)]
    return "\n  ".join(lines)


def causes(event: Event) -> list[str]:
    lines = []
    if event.confirmed:
        lines.append("an earlier release stored its entry, and the trace confirmed it")
    elif event.reason in (Reason.REMOTE, Reason.UNTRUSTED, Reason.RELEASE):
        lines += event.differences
    elif len(event.differences) == 1:
        lines.append(f"the nearest stored entry differs in one thing: {event.differences[0]}")
    elif event.differences:
        lines += ["the nearest stored entry differs in these things:", *(f"- {text}" for text in event.differences)]
    elif event.reason == Reason.NEW:
        lines.append("the store had no entry for it")
    if event.unstored:
        lines.append(f"it was not stored: {event.unstored}")
    return lines
