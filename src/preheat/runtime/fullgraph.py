"""torch's rule that a call under ``fullgraph=True`` must run compiled code.

torch counts compiled frames for this, in one counter that also stops other threads' frames from being compiled.
"""

from __future__ import annotations

from typing import Any

import torch

from preheat.compat import dynamo_if_loaded, evaluator, version
from preheat.runtime.observe.calls import EntryFrame


def is_kept_from_dynamo() -> bool:
    """Returns whether no frame can be compiled now. The call is then left to torch, which raises."""
    return bool(torch._C._len_torch_dispatch_stack() or dynamo_if_loaded.setting("disable"))


def require_a_variant(top: EntryFrame | None, entry: Any) -> None:
    """Raises as torch does if a call that has not missed has run without being compiled."""
    if getattr(entry, "__func__", None) is torch.nn.Module.__call__:
        entry = entry.__self__.forward
    # Another way in, such as a forward that was replaced, may have been compiled with the function inside it.
    if top is None or getattr(entry, "__func__", entry) is not top.function or version.RELEASE < (2, 13):
        return
    if not evaluator.loaded_variants(top.function.__code__):
        raise RuntimeError(
            f"torch.compile with fullgraph=True found no compiled frames. Dynamo skips {top.function.__qualname__}, "
            "as it does a generator or code that is marked to be skipped"
        )
