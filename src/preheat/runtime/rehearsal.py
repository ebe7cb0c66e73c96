"""Calls a compiled function with made-up sizes, and leaves as little trace of that as it can."""

from __future__ import annotations

import contextlib
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from preheat.profile.histogram import Signature
from preheat.replay import compat, frames
from preheat.runtime.observers import Top
from preheat.runtime.region import Region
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
        training = [each.training for each in self.top.holds() if isinstance(each, torch.nn.Module)]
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

    @contextlib.contextmanager
    def state_kept(self) -> Iterator[None]:
        """Puts back the random generators, and the buffers of the modules at hand: batch norm's statistics."""
        held = [*self.top.holds(), *self.args, *self.kwargs.values()]
        modules = [each for each in held if isinstance(each, torch.nn.Module)]
        buffers = [
            (module._buffers, name, buffer, buffer.detach().clone())
            for root in modules
            for module in root.modules()
            for name, buffer in module._buffers.items()
            if type(buffer) is torch.Tensor and buffer.layout is torch.strided and not buffer.is_meta
        ]
        python_state = random.getstate()
        try:
            with torch.random.fork_rng(devices=range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
                yield
        finally:
            random.setstate(python_state)
            for table, name, buffer, content in buffers:
                table[name] = buffer
                if buffer.shape == content.shape and not torch.equal(buffer, content):
                    with torch.inference_mode():
                        buffer.data.copy_(content)


def _clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
