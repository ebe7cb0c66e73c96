"""Counts, names and paths as messages, tables and reports show them."""

from __future__ import annotations

import os
import re

# A frame's name that is longer than this is shortened in a table.
WIDEST_NAME = 36


def counted(count: int, noun: str, plural: str = "", *, grouped: bool = False) -> str:
    """Returns text such as "2 graphs". ``grouped`` puts commas between the thousands."""
    number = f"{count:,}" if grouped else str(count)
    return f"{number} {noun if count == 1 else plural or noun + 's'}"


def printable(text: str, *, keep: str = "\n") -> str:
    """Escapes control characters, except those in ``keep``. A name from a user's code must not steer the terminal."""
    return "".join(char if char.isprintable() or char in keep else repr(char)[1:-1] for char in text)


def short_name(name: str, *, unless_within: int = 0) -> str:
    """Returns the last two parts of a dotted name, or the whole name if it is no longer than ``unless_within``."""
    return name if len(name) <= unless_within else ".".join(name.split(".")[-2:])


def short_path(file: str) -> str:
    """Returns a path relative to site-packages or to the working folder. One that is in neither stays as it is."""
    if found := re.search(r".*(?:site|dist)-packages/(.*)", file):
        return found[1]
    try:
        relative = os.path.relpath(file)
    except OSError:
        return file
    return file if relative.startswith("..") or file.startswith("<") else relative
