"""The function that is written for an entry's per-call checks."""

import builtins
import marshal
import random
import types

import pytest
import torch
from support.guards import frame, guards, local, tensor_check

from preheat.entry.guards import Check, Hold, Path, Pin
from preheat.replay.guards import helpers
from preheat.replay.guards.paths import Unreachable, Values


def checker(stored, **scope):
    return types.FunctionType(marshal.loads(stored.compiled), helpers.NAMESPACE | {"__builtins__": builtins} | scope)


class Watched:
    """Notes each attribute that is read, and answers with its length."""

    def __init__(self):
        self.reads = []

    def __getattr__(self, name):
        self.reads.append(name)
        return len(name)


def test_entry_without_checks_takes_every_call():
    assert checker(guards())({}) is True


def test_path_is_fetched_once_for_all_its_checks_and_not_at_all_for_none():
    paths = [local("x"), *(Path(f"{{0}}.{name}", (0,)) for name in ("ab", "abc", "unused"))]
    checks = [Check((1,), test="{0} > 0"), Check((1,), test="{0} < 9"), Check((2,), test="{0} * {0} == 9")]
    x = Watched()
    assert checker(guards(*paths, checks=checks))({"x": x}) is True
    assert x.reads == ["ab", "abc"]


def test_first_check_that_fails_ends_the_call():
    paths = [local("x"), Path("{0}.ab", (0,)), Path("{0}.abc", (0,))]
    x = Watched()
    assert checker(guards(*paths, checks=[Check((1,), test="{0} == 0"), Check((2,), test="{0}")]))({"x": x}) is False
    assert x.reads == ["ab"]


def test_type_is_checked_before_anything_is_fetched_whatever_the_order_of_the_checks():
    paths = [local("x"), Path("{0}.real", (0,)), Path("type({0})", (0,))]
    checks = [Check((1,), test="{0} == 4"), Check((2,), pin=0)]
    check, x = checker(guards(*paths, pins=[Pin(2, Hold.IDENTITY, "")], checks=checks), k0=int), Watched()
    assert (check({"x": 4}), check({"x": 5}), check({"x": x}), x.reads) == (True, False, False, [])


def test_exception_is_a_refusal_but_an_interrupt_is_not_swallowed():
    def raising(error):
        raise error

    check = checker(guards(local("x"), checks=[Check((0,), test="raising({0})")]), raising=raising)
    assert check({"x": KeyError()}) is False and check({}) is False
    with pytest.raises(KeyboardInterrupt):
        check({"x": KeyboardInterrupt()})


def test_template_keeps_its_meaning_inside_another():
    paths = [local("x"), Path("{0} + 1", (0,)), Path("{{'a': {0} * 2}}['a']", (1,))]
    check = checker(guards(*paths, checks=[Check((2,), test="{0} == 8 or {0} == 2")]))
    assert [x for x in range(9) if check({"x": x})] == [0, 3]


def test_arguments_and_their_sizes_are_checked_first_and_the_weights_last():
    x, weight, calls = torch.ones(2), torch.ones(3), []

    def noting(name):
        return lambda *values: calls.append((name, *map(len, values))) or True

    stored = guards(
        local("x"),
        local("weight"),
        tensors=[tensor_check(1, weight, is_argument=False), tensor_check(0, x)],
        shapes=[Check((0,), test="shape({0})")],
        checks=[Check((1,), test="other({0})")],
    )
    scope = {name: noting(name) for name in ("arguments_fit", "tensors_fit", "shape", "other")}
    assert checker(stored, **scope)({"x": x, "weight": weight}) is True
    assert calls == [("arguments_fit", 2), ("shape", 2), ("other", 3), ("tensors_fit", 3, 2)]


def test_wrong_argument_is_found_before_any_layer_is_read():
    paths = [local("model"), Path("{0}._modules", (0,)), local("flag")]
    stored = guards(*paths, checks=[Check((1,), test="{0} > 0"), Check((2,), test="{0} is True")])
    model = Watched()
    assert checker(stored)({"model": model, "flag": False}) is False and model.reads == []


@pytest.mark.parametrize(
    ("name", "table", "passes"),
    [("_forward_hooks", {}, True), ("_forward_hooks", {0: print}, False), ("rows", [], True), ("rows", None, False)],
)
def test_table_that_was_empty_must_be_empty(name, table, passes):
    paths = [local("state"), Path(f"{{0}}[{name!r}]", (0,)), Path("len({0})", (1,))]
    assert checker(guards(*paths, checks=[Check((2,), test="{0} == 0")]))({"state": {name: table}}) is passes


def deep_model(depth):
    """Returns the paths and checks of a model with numbered layers and a head, and a model that passes them."""
    paths, checks = [local("model"), Path("{0}['_modules']", (0,))], []
    for name in (*map(str, range(depth)), "head"):
        layer = len(paths)
        paths += [Path(f"{{0}}[{name!r}]", (1,)), Path("{0}['v0']", (layer,)), Path("{0}.ab", (layer + 1,))]
        checks += [Check((layer,), test="len({0}) == 1"), Check((layer + 2,), test="0 < {0} <= {0}")]
    return paths, checks, {"_modules": {name: {"v0": Watched()} for name in (*map(str, range(depth)), "head")}}


def test_wrong_head_is_found_before_any_numbered_layer_is_read():
    paths, checks, model = deep_model(3)
    model["_modules"]["head"]["more"] = 1
    assert checker(guards(*paths, checks=checks))({"model": model}) is False
    assert not any(layer["v0"].reads for layer in model["_modules"].values())


def test_every_layer_is_checked_although_they_share_their_variables():
    paths, checks, model = deep_model(300)
    check = checker(guards(*paths, checks=checks))
    assert check.__code__.co_nlocals < 10 and check({"model": model}) is True
    for layer in model["_modules"].values():
        kept, layer["v0"] = layer["v0"], types.SimpleNamespace(ab=0)
        assert check({"model": model}) is False
        layer["v0"] = kept


@pytest.mark.parametrize(("dimensions", "passes"), [(None, True), ({0}, True), ({1}, False), ({0, 1}, False)])
def test_tensor_may_carry_only_the_marks_that_the_trace_saw(dimensions, passes):
    x = torch.ones(2, 2)
    stored = guards(local("x"), tensors=[tensor_check(0, x, marks={"_dynamo_dynamic_indices": ["0"]})])
    if dimensions:
        x._dynamo_dynamic_indices = dimensions
    assert checker(stored, arguments_fit=lambda x: True)({"x": x}) is passes


def test_written_function_agrees_with_checking_one_path_at_a_time():
    rng, verdicts = random.Random(0), []

    def tree(depth):
        return [tree(depth - 1) for _ in range(rng.choice([1, 2, 2, 2]))] if depth else rng.randrange(2)

    for _ in range(300):
        paths = [local("x")]
        for _ in range(4):
            paths.append(Path(f"{{0}}[{rng.randrange(2)}]", (rng.randrange(len(paths)),)))
        tests = ("{0} != {1}", "{0} == {1} or {1}", "type({0}) is type({1})", "{0} and {0} != [{1}]")
        checks = [Check((rng.randrange(5), rng.randrange(5)), test=rng.choice(tests)) for _ in range(rng.randint(1, 3))]
        here = frame(x=tree(3))
        try:
            expected = all(map(Values(paths, here).passes, checks))
        except Unreachable:
            continue
        assert checker(guards(*paths, checks=checks))(here.f_locals) is expected, (paths, checks, here.f_locals)
        verdicts.append(expected)
    assert min(verdicts.count(True), verdicts.count(False)) > 40
