"""The versions of torch and Python that preheat is tested on, and the differences that the warm path meets."""

from __future__ import annotations

import contextvars
import re
import sys
from typing import Any

import torch

TESTED = ((2, 11), (2, 12), (2, 13), (2, 14), (2, 15), (2, 16))
# Accounting for a trace reads bytecode, which each version of Python changes.
TESTED_PYTHONS = ((3, 11), (3, 12), (3, 13), (3, 14))
RELEASE = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))

# Whether autograd hands a backward its gradients in one list, which the backward may empty.
BOXES_GRADIENTS = RELEASE >= (2, 13)
# The attribute by which a graph's output tells the next graph which of its sizes are dynamic.
DYNAMIC_SIZES_MARK = "_dynamo_propagated_dynamic_indices" if RELEASE >= (2, 13) else "_dynamo_weak_dynamic_indices"


def is_tested() -> bool:
    return not why_untested()


def why_untested() -> str:
    """Returns what preheat is not tested on in this process, and what it is tested on. It is "" if all is tested."""
    if sys.platform == "win32":
        return "Windows is untested (use Linux)"
    # A nightly build may differ from the release in any way.
    release = re.fullmatch(r"(\d+)\.(\d+)\.\d+(\+.*)?", torch.__version__)
    if release is None or (int(release[1]), int(release[2])) not in TESTED:
        return f"torch {torch.__version__} is untested (use a release from {_span(TESTED)})"
    if sys.version_info[:2] not in TESTED_PYTHONS:
        return f"Python {_dotted(sys.version_info[:2])} is untested (use {_span(TESTED_PYTHONS)})"
    if "t" in sys.abiflags:
        return "free-threaded Python is untested (use the usual build)"
    return ""


def _dotted(version: tuple[int, int]) -> str:
    return ".".join(map(str, version))


def _span(versions: tuple[tuple[int, int], ...]) -> str:
    return f"{_dotted(versions[0])} to {_dotted(versions[-1])}"


def override_of(setting: Any) -> Any:
    """Returns what the program has set one of torch's settings to. Later versions keep a value for each context."""
    held = setting.user_override
    return held.get() if type(held) is contextvars.ContextVar else held


def set_override(setting: Any, value: Any) -> None:
    if type(setting.user_override) is contextvars.ContextVar:
        setting.user_override.set(value)
    else:
        setting.user_override = value


def torch_build() -> str:
    return f"{torch.__version__} ({torch.version.git_version[:8]})"
