"""Sets an optimizer up as Dynamo does while it traces a step. The guards of that trace hold only afterwards."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from preheat.entry.records import Capturable, OptimizerSetup


def set_up(optimizer: Any, setup: OptimizerSetup, undo: contextlib.ExitStack) -> bool:
    """Creates an optimizer's state as the trace did, and returns False if that fails.

    ``undo`` takes it all back. If the entry does not fit, the step may create other state, or none.
    """
    if not isinstance(optimizer, torch.optim.Optimizer) or setup.group >= len(optimizer.param_groups):
        return False
    undo.callback(_remove_new_state, optimizer.state, {key: bool(held) for key, held in optimizer.state.items()})
    try:
        with contextlib.ExitStack() as meanwhile:
            if setup.capturable is not Capturable.UNCHANGED:
                _move_steps(optimizer, undo)
                _make_capturable(optimizer, undo if setup.capturable is Capturable.FOR_GOOD else meanwhile)
            optimizer._init_group(optimizer.param_groups[setup.group], *([] for _ in range(setup.lists)))
    except Exception:  # If the step gets as far, it meets the same error itself.
        return False
    return True


def _set(table: dict[str, Any], key: str, value: Any, undo: contextlib.ExitStack) -> None:
    undo.callback(table.__setitem__, key, table[key])
    table[key] = value


def _move_steps(optimizer: Any, undo: contextlib.ExitStack) -> None:
    for parameter, state in optimizer.state.items():
        if "step" in state and state["step"].is_cpu:
            _set(state, "step", state["step"].to(parameter.device), undo)


def _make_capturable(optimizer: Any, undo: contextlib.ExitStack) -> None:
    """Makes each new group that is wholly on GPUs count its steps there."""
    for group in optimizer.param_groups:
        if "capturable" in group and all(each.is_cuda and each not in optimizer.state for each in group["params"]):
            _set(group, "capturable", True, undo)


def _remove_new_state(state: dict[Any, Any], was_filled: dict[Any, bool]) -> None:
    for key in list(state):
        if key not in was_filled:
            del state[key]
        elif not was_filled[key]:
            state[key].clear()
