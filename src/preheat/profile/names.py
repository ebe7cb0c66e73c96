"""Dynamo's names for inputs: as the user would write them, and as torch's list of dynamic sources."""

from __future__ import annotations

import re
from collections.abc import Iterator

from preheat.profile.histogram import Axis
from preheat.profile.lattice import DYNAMIC
from preheat.profile.model import FrameProfile, Profile


def input_name(source: str) -> str:
    name = re.sub(r"^[LG]\['(\w+)'\]", r"\1", source)
    return re.sub(r"^___stack(\d+)", r"<value \1>", re.sub(r"^kwargs\['(\w+)'\]", r"\1", name))


def axis_name(axis: Axis) -> str:
    return input_name(axis[0]) + ("" if axis[1] is None else f".size({axis[1]})")


def _obstacle(source: str, frame: FrameProfile) -> str:
    """Returns why torch's list of dynamic sources cannot name an input, or "" if it can."""
    seen = frame.inputs[source]
    if isinstance(seen.size, tuple) and DYNAMIC not in seen.size:
        return "only its strides vary, and the list is of sizes"
    if any(name == source and isinstance(value, float) for signature in frame.rows for name, value in signature):
        return "it is a float, and the list is of sizes and integers"
    if " " in source or "," in source:
        return "torch drops spaces from the list and splits it at commas"
    try:
        re.compile(source)
    except re.error:
        return "torch would fail on it as a regular expression"
    return ""


def _entries(source: str, frame: FrameProfile) -> Iterator[str]:
    seen = frame.inputs[source]
    if seen.rank is None:
        yield source
    yield from (f"{source}:{dim}" for dim in range(seen.rank or 0) if seen.is_dynamic(dim))


def dynamic_sources(profile: Profile) -> tuple[str, dict[str, str]]:
    """Returns a value for TORCH_COMPILE_DYNAMIC_SOURCES, and why it lacks each varying source that it does."""
    entries: list[str] = []
    unmatched = {}
    for frame in profile.latest().values():
        for source in sorted(name for name, seen in frame.inputs.items() if seen.varies):
            if obstacle := _obstacle(source, frame):
                unmatched[source] = obstacle
            else:
                entries += _entries(source, frame)
    return ",".join(dict.fromkeys(entries)), unmatched
