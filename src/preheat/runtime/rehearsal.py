"""Calls a compiled function with made-up sizes."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from preheat.profile.histogram import Signature
from preheat.replay import compat, frames
from preheat.runtime.observers import Top
from preheat.runtime.region import Compiled, Region
from preheat.runtime.resizing import resized


@dataclass(frozen=True)
class Call:
    """A real call of a compiled function."""

    top: Top
    region: Region
    entry: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    @property
    def signature(self) -> Signature:
        return self.top.recorder.reader.signature(self.args, self.kwargs)

    @property
    def kind(self) -> str:
        """What, apart from sizes, is likely to need variants of its own."""
        given = [*self.args, *(self.kwargs[name] for name in sorted(self.kwargs))]
        tensors = sorted({f"{it.dtype} {it.device.type}" for it in frames.leaves(given) if torch.is_tensor(it)})
        flags = [it for it in given if it is None or type(it) is bool]
        training = [each.training for each in self.objects() if issubclass(type(each), torch.nn.Module)]
        modes = (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch._C._is_any_autocast_enabled())
        return repr((tensors, flags, training, modes))

    def again(self, signature: Signature, region: Region | None = None) -> float:
        """Makes the call with another signature, and returns the seconds that it took."""
        args, kwargs = resized(self.top.recorder.reader.parameters, self.args, self.kwargs, signature)
        started = _clock()
        prior = compat.eval_frame.set_eval_frame(region or self.region)
        try:
            self.entry(*args, **kwargs)
        finally:
            compat.eval_frame.set_eval_frame(prior)
        return _clock() - started

    def compile_only(self, signature: Signature) -> None:
        """Compiles or loads the first graph of the call, and runs none of it."""
        with contextlib.suppress(Compiled):
            self.again(signature, self.region.for_compiling(self.top.function.__code__))

    def objects(self) -> list[Any]:
        """What the call is given, and what its function belongs to, holds or names."""
        return list(frames.leaves([self.top.holds(), list(self.args), dict(self.kwargs)]))


def _clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
