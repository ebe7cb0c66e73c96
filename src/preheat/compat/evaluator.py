"""torch's frame evaluator and its guards, which are written in C++ and need no import of Dynamo."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from types import CellType, CodeType
from typing import Any, Protocol

import torch

eval_frame = torch._C._dynamo.eval_frame
guards = torch._C._dynamo.guards


class Frame(Protocol):
    """A frame about to run, as torch hands it to a callback."""

    f_code: CodeType
    f_locals: dict[str, Any]
    f_globals: dict[str, Any]
    f_builtins: dict[str, Any]
    closure: tuple[CellType, ...]


class Verdict(Protocol):
    """What a callback answers. ``guarded_code`` is the variant to run, or None to run the frame as it is."""

    frame_exec_strategy: Any
    apply_to_code: bool
    guarded_code: Any


@contextlib.contextmanager
def frames_unwatched() -> Iterator[None]:
    """Turns the frame callback off for the block, so that nothing in it is compiled."""
    prior = eval_frame.set_eval_frame(None)
    try:
        yield
    finally:
        eval_frame.set_eval_frame(prior)


def never_compile(code: CodeType, below: bool = False) -> None:
    """Keeps a code object's frames from every callback. With ``below``, also the frames that they call."""
    action = eval_frame._FrameAction
    strategy = eval_frame._FrameExecStrategy(action.SKIP, action.SKIP if below else action.DEFAULT)
    eval_frame.set_code_exec_strategy(code, strategy)


def loaded_variants(code: CodeType) -> list[Any]:
    """Returns the variants that the evaluator holds for a code object, each with ``code`` and ``guard_manager``."""
    return list(eval_frame._debug_get_cache_entry_list(code))
