"""A user's graph passes, for a compile that is left to torch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch


def for_stock_compile(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments for torch's own compile, with the passes made part of the back end.

    They cannot be dropped, since they may change what a program computes.
    """
    rest = dict(arguments)
    rest.pop("regions", None)
    passes = rest.pop("passes", None)
    if not passes:
        return rest
    from preheat.fx.passes import run_passes

    chosen = rest.pop("backend", None) or "inductor"
    if chosen == "inductor":
        mode, options = rest.pop("mode", None), rest.pop("options", None)
        inner = torch._TorchCompileInductorWrapper(mode, options, rest.get("dynamic"))
    else:
        inner = torch._dynamo.lookup_backend(chosen)

    def with_passes(graph: torch.fx.GraphModule, inputs: Sequence[Any], **kwargs: Any) -> Any:
        return inner(run_passes(graph, passes, inputs), inputs, **kwargs)

    return rest | {"backend": with_passes}
