"""What untraced code can learn from torch about the process, beyond the state that every entry records."""

from __future__ import annotations

import types
import warnings
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch

from preheat.errors import NotReplayable
from preheat.replay.identity.fingerprint import name_of, nested_code
from preheat.replay.identity.origins import home_of, is_compiler, is_query, is_traced_state


def _process_group() -> object:
    group = torch.distributed
    return (
        group.is_available()
        and group.is_initialized()
        and (group.get_rank(), group.get_world_size(), group.get_backend())
    )


def _gpus() -> object:
    devices = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return [(it.name, it.major, it.minor, it.multi_processor_count, it.total_memory) for it in devices]


# Questions that take arguments, or that would start CUDA, each with one that tells as much.
ASKED_ANOTHER_WAY: dict[str, Callable[[], object]] = {
    **dict.fromkeys(("get_rank", "get_world_size", "is_initialized", "get_backend"), _process_group),
    **dict.fromkeys(("is_available", "device_count", "get_device_capability", "get_device_properties"), _gpus),
    **dict.fromkeys(("get_device_name", "is_bf16_supported"), _gpus),
    "current_device": lambda: torch.cuda.is_initialized() and torch.cuda.current_device(),
}


def answer_of(function: Any) -> Any:
    """Returns what one of torch's functions reports, and the switches that it reads. None if it does neither."""
    name = getattr(function, "__name__", "")
    if is_traced_state(name) or hasattr(torch.Tensor, name) or is_compiler(home_of(function)):
        return None
    if name in ASKED_ANOTHER_WAY and "backends" not in home_of(function):
        return repr(ASKED_ANOTHER_WAY[name]())
    switches = _switches(function) if isinstance(function, types.FunctionType) else None
    if not is_query(name):
        return switches
    try:
        with warnings.catch_warnings(action="ignore"):
            answer = function()
    except Exception as error:  # Most such functions need arguments, and answer about those.
        if isinstance(error, TypeError) and switches is None and name.startswith("_get"):
            raise NotReplayable(f"it asks torch for {name}(), which cannot be asked again") from None
        return switches, type(error).__name__
    if isinstance(answer, torch.Tensor):
        raise NotReplayable(f"it reads a tensor from {name_of(function)}()")
    return switches, answer


def _switches(function: types.FunctionType) -> list[tuple[str, bool]]:
    scope = function.__globals__
    names = sorted({name for code in nested_code(function.__code__) for name in code.co_names})
    return [(name, scope[name]) for name in names if type(scope.get(name)) is bool]


def is_settings_object(value: Any) -> bool:
    """Returns True for such as ``torch.backends.cudnn`` or a config module, whose settings are not in ``__dict__``."""
    if isinstance(value, torch.utils._config_module.ConfigModule):
        return True
    return not isinstance(value, type | types.FunctionType) and type(value).__module__.startswith("torch.backends")


def settings_of(holder: Any, names: Collection[str]) -> Iterator[tuple[str, Any]]:
    for name in names:
        try:
            with warnings.catch_warnings(action="ignore"):
                value = getattr(holder, name)
        except (AttributeError, AssertionError, RuntimeError):
            continue
        if not name.startswith("__"):
            yield name, value
