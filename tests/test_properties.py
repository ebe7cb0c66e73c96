"""Seeded random programs: fill the store, change one thing, and the answer must still be eager's."""

import random
import re

import pytest
import torch

from preheat.replay.helpers import apart

# Each way for a number to reach a graph: what defines it, and the expression that reads it. N is the number, and
# X is a serial that keeps the pieces of one program apart.
CARRIERS = [
    ("", "N"),
    ("valueX = N", "valueX"),
    ("tableX = {'key': [0, N]}", "tableX['key'][1]"),
    ("def getX(): return N", "getX()"),
    ("def getX(value=N): return value", "getX()"),
    ("getX = (lambda value: lambda: value)(N)", "getX()"),
    ("getX = functools.partial(lambda a, b: b, 0, b=N)", "getX()"),
    ("class KindX: value = N", "KindX.value"),
    ("class KindX:\n    @staticmethod\n    def get(): return N", "KindX.get()"),
    ("class KindX:\n    def __getattr__(self, name): return N\nitemX = KindX()", "itemX.anything"),
    ("class BaseX:\n    def __call__(self): return N\nclass KindX(BaseX): pass\nitemX = KindX()", "itemX()"),
    ("class KindX:\n    __slots__ = ('value',)\nitemX = KindX(); itemX.value = N", "itemX.value"),
    ("itemX = types.SimpleNamespace(value=N)", "itemX.value"),
    ("itemX = collections.namedtuple('ItemX', 'value')(N)", "itemX.value"),
    ("class KindX(enum.IntEnum): VALUE = N", "int(KindX.VALUE)"),
    ("itemsX = [None] * N", "len(itemsX)"),
    ("textX = 'a' * N", "len(textX)"),
    ("def countX():\n    yield from range(N)", "sum(1 for _ in countX())"),
    ("os.environ['VALUEX'] = 'N'", "int(os.environ['VALUEX'])"),
    ("weightX = torch.tensor(N.0)", "weightX"),
    ("weightX = torch.zeros(N)", "weightX.shape[0]"),
    ("layerX = nn.LeakyReLU(N.0)", "layerX(-torch.ones(())).neg()"),
    ("valueX = N\n@torch.compiler.assume_constant_result\ndef getX(): return valueX", "getX()"),
    ("valueX = [N]\n@torch.compiler.allow_in_graph\ndef getX(x): return x * 0 + valueX[0]", "getX(x)"),
]
STEPS = ["x = x + {}", "x = x * {}", "x = x - {}\n    print(end='')", "x = x.roll(1) + {}"]
SEEDS = range(12)


def programs(seed):
    """A program, and the same with one number changed. Over all seeds, every carrier is the changed one."""
    chance = random.Random(seed)
    versions = [[], [], []]
    chosen = CARRIERS[seed :: len(SEEDS)] + chance.sample(CARRIERS, 1)
    chance.shuffle(chosen)
    changed = [chosen.index(carrier) for carrier in CARRIERS[seed :: len(SEEDS)]]
    numbers, steps = [chance.randint(2, 5) for _ in chosen], [chance.choice(STEPS) for _ in chosen]
    for version, lines in enumerate(versions):
        body = []
        for serial, (definition, read) in enumerate(chosen):
            number = numbers[serial] + (version > 0 and changed[version - 1] == serial)
            definition, read = (fill(text, serial, number) for text in (definition, read))
            lines.append(definition)
            body.append(steps[serial].format(read))
        lines += ["def f(x):", *(f"    {line}" for line in body), "    return x"]
        lines += ["def run(compile): return compile(f)(data(4))"]
    return ["import collections, enum, functools, types\n" + "\n".join(lines) for lines in versions]


def fill(text, serial, number):
    return re.sub(r"\bN\b", str(number), text).replace("X", str(serial))


@pytest.mark.parametrize("seed", SEEDS)
def test_warm_answer_equals_eager_s_after_any_one_change(project, seed):
    original, *variants = programs(seed)
    project.write(original).run()
    again = project.run(compiler=False)
    assert (list(again.served), again.misses) == (["direct_hits"], {}), project.why()
    for variant in variants:
        assert variant != original
        # Each program compares itself with eager. With misses left to eager, only a false hit can fail that.
        project.write(variant).run(on_miss="eager")


def test_tensors_are_apart_only_if_no_written_element_is_shared():
    chance, base = random.Random(0), torch.arange(24)
    verdicts = set()
    for _ in range(300):
        views = [base[chance.randrange(24) :: chance.randint(1, 2)][: chance.randint(0, 6)] for _ in range(3)]
        written, *others = (set(view.tolist()) for view in views)
        verdicts.add(verdict := apart(views[:1], views[1:]))
        assert not (verdict and any(written & other for other in others))
    assert verdicts == {True, False}
