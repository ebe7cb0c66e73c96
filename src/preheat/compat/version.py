"""The versions of torch that preheat is tested on."""

from __future__ import annotations

import re

import torch

TESTED = ((2, 13), (2, 14), (2, 15), (2, 16))


def is_tested() -> bool:
    """Returns True for a release of a tested version. A nightly build may differ from the release in any way."""
    release = re.fullmatch(r"(\d+)\.(\d+)\.\d+(\+.*)?", torch.__version__)
    return release is not None and (int(release[1]), int(release[2])) in TESTED


def torch_build() -> str:
    return f"{torch.__version__} ({torch.version.git_version[:8]})"
