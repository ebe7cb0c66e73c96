"""What runs in a worker: it makes the call that missed, compiles its frame, and stores the entry."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Mapping
from typing import Any, NoReturn

import msgspec
import torch

from preheat import process
from preheat.compat import dynamo_if_loaded, evaluator, inductor, memory_file
from preheat.compat.evaluator import Verdict
from preheat.counters import Outcome as Served
from preheat.entry.digest import ContentDigest
from preheat.entry.records import Action, Declined, Entry, Record
from preheat.errors import NotReplayable, PreheatWarning
from preheat.host import events, stores
from preheat.process import State
from preheat.profile import live
from preheat.runtime.background import fence
from preheat.runtime.background.frame_call import FrameCall
from preheat.runtime.background.outcome import Ending, Outcome
from preheat.runtime.serve.answers import Answer, Miss
from preheat.runtime.serve.arrival import Arrival, CompileOptions
from preheat.runtime.serve.policies import Compile
from preheat.runtime.serve.region import Region
from preheat.store.cache import Cache, CacheView
from preheat.store.journal import Event

_LONGEST_REASON = 300


class _CompileForParent(Compile):
    def decide(self, arrival: Arrival, miss: Miss) -> Answer:
        # The parent has saved the sizes that it has met since the fork.
        live.stored(refresh=True)
        return super().decide(arrival, miss)


class _EntriesInUse(State):
    def __init__(self) -> None:
        self.count = 0

    def on_use(self, key: str) -> None:
        self.count += key.startswith(Entry.kind)


class _WithoutDoubts(CacheView):
    """Drops what Dynamo concludes from failing on a copy of a call. The cause may be something that the copy lacks."""

    def __init__(self, inner: Cache) -> None:
        super().__init__(inner)
        self.abandoned: list[Entry] = []

    def publish(self, lookup: str, record: Record, blobs: Mapping[ContentDigest, bytes], share: bool = True) -> str:
        if isinstance(record, Entry) and record.action is not Action.RUN and record.body:
            self.abandoned.append(record)
        elif not isinstance(record, Declined):
            return self.inner.publish(lookup, record, blobs, share)
        return ""


class _Worker(Region):
    """A region that ends the process instead of running the first frame, unless that is needed to reach others."""

    def __init__(self, call: FrameCall, channel: int, has_copy: bool) -> None:
        policy, cache = _CompileForParent(), stores.current()
        self._view = _WithoutDoubts(cache) if has_copy and cache else None
        super().__init__(CompileOptions(call.options), lambda: policy, lambda: self._view or cache)
        # Imported only in a worker, since it brings in the whole hand-over.
        from preheat.runtime.background.handover.modules import is_programs_own

        self._is_programs_own = is_programs_own
        self._channel = channel
        self._has_copy = has_copy
        self._fence = fence.Fence(_finish)
        self._has_told = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        """Ends the worker before it runs one of the program's modules. Dynamo imports for real, with the fence down."""
        if self._is_programs_own(name, path):
            if not self._has_told:
                _tell(self._channel, Outcome(Ending.TOO_EARLY, f"it imports {name} as it runs"))
            _finish()

    def serve(self, arrival: Arrival) -> Verdict:
        self._fence.take_down()
        answer = super().serve(arrival) if self._has_told else self._serve_first(arrival)
        if arrival.state.at_limit:
            _finish()
        # Uploads cannot go on behind the fence.
        process.flush()
        self._fence.put_up()
        return answer

    def _serve_first(self, arrival: Arrival) -> Verdict:
        reported: list[Event] = []
        events.subscribe(reported.append)
        entries = _EntriesInUse.get()
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", PreheatWarning)
                answer = super().serve(arrival)
            process.flush()
        except Exception as error:
            _tell(self._channel, _failure(error))
            _finish()
        faults = [str(it.message).removeprefix("preheat: ") for it in caught if it.category is PreheatWarning]
        outcome = _outcome(entries.count > 0, reported, faults)
        if self._view and self._view.abandoned:
            cause = next((each.reason for each in self._view.abandoned[0].breaks), "it gave no reason")
            outcome = Outcome(Ending.ABANDONED, f"Dynamo gave it up ({cause}), so only what it calls can be compiled")
        _tell(self._channel, msgspec.structs.replace(outcome, had_copy=self._has_copy))
        self._has_told = True
        if outcome.why or self._has_copy or not (_leads_on(answer) and fence.unshare_memory()):
            _finish()
        return answer

    def run(self, call: FrameCall) -> NoReturn:
        sys.meta_path.insert(0, self)
        try:
            self._fence.put_up()
            evaluator.eval_frame.set_eval_frame(self)
            call.function(*call.args, **call.kwargs)
        finally:
            evaluator.eval_frame.set_eval_frame(None)
            self._fence.take_down()
            _finish()


