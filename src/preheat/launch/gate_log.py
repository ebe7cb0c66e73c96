"""The log of events that the processes under ``preheat run --require-hits`` write, and that the command reads."""

from __future__ import annotations

import os

import msgspec

from preheat.host import command_log, events
from preheat.store.journal import Event

# Holds several files where one gate runs under another. sitecustomize.py knows this name too.
VARIABLE = "_PREHEAT_GATE"


def start() -> None:
    files = os.environ[VARIABLE].split(os.pathsep)

    def append(event: Event) -> None:
        for file in files:
            command_log.append(file, msgspec.json.encode(event), f"--require-hits was not told of {event.frame}")

    events.subscribe(append)


def read(file: str) -> list[Event | None]:
    """Returns the events in a file. None stands for a line that was torn, and so may have been a miss."""

    def decode(line: bytes) -> Event | None:
        try:
            return msgspec.json.decode(line, type=Event)
        except (msgspec.DecodeError, UnicodeDecodeError):
            return None

    with open(file, "rb") as lines:
        return [decode(line) for line in lines]
