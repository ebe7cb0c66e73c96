"""What an entry keeps for reports, since a warm start sees neither the graph nor why it ends where it does."""

from __future__ import annotations

import linecache
import zlib

from msgspec import Struct


class Figures(Struct, frozen=True, omit_defaults=True):
    """The work in one call of a graph. A formula is a Python expression in ``sizes``, or "" if there is none."""

    # Stands for the graph's operators and shapes, so that runs can tell which of their graphs are the same.
    identity: str
    operators: int
    backward_operators: int
    flops: str = ""
    bytes: str = ""
    # A lower bound, for the matrix products that a back end hides in kernels of its own.
    backward_flops: str = ""
    # The position of each dynamic size among the graph's inputs.
    sizes: dict[str, int] = {}
    uncounted: tuple[str, ...] = ()


class Break(Struct, frozen=True, omit_defaults=True):
    """Where and why Dynamo stopped tracing a function."""

    module: str
    function: str
    line: int
    # An entry outlives edits that only move lines, so the line is known by its text as well.
    checksum: int
    reason: str
    detail: str = ""
    hint: str = ""
    # Whether the rest of the function is left to eager, and not just this line.
    skips: bool = False
    # From the first line of the traced code. Stored bytecode keeps this distance, whatever has been edited since.
    offset: int = 0
    # Tells one class's method from another's of the same name. Entries of the first release have none.
    qualname: str = ""


def line_checksum(file: str, line: int) -> int:
    return zlib.crc32(linecache.getline(file, line).strip().encode(errors="replace"))
