"""The weights that ``freezing`` may build into a graph, as they were before its compile."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import torch
from torch._inductor import config

from preheat.errors import NotReplayable
from preheat.replay import subclasses
from preheat.replay.identity import weights
from preheat.replay.tensors import extent


def _is_set(name: str, options: Mapping[str, str]) -> bool:
    return bool(getattr(config, name) or options.get(f"options.{name}") == "True")


class FreezableWeights:
    def __init__(self, lifted: Sequence[torch.Tensor]) -> None:
        self.may_freeze = False
        self._lifted = lifted
        self._digests: dict[int, str] = {}

    def read(self, options: Mapping[str, str]) -> None:
        """Takes the digests, if a compile with these arguments of torch.compile may freeze the graph."""
        self.may_freeze = _is_set("freezing", options) and not torch.is_grad_enabled()
        if self.may_freeze and _is_set("freezing_discard_parameters", options):
            raise NotReplayable("freezing_discard_parameters removes the weights that its entry is checked against")
        if self.may_freeze:
            self._digests = dict(enumerate(map(weights.digest, self._lifted)))

    def have(self, digests: Mapping[int, str]) -> bool:
        return digests.items() <= self._digests.items()

    def digests_of(self, frozen: Sequence[int], called: Collection[str]) -> dict[int, str]:
        """Returns the digests of those that were frozen, if these say all that the graph can have read."""
        now = {index: weights.digest(self._lifted[index]) for index in frozen}
        if not self.have(now):
            raise NotReplayable("a frozen weight changed while the frame was compiled")
        if any(name.startswith("as_strided") for name in called):
            parts = subclasses.unwrapped([self._lifted[index] for index in frozen])
            if any(it.untyped_storage().nbytes() > extent(it) * it.element_size() for it in parts):
                raise NotReplayable("as_strided may read what lies beside a frozen weight")
        return now
