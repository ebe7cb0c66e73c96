"""What ``preheat.fx`` raises."""

from __future__ import annotations

from preheat.errors import PreheatError


class GraphError(PreheatError):
    """A graph cannot be analysed as asked. The message names the node or the argument."""


class PassError(PreheatError):
    """A graph pass cannot be used, raised, or left a broken graph. The message names the pass."""


def one_line(error: BaseException) -> str:
    first = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first}" if first else type(error).__name__
