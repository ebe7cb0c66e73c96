"""Which calls a dynamic variant leaves to the static ones."""

import json
import random
import types

import torch

from preheat.runtime.observe.signatures import SignatureReader
from preheat.runtime.serve.static_first import Sieve


def call(rows, length, step):
    cache = types.SimpleNamespace(layers=[torch.ones(rows, length) for _ in range(3)])
    return {"x": torch.ones(rows), "cache": cache, "step": step}


def seen(rows, length, step):
    sizes = {f"L['cache'].layers[{index}]": [None, [rows, length], None] for index in range(3)}
    sizes |= {"L['x']": [None, [rows], None], "L['step']": [step, None, None]}
    return {source: json.dumps(it) for source, it in sizes.items()}


def test_exactly_the_static_calls_are_held_back_in_any_order():
    rng, held_back = random.Random(0), 0
    for _ in range(40):
        calls = [tuple(rng.randint(1, 3) for _ in range(3)) for _ in range(40)]
        static = rng.sample(calls, rng.randint(1, 3))
        sieve = Sieve({str(it): seen(*it) for it in static})
        assert [sieve.passes(call(*it)) for it in calls] == [it not in static for it in calls]
        held_back += sum(it in static for it in calls)
    assert held_back > 100


def test_growing_cache_is_read_in_full_only_once(monkeypatch):
    readings, read = [], SignatureReader.read
    monkeypatch.setattr(SignatureReader, "read", lambda *args: readings.append(args) or read(*args))
    sieve = Sieve({"prompt": seen(1, 4, 0), "first step": seen(1, 5, 1)})
    assert all(sieve.passes(call(1, 4 + step, step)) for step in range(2, 50)) and len(readings) == 1
    assert not sieve.passes(call(1, 5, 1))


def test_call_of_another_layout_is_read_anew():
    sieve = Sieve({"static": seen(1, 4, 0)})
    assert sieve.passes(call(1, 5, 0))
    assert not sieve.passes(call(1, 4, 0) | {"cache": None})
    assert sieve.passes(call(2, 4, 0) | {"cache": None})
