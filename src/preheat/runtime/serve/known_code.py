"""The code objects that have reached a callback, and which of them can be compiled at all."""

from __future__ import annotations

import inspect
import weakref
from types import CodeType

import torch

from preheat.compat import dynamo_if_loaded, evaluator
from preheat.compat.evaluator import Frame
from preheat.process import SharedState
from preheat.replay import frames

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_MODULE_FILE = torch.nn.modules.module.__file__


class _KnownCode(SharedState):
    def __init__(self) -> None:
        # By id, since code objects compare by content.
        self.tops: weakref.WeakValueDictionary[int, CodeType] = weakref.WeakValueDictionary()
        self.visited: weakref.WeakValueDictionary[int, CodeType] = weakref.WeakValueDictionary()
        self.has_dynamo = False


def mark_top(code: CodeType) -> None:
    """Notes that the user asked for this code to be compiled, so that it is even if it shows no sign of tensors."""
    _KnownCode.get().tops[id(code)] = code


def is_top(code: CodeType) -> bool:
    return _KnownCode.get().tops.get(id(code)) is code


def is_never_compiled(frame: Frame) -> bool:
    """Returns True for generators, class and module bodies, and code that Dynamo is known to leave alone."""
    code = frame.f_code
    if frames.is_own_file(code.co_filename) and not frames.is_trampoline(frame):
        return True
    if code.co_flags & _RESUMABLE or not code.co_flags & inspect.CO_OPTIMIZED:
        return True
    # Every call of a module passes through here, so no store should have to say so.
    if code.co_filename == _MODULE_FILE:
        return True
    # Dynamo skips these by a rule of their own, so no entry is ever stored for them.
    home, name = str(frame.f_globals.get("__name__")), code.co_name
    builds_tuple = (home, name) == ("collections", "_make") or (home.startswith("namedtuple_") and name == "<lambda>")
    return builds_tuple and not is_top(code)


def note_visit(code: CodeType) -> None:
    """Makes sure that ``torch.compiler.reset()`` will clear the code's variants, whenever Dynamo is imported."""
    known = _KnownCode.get()
    known.visited[id(code)] = code
    if known.has_dynamo:
        dynamo_if_loaded.note_code(code)
    if dynamo_if_loaded.is_loaded():
        dynamo_if_loaded.prepare_optimizers()


def _hand_over_to_dynamo() -> None:
    known = _KnownCode.get()
    known.has_dynamo = True
    for reference in known.visited.valuerefs():
        if (code := reference()) is not None:
            dynamo_if_loaded.note_code(code)
            for variant in evaluator.loaded_variants(code):
                dynamo_if_loaded.note_origin(variant.code, code)


dynamo_if_loaded.when_loaded(_hand_over_to_dynamo)