def _leads_on(answer: Verdict) -> bool:
    """Returns whether running the frame may lead to others: it has a graph break, or Dynamo has given it up."""
    return answer.guarded_code is None or any("__resume" in name for name in answer.guarded_code.code.co_names)


def _outcome(has_entry: bool, reported: list[Event], faults: list[str]) -> Outcome:
    if has_entry:
        return Outcome(Ending.FOUND if all(it.outcome == Served.DIRECT_HIT for it in reported) else Ending.STORED)
    if faults:
        return Outcome(Ending.FAILED, faults[-1])
    if unstored := next((it.unstored for it in reported if it.unstored), ""):
        return Outcome(Ending.IMPOSSIBLE, f"what it compiles to cannot be stored, since {unstored}")
    if any(it.outcome == Served.EAGER_FALLBACK for it in reported):
        return Outcome(Ending.BAD_CALL, "no stored graph fits it, and there is no C++ compiler here")
    return Outcome(Ending.BAD_CALL, "Dynamo made no variant for it")


def _failure(error: Exception) -> Outcome:
    if isinstance(error, NotReplayable):
        return Outcome(Ending.IMPOSSIBLE, f"it cannot be handed to a worker, since {error}")
    # Dynamo raises this where the program's own operation would fail.
    ending = Ending.BAD_CALL if type(error).__name__ == "TorchRuntimeError" else Ending.FAILED
    text = next(iter(str(error).strip().splitlines()), "")[:_LONGEST_REASON]
    return Outcome(ending, f"its compile failed with {type(error).__name__}: {text}")


def _tell(channel: int, outcome: Outcome) -> None:
    os.write(channel, msgspec.json.encode(outcome) + b"\n")


def _finish() -> NoReturn:
    try:
        process.flush()
    finally:
        os._exit(0)


def gpu_in_use() -> int | None:
    """Returns the current GPU, if the program has memory on any. A fork cannot ask this."""
    is_used = torch.cuda.is_initialized() and any(map(torch.cuda.memory_reserved, range(torch.cuda.device_count())))
    return torch.cuda.current_device() if is_used else None


def work(arrival: Arrival, channel: int, gpu: int | None) -> None:
    """Compiles the frame that has arrived, in a fork of its process. The outcome is written to ``channel``."""
    try:
        # Under -W error, torch's own warnings would end the compile.
        warnings.simplefilter("ignore")
        # One compiler at a time leaves cores to the program, and keeps every process in the worker's group.
        dynamo_if_loaded.compile_on_one_thread()
        call = FrameCall.of(arrival)
        if not torch.cuda._is_in_bad_fork():
            _Worker(call, channel, has_copy=False).run(call)
        _move_to_new_python(call, channel, gpu)
    except Exception as error:
        _tell(channel, _failure(error))


def _move_to_new_python(call: FrameCall, channel: int, gpu: int | None) -> NoReturn:
    """Replaces this process, since a fork cannot use CUDA. It keeps its id, group, priority and lifeline."""
    import subprocess

    from preheat.runtime.background import handover

    # A server that embeds Python, such as uWSGI, names itself here.
    if not os.path.basename(sys.executable or "").startswith("python"):
        raise NotReplayable(f"a fork cannot use CUDA, and sys.executable ({sys.executable}) is not Python")
    if inductor.freezes_weights():
        raise NotReplayable("freezing needs the values of the weights, and a worker for a GPU gets none")
    with open(memory_file.create("preheat-call"), "w+b") as file:
        file.write(handover.write(call, gpu))
        file.seek(0)
        for descriptor in (file.fileno(), channel):
            os.set_inheritable(descriptor, True)
        start = f"import sys; sys.path[:] = sys.argv[3:]; import {__name__} as it; it.work_on_file(*sys.argv[1:3])"
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        os.execv(sys.executable, [sys.executable, *flags, "-c", start, *map(str, (file.fileno(), channel, *sys.path))])


def work_on_file(descriptor: str, channel: str) -> NoReturn:
    """Goes on with ``work`` in the new Python. The frame cannot run there, since its tensors have no values."""
    from preheat.runtime.background import handover

    try:
        warnings.simplefilter("ignore")
        os.set_inheritable(int(channel), False)
        with open(int(descriptor), "rb") as file:
            data = file.read()
        with handover.read(data) as call:
            _Worker(call, int(channel), has_copy=True).run(call)
    except Exception as error:
        _tell(int(channel), _failure(error))
    _finish()
