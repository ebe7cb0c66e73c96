"""Made-up profiles."""

import random

from preheat.profile import model
from preheat.profile.histogram import Count, Shape
from preheat.profile.model import FrameId, FrameProfile, Profile, Run

X = "L['x']"


def frame_of(rows, run="a", **details):
    rows = {signature: Count(calls) for signature, calls in rows.items()}
    return FrameProfile(model.seen_in(rows), {run: Run(rows=rows, **details)})


def shapes(counts, name="app.f", code="1", **details):
    rows = {((X, Shape(sizes)),): calls for sizes, calls in counts.items()}
    return Profile({FrameId(name, code=code): frame_of(rows, **details)}, job="app")


def busy_run(number, frames="f", rows=40, also=()):
    rng = random.Random(number)
    counts = {(rng.randint(2, 32), rng.randint(2, 512)): rng.randint(1, 9) for _ in range(rows)}
    return model.merge(*(shapes(counts | dict(also), f"app.{it}", run=f"{number:04}") for it in frames))
