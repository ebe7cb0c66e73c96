"""Dynamo's record of which sizes and numbers have varied, in and out of stored form.

Each input is a JSON list of its scalar, size and stride. Each of those is null (never seen), "?" (it varied), a
number, or a list of these, in which "S2" stands for a stride that follows from dimension 2.
"""

from __future__ import annotations

import contextlib
import copy
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch._dynamo import pgo

from preheat.compat import dynamo
from preheat.compat.evaluator import Frame

VARYING_NUMBER = json.dumps(["?", "?", "?"])


def state_of(frame: Frame) -> Any:
    return pgo.get_code_state()[dynamo.code_id(frame)].automatic_dynamic


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_plain(each) for each in value]
    if isinstance(value, pgo.InferStride):
        return f"S{value.dim}"
    return None if value is pgo.auto_unset else value if type(value) in (int, float) else "?"


def _live(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_live, value))
    if isinstance(value, str):
        return pgo.auto_dynamic if value == "?" else pgo.InferStride(int(value[1:]))
    return pgo.auto_unset if value is None else value


def as_dynamo(parts: Iterable[Any]) -> Any:
    return pgo.FrameStateSizeEntry(*map(_live, parts))


def read(frame: Frame) -> dict[str, str]:
    # Weights never become dynamic, and would be most of the record.
    inputs = {name: seen for name, seen in state_of(frame).items() if "._parameters[" not in name}
    return {name: json.dumps(_plain((seen.scalar, seen.size, seen.stride))) for name, seen in inputs.items()}


@contextlib.contextmanager
def restored_on_error(frame: Frame) -> Iterator[None]:
    """Puts Dynamo's record of the frame's sizes back as it was, if the block raises."""
    state = state_of(frame)
    before = {name: copy.copy(seen) for name, seen in state.items()}
    try:
        yield
    except Exception:
        state.clear()
        state.update(before)
        raise


def seed(frame: Frame, stored: Mapping[str, str]) -> None:
    """Makes Dynamo go on as if it had traced the stored variant in this process."""
    state = state_of(frame)
    for name, text in stored.items():
        state[name] |= as_dynamo(json.loads(text))
