"""The outermost call of a compiled function that a thread is in, and whether a miss has left part of it to eager."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from preheat.compat import version
from preheat.entry.digest import of_inputs
from preheat.process import SharedState
from preheat.profile.histogram import Signature
from preheat.replay import frames
from preheat.runtime.observe.calls import EntryFrame

_MODES = ("gradients", "inference mode", "autocast")


class OuterCall(NamedTuple):
    top: EntryFrame
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    @property
    def signature(self) -> Signature:
        return self.top.counter.reader.signature(self.args, self.kwargs)

    @property
    def traits(self) -> tuple[Any, ...]:
        """The call's dtypes, flags and modes. Calls that differ in these are likely to need variants of their own."""
        given = [*self.args, *(self.kwargs[name] for name in sorted(self.kwargs))]
        tensors = sorted(
            {f"{it.dtype} {it.device.type}" for it in frames.leaves(given) if issubclass(type(it), torch.Tensor)}
        )
        flags = [it for it in given if it is None or type(it) is bool]
        training = [each.training for each in self.objects() if issubclass(type(each), torch.nn.Module)]
        modes = (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch._C._is_any_autocast_enabled())
        return tensors, flags, training, modes

    @property
    def manner(self) -> str:
        """The call's traits in words."""
        tensors, flags, training, modes = self.traits
        words = [f"{each.removeprefix('torch.')} tensors" for each in tensors]
        words += [f"the flags {flags}"] * bool(flags)
        words += [f"modules in {'/'.join('train' if it else 'eval' for it in training)} mode"] * bool(training)
        words += [f"{name} {'on' if it else 'off'}" for name, it in zip(_MODES, modes, strict=True)]
        return ", ".join(words)

    def objects(self) -> list[Any]:
        """Returns what the call is given, and what its function belongs to, holds or names."""
        return list(frames.leaves([self.top.holds(), list(self.args), dict(self.kwargs)]))

    @property
    def lookup(self) -> str:
        """The key under which the missed calls of this function are stored."""
        return of_inputs(self.top.key, self.top.counter.identity.code, version.torch_build())


class _OfThread(threading.local):
    # The fields of an OuterCall, or None between calls. A plain tuple is quicker to make.
    call: tuple[Any, ...] | None = None
    is_eager = False
    # Only rises, so that it can be compared across several calls.
    eager_notes = 0
    # Whether a frame of this call has hit after earlier misses.
    is_changing_over = False
    # Each is told whether the call returned.
    endings: tuple[Callable[[bool], None], ...] = ()

    def end(self, has_returned: bool) -> None:
        endings, self.endings = self.endings, ()
        for ending in endings:
            ending(has_returned)


class Outermost(SharedState):
    def __init__(self) -> None:
        self.of_thread = _OfThread()


def current() -> OuterCall | None:
    """Returns this thread's outermost call, or None if there is none whose arguments can be named."""
    fields = Outermost.get().of_thread.call
    return OuterCall(*fields) if fields and fields[0] is not None else None


def at_end(ending: Callable[[bool], None]) -> None:
    """Tells ``ending`` whether this thread's outermost call returns or raises. With no such call, it does so now."""
    thread = Outermost.get().of_thread
    thread.endings += (ending,)
    if thread.call is None:
        thread.end(True)


def is_changing_over() -> bool:
    return Outermost.get().of_thread.is_changing_over


def note_change_over() -> None:
    thread = Outermost.get().of_thread
    if thread.call is not None:
        thread.is_changing_over = True
        at_end(lambda _: setattr(thread, "is_changing_over", False))


def note_eager() -> None:
    thread = Outermost.get().of_thread
    thread.is_eager = True
    thread.eager_notes += 1
