"""Makes the constants of a frozen graph from the live weights, by the steps that the compile took."""

from __future__ import annotations

import marshal
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from preheat.entry.program import Part


def constants(
    code: bytes, parts: Sequence[Part], literals: Mapping[str, torch.Tensor], lifted: Sequence[torch.Tensor]
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields each constant with its name. The arguments are as in ``Fold``."""
    scope: dict[str, Any] = {"torch": torch, "device": torch.device, "inf": float("inf"), "nan": float("nan")}
    exec(marshal.loads(code), scope := scope | dict(literals))
    steps = scope["fold"](*(_reach(lifted[part.input], part.route) for part in parts))
    while True:
        # Entered for each step, so that the caller never runs in these modes.
        with torch._C.DisableTorchFunction(), torch._C._DisableAutocast(), torch.no_grad():
            made = next(steps, None)
        if made is None:
            return
        yield made


def _reach(weight: torch.Tensor, route: Sequence[str]) -> Any:
    return operator.attrgetter(".".join(route))(weight) if route else weight
