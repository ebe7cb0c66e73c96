"""Remembers calls that were left to eager, so that the next one like them costs no lookup.

Running a frame eagerly is never wrong. So the only risk is to overlook an entry that has come to fit. Against that, a
remembered miss holds one failed guard for each entry, which is tried again at each call, and it expires.
"""

from __future__ import annotations

import dataclasses
import time
import types
from collections.abc import Callable, Container, Hashable
from dataclasses import dataclass
from typing import Any

import torch

from preheat.compat import evaluator
from preheat.compat.evaluator import Frame
from preheat.replay import frames
from preheat.replay.guards import obstacles
from preheat.replay.guards.obstacles import Obstacle
from preheat.runtime.serve.answers import Eager, Miss

# A miss is remembered for this many times as long as its lookup took, so that lookups take little of the time.
_LOOKUPS_PER_LIFE = 100
_SHORTEST_LIFE = 1.0
_LONGEST_LIFE = 60.0
_PLAIN = frozenset({bool, int, float, str})
# Looked up once, since every repeated miss needs them.
_Tensor, _is_grad_enabled, _is_inference_on = torch.Tensor, torch.is_grad_enabled, torch.is_inference_mode_enabled
_is_autocast_on, _count_function_modes = torch._C._is_any_autocast_enabled, torch._C._len_torch_function_stack


def key_of(frame: Frame) -> tuple[Any, ...]:
    """Returns what calls must share to count as repeats: modes, sizes, types, and the models and functions given."""
    key: list[Any] = [_is_grad_enabled(), _is_inference_on(), _is_autocast_on(), _count_function_modes()]
    for value in frames.inputs(frame):
        kind = type(value)
        if issubclass(kind, _Tensor):
            key += value.dtype, value.requires_grad, None if value.is_nested else value.shape
        elif kind is frames.Names:
            key.append(value)
        elif kind is types.MethodType:
            key += id(value.__self__), id(value.__func__)
        else:
            # One code object, such as a decorator's wrapper, can be the frame of many models.
            key.append(id(value) if callable(value) else kind)
    return tuple(key)


def plain_values(frame: Frame) -> tuple[Any, ...]:
    """Returns the numbers, flags and strings among a frame's inputs, and which of its modules are training."""
    values = [_training(it) if issubclass(type(it), torch.nn.Module) else it for it in frames.inputs(frame)]
    return tuple([value for value in values if type(value) in _PLAIN])


def for_these_values(answer: Eager, frame: Frame) -> Eager:
    """Returns an answer that is repeated only for calls with this frame's plain values."""
    values = plain_values(frame)
    return dataclasses.replace(answer, only_while=lambda later: plain_values(later) == values)


def _training(module: Any) -> Any:
    return vars(module).get("training")


@dataclass(frozen=True, slots=True)
class Repeat:
    """A remembered miss. ``terms`` is whatever else must be unchanged, such as the policy."""

    answer: Eager
    terms: Hashable
    obstacles_stand: Callable[[Frame], bool] | None
    global_state: Any
    expiry: float
    # Whether the obstacles rule out every loaded variant too. One that was traced here or evicted has none,
    # nor has one that missed for a cause outside its guards.
    covers_variants: bool

    def holds(self, frame: Frame, terms: Hashable) -> bool:
        return (
            terms == self.terms
            and time.perf_counter() < self.expiry
            and self.global_state.check()
            and (self.answer.only_while is None or self.answer.only_while(frame))
            and (self.obstacles_stand is None or self.obstacles_stand(frame))
        )


def _ruled_out(miss: Miss) -> dict[str, Obstacle | None]:
    """Returns the keys of the entries that are known not to fit, each with a failed guard.

    An entry that no call with the same key can fit needs none.
    """
    query, ruled_out = miss.query, dict[str, Obstacle | None]()
    fixed = {id(each) for each in frames.inputs(query.frame) if type(each) is torch.Tensor and not each.is_nested}
    for stored in miss.candidates.all if miss.candidates else ():
        if stored.entry.code != query.code:
            ruled_out[stored.key] = None
        elif stored.shortfalls or stored.body is None:
            continue
        elif obstacles.has_other_sizes(stored.body.guards, query.frame, fixed):
            ruled_out[stored.key] = None
        elif obstacle := obstacles.find(stored.body.guards, query.frame, query.fingerprints):
            ruled_out[stored.key] = obstacle
    return ruled_out


def of(
    miss: Miss, answer: Eager, terms: Hashable, started: float, has_variants_beyond: Callable[[Container[str]], bool]
) -> Repeat:
    """Returns a miss in the form that is remembered. Its lookup began at ``started``."""
    ruled_out = _ruled_out(miss)
    found = list(filter(None, ruled_out.values()))
    standing = obstacles.all_stand(found, miss.query.frame) if found else None
    now = time.perf_counter()
    life = min(max(_SHORTEST_LIFE, _LOOKUPS_PER_LIFE * (now - started)), _LONGEST_LIFE)
    covers_variants = not has_variants_beyond(ruled_out)
    return Repeat(answer, terms, standing, evaluator.guards.GlobalStateGuard(), now + life, covers_variants)
