"""The versions of torch that preheat is tested on, and the differences between them that the warm path meets."""

from __future__ import annotations

import contextvars
import re
from typing import Any

import torch

TESTED = ((2, 11), (2, 12), (2, 13), (2, 14), (2, 15), (2, 16))
RELEASE = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))

# Whether autograd hands a backward its gradients in one list, which the backward may empty.
BOXES_GRADIENTS = RELEASE >= (2, 13)
# The attribute by which a graph's output tells the next graph which of its sizes are dynamic.
DYNAMIC_SIZES_MARK = "_dynamo_propagated_dynamic_indices" if RELEASE >= (2, 13) else "_dynamo_weak_dynamic_indices"


def is_tested() -> bool:
    """Returns True for a release of a tested version. A nightly build may differ from the release in any way."""
    release = re.fullmatch(r"(\d+)\.(\d+)\.\d+(\+.*)?", torch.__version__)
    return release is not None and (int(release[1]), int(release[2])) in TESTED


def override_of(setting: Any) -> Any:
    """Returns what the program has set one of torch's settings to. Later versions keep a value for each context."""
    held = setting.user_override
    return held.get() if type(held) is contextvars.ContextVar else held


def torch_build() -> str:
    return f"{torch.__version__} ({torch.version.git_version[:8]})"
