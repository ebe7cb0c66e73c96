"""A quick sketch of a frame's model and call, to tell which of many entries to try first. It decides nothing else.

All configurations of one class share a key, and trying an entry of a large model takes about 10 ms.
"""

from __future__ import annotations

from typing import Any

import torch

from preheat.compat.evaluator import Frame
from preheat.entry.digest import of_inputs
from preheat.replay import frames
from preheat.replay.identity.fingerprint import literal

_NUMBERS = (bool, int, float, type(None))


def _model_of(frame: Frame) -> Any:
    for value in frame.f_locals.values():
        value = value[0] if type(value) is tuple and value else value
        value = value.__self__ if type(value).__name__ == "method" else value
        if issubclass(type(value), torch.nn.Module):
            return value
    return None


def sketch(frame: Frame) -> list[str]:
    """Returns a digest each of the model's layers, numbers and strings.

    They are kept apart, since strings such as paths vary between machines.
    """
    layers: list[object] = []
    numbers: list[object] = []
    strings: list[object] = []
    waiting, seen = [model] if (model := _model_of(frame)) is not None else [], set()
    with torch._C.DisableTorchFunction():
        while waiting:
            if id(owner := waiting.pop()) in seen:
                continue
            seen.add(id(owner))
            state = getattr(owner, "__dict__", {})
            weights = [it for it in state.get("_parameters", {}).values() if type(it) is torch.nn.Parameter]
            layers.append((type(owner).__name__, [(str(it.dtype), it.is_nested or str(it.shape)) for it in weights]))
            numbers += [it for it in state.values() if type(it) in _NUMBERS]
            strings += [it for it in state.values() if type(it) is str]
            waiting += state.get("_modules", {}).values()
            waiting.append(state.get("config"))
    return [of_inputs(part)[:8] for part in (layers, numbers, strings)] if seen else []


def distance(stored: list[str], live: list[str]) -> list[bool]:
    return [a != b for a, b in zip(stored, live, strict=False)]


def of_call(frame: Frame) -> tuple[list[object], list[object]]:
    """Returns what is plain to see of a frame's inputs and globals: all but sizes and numbers, and then those."""
    kinds: list[object] = []
    sizes: list[object] = []
    named: list[Any] = [it for it in map(frame.f_globals.get, frame.f_code.co_names) if type(it) in (*_NUMBERS, str)]
    with torch._C.DisableTorchFunction():
        for value in (*frames.inputs(frame), *named):
            if type(value) in (torch.Tensor, torch.nn.Parameter) and not value.is_nested:
                kinds.append((value.dtype, value.dim(), value.requires_grad))
                sizes.append(tuple(value.shape))
            elif type(value) in (int, float):
                sizes.append(literal(value))
            else:
                kinds.append(literal(value) if type(value) in (*_NUMBERS, str) else type(value).__name__)
    return kinds, sizes
