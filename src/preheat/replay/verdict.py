"""The answers that torch's frame evaluator accepts from a callback, built without Dynamo's classes."""

from __future__ import annotations

import types
import weakref
from collections.abc import Callable
from typing import Any

from preheat.compat import evaluator
from preheat.compat.evaluator import Frame, Verdict
from preheat.replay.identity import ambient

_Action = evaluator.eval_frame._FrameAction
_Strategy = evaluator.eval_frame._FrameExecStrategy


class ReplayedGuards:
    """What the evaluator, and Dynamo when it compiles another variant, expect of a cache entry's guards."""

    def __init__(self, check: Callable[[dict[str, Any]], bool], frame: Frame, modules: dict[str, Any]) -> None:
        self.root = evaluator.guards.RootGuardManager()
        label = ["a guard of the stored entry failed; `preheat why` says which"]
        self.root.add_global_state_guard(evaluator.guards.GlobalStateGuard(), label, None)
        self.root.add_torch_function_mode_stack_guard(ambient.torch_function_modes(), label, None)
        self.root.add_default_device_guard(label, None)
        # An epilogue runs with __torch_function__ off, as Dynamo's own accessors do.
        self.root.add_epilogue_lambda_guard(check, label, None)
        self.diff_guard_root = self.root
        self.check = self.root.check
        self.check_verbose = self.root.check_verbose
        # Dynamo counts recompiles apart for each module that is guarded by identity.
        self.id_matched_objs = {name: weakref.ref(module) for name, module in modules.items()}
        self.global_scope = {"G": frame.f_globals}
        self.closure_vars: dict[str, Any] = {}
        self.guard_fail_fn = self.cache_entry = self.extra_state = None

    def collect_diff_guard_sources(self) -> set[str]:
        return set()

    def populate_diff_guard_manager(self) -> None:
        """Does nothing. Dynamo calls it to check only the guards that differ, but ours are always all checked."""


def run(code: types.CodeType, guards: ReplayedGuards, name: str) -> Verdict:
    guarded = types.SimpleNamespace(
        code=code,
        guard_manager=guards,
        compile_id="stored",
        trace_annotation=f"Torch-Compiled Region: {name} (preheat)",
    )
    strategy = _Strategy(_Action.DEFAULT, _Action.DEFAULT)
    return types.SimpleNamespace(frame_exec_strategy=strategy, apply_to_code=True, guarded_code=guarded)


def skip(always: bool, below: bool = False) -> Verdict:
    """Returns the verdict to run the frame as it is: once or always, with or without the frames that it calls."""
    strategy = _Strategy(_Action.SKIP, _Action.SKIP if below else _Action.DEFAULT)
    return types.SimpleNamespace(frame_exec_strategy=strategy, apply_to_code=always, guarded_code=None)


def is_at_limit(verdict: Verdict) -> bool:
    """Returns whether this is Dynamo's answer for a frame that has as many variants as it allows."""
    return bool(verdict.frame_exec_strategy.cur_action == _Action.RUN_ONLY)


def once(verdict: Verdict) -> Verdict:
    """Returns a verdict to run the frame as it is, changed so that the callback is asked again at the next call."""
    return types.SimpleNamespace(
        frame_exec_strategy=verdict.frame_exec_strategy, apply_to_code=False, guarded_code=None
    )


def skips_below(verdict: Verdict) -> bool:
    return bool(verdict.frame_exec_strategy.recursive_action == _Action.SKIP)


def is_plain_skip(verdict: Verdict) -> bool:
    """Returns False for a skip that holds for one call only, or that comes from the recompile limit."""
    return bool(verdict.apply_to_code and verdict.frame_exec_strategy.cur_action == _Action.SKIP)
