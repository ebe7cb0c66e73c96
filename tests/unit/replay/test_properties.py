"""Properties that must hold for seeded random inputs."""

import random

import torch

from preheat.replay.guards.helpers import apart


def test_tensors_are_apart_only_if_no_written_element_is_shared():
    chance, base = random.Random(0), torch.arange(24)
    verdicts = set()
    for _ in range(300):
        views = [base[chance.randrange(24) :: chance.randint(1, 2)][: chance.randint(0, 6)] for _ in range(3)]
        written, *others = (set(view.tolist()) for view in views)
        verdicts.add(verdict := apart(views[:1], views[1:]))
        assert not (verdict and any(written & other for other in others))
    assert verdicts == {True, False}
