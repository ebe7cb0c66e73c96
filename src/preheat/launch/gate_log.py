"""How the processes under ``preheat run --require-hits`` tell it what happened: events, appended to its file."""

from __future__ import annotations

import os
import sys

import msgspec

from preheat.host import events
from preheat.store.journal import Event

# Holds several files where one gate runs under another. sitecustomize.py knows this name too.
VARIABLE = "_PREHEAT_TALLY"


def start() -> None:
    files = os.environ[VARIABLE].split(os.pathsep)

    def append(event: Event) -> None:
        for file in files:
            try:
                # Opened each time, since a program may close descriptors that it does not know.
                with open(os.open(file, os.O_WRONLY | os.O_APPEND), "wb", buffering=0) as stream:
                    stream.write(msgspec.json.encode(event) + b"\n")
            except OSError as error:
                print(f"preheat: --require-hits was not told of {event.frame}: {error}", file=sys.stderr)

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
