"""Hands a call to a new Python, for a worker that cannot be a fork: a fork cannot use CUDA.

The new process gets all that a trace can look at, less the values of large tensors. Whatever does not arrive whole is a
``Placeholder`` there. An entry checks the type of each object that its trace saw, so the worst outcome is a miss.
A frame that Dynamo gives up on there gets no entry.

The bytes are a series of pickles. The first holds the search path, the outline of the program's modules and the
libraries to import. Each later one is a step, which takes effect as it is loaded.
"""

from __future__ import annotations

import contextlib
import io
import pickle
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from preheat.compat import evaluator
from preheat.errors import NotReplayable
from preheat.replay import bytecode
from preheat.replay.identity.fingerprint import cells
from preheat.runtime.background.frame_call import FrameCall
from preheat.runtime.background.handover import modules, state, writer
from preheat.runtime.background.handover.reach import Reach
from preheat.runtime.observe import calls
from preheat.runtime.serve import known_code

_RECURSION_LIMIT = 4000


class _Parcel(NamedTuple):
    call: FrameCall
    saved: state.State
    # Of the frame's ``EntryFrame``, if it has one.
    owner: Sequence[Any] | None
    resumed: bytecode.Resumed | None


def write(call: FrameCall, gpu: int | None = None) -> bytes:
    """Returns the call and this thread's state. It is for a throwaway fork, and does not touch CUDA.

    ``gpu`` is the current GPU, which only the parent could ask for.
    """
    with evaluator.frames_unwatched(), _failing_as("what it uses cannot be copied to a worker"):
        saved = state.State.of_this_thread(gpu)
        sys.setrecursionlimit(max(sys.getrecursionlimit(), _RECURSION_LIMIT))
        with torch._C.DisableTorchFunction():
            parcel = _Parcel(call, saved, _entry_owner(call), _as_resumed(call.function.__code__))
            reach = Reach([*state.registrations(), parcel])
            steps = writer.dumps(reach)
        return pickle.dumps((sys.path, sys.argv, reach.modules.outline(), reach.libraries())) + steps


@contextlib.contextmanager
def read(data: bytes) -> Iterator[FrameCall]:
    """Rebuilds the call in a new process, which must end after the block: the program's modules replace its own."""
    stream = io.BytesIO(data)
    with contextlib.ExitStack() as stack:
        with _failing_as("what it uses cannot be rebuilt in a worker"):
            sys.path[:], sys.argv[:], outline, libraries = pickle.load(stream)
            modules.set_up(outline, libraries)
            # It keeps alive all that it has loaded, since the program may hold an object by a weak reference alone.
            reader = _Reader(stream)
            while stream.tell() < len(data):
                if type(step := reader.load()) is _Parcel:
                    call, saved, owner, resumed = step
            stack.enter_context(saved.restored())
        if call.is_top:
            known_code.mark_top(call.function.__code__)
        if resumed is not None:
            bytecode.note_resumed(resumed)
        # The profile knows a top frame for as long as this lives.
        _entry = None if owner is None else calls.EntryFrame(call.function, owner)
        yield call


class _Reader(pickle.Unpickler):
    def persistent_load(self, substitute: Any) -> Any:
        return substitute


@contextlib.contextmanager
def _failing_as(problem: str) -> Iterator[None]:
    try:
        yield
    except NotReplayable:
        raise
    except Exception as error:  # Pickling runs the program's code and its libraries'.
        raise NotReplayable(f"{problem} ({error!r})") from error


def _entry_owner(call: FrameCall) -> Sequence[Any] | None:
    function, code = call.function, call.function.__code__
    first = call.args[0] if code.co_argcount else tuple(call.args)
    local = cells(function) | dict.fromkeys(code.co_varnames[:1], first)
    frame: Any = types.SimpleNamespace(f_code=code, f_locals=local, closure=function.__closure__)
    return calls.entry_owner(frame)


def _as_resumed(code: types.CodeType) -> bytecode.Resumed | None:
    original = bytecode.original_of(code)
    if original is code or bytecode.as_resumed(code):
        return bytecode.as_resumed(code)
    from preheat.compat import dynamo

    return bytecode.Resumed(code, original, dynamo.resume_metadata(code))
