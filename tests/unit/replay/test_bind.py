"""Binding decides whether stored guards hold for a frame, and ties them to its live objects."""

import gc
import sys
import weakref

import pytest
import torch
from support.guards import bound, frame, guards, local, pinned, tensor_check

from preheat.entry.guards import Check, Fact, Hold, Import, Path, Probe
from preheat.entry.records import OptimizerSetup
from preheat.replay.guards import bind
from preheat.replay.identity.fingerprint import Fingerprinter
from preheat.replay.identity.outline import Outliner

X, Y = local("x"), local("y")


def function(source):
    scope = {"__name__": "app"}
    exec(source, scope)
    return scope["f"]


def marked(tensor):
    tensor._dynamo_dynamic_indices = {0}
    return tensor


def test_bound_check_takes_the_same_kind_of_call_and_no_other():
    stored = guards(X, Y, tensors=[tensor_check(0, torch.ones(2, 3))], checks=[Check((1,), test="{0} > 1")])
    x = torch.zeros(2, 3)
    hit = bound(stored, frame(x=x, y=2))
    assert hit.values[0] is x and hit.check({"x": torch.ones(2, 3), "y": 3})
    for call in ({"x": x, "y": 1}, {"x": x.double(), "y": 2}, {"x": x[:1], "y": 2}, {"x": None, "y": 2}, {"x": x}):
        assert not hit.check(call)
        assert bound(stored, frame(**call)) is None


@pytest.mark.parametrize(
    ("now", "difference"),
    [
        (lambda x: [x], ("type", "list", "Tensor")),
        (lambda x: x.to_sparse(), ("layout", "torch.sparse_coo", "dense")),
        (lambda x: x.double(), ("dtype", "torch.float64", "torch.float32")),
        (lambda x: x.to("meta"), ("device", "meta", "cpu")),
        (lambda x: x.requires_grad_(), ("requires_grad", "True", "False")),
        (lambda x: torch.ones(2, 4), ("size", "[2, 4]", "[?, 3]")),
        (lambda x: x[None], ("size", "[1, 2, 3]", "[?, 3]")),
        (lambda x: torch.ones(3, 2).t(), ("strides", "[1, 2]", "[3, 1]")),
        (marked, ("marked dimensions", "{'_dynamo_dynamic_indices': ['0']}", "none")),
    ],
)
def test_tensor_that_differs_in_one_thing_is_refused_and_that_thing_is_named(now, difference):
    check = tensor_check(0, torch.ones(2, 3), sizes=(None, 3))
    assert bind.tensor_differences(check, torch.ones(9, 3)) == []
    assert bind.tensor_differences(check, now(torch.ones(2, 3))) == [difference]
    stored = guards(X, tensors=[check])
    assert bound(stored, frame(x=now(torch.ones(2, 3)))) is None
    assert not bound(stored, frame(x=torch.ones(2, 3))).check({"x": now(torch.ones(2, 3))})


def test_parameter_is_no_plain_tensor_and_neither_is_a_lazy_negation():
    check, x = tensor_check(0, torch.ones(2)), torch.ones(2)
    for tensor, what in ((torch.nn.Parameter(x, requires_grad=False), "type"), (x._neg_view(), "dispatch keys")):
        assert [it[0] for it in bind.tensor_differences(check, tensor)] == [what]
    assert bind.tensor_kind(torch.nn.Buffer(x)) == f"{bind.tensor_kind(torch.ones(2))} as nn.Buffer"


def test_dynamic_size_is_held_by_its_shape_check_alone():
    check = tensor_check(0, torch.ones(4), sizes=(None,))
    stored = guards(X, tensors=[check], shapes=[Check((0,), test="2 <= {0}.size(0) < 10")])
    hit = bound(stored, frame(x=torch.ones(7)))
    assert [size for size in range(12) if hit.check({"x": torch.ones(size)})] == list(range(2, 10))
    assert bound(stored, frame(x=torch.ones(10))) is None


def test_one_tensor_cannot_stand_for_two_inputs():
    x, y = torch.ones(2), torch.ones(2)
    stored = guards(X, Y, tensors=[tensor_check(0, x), tensor_check(1, y)])
    assert not bound(stored, frame(x=x, y=y)).check({"x": x, "y": x})
    assert bound(stored, frame(x=x, y=x)) is None


def test_cheap_test_looks_at_the_arguments_only():
    x = torch.ones(2)
    stored = guards(X, Path("G['weight']"), tensors=[tensor_check(0, x), tensor_check(1, x, is_argument=False)])
    assert bind.arguments_fit(stored, frame(x=x)) and bound(stored, frame(x=x)) is None
    assert not bind.arguments_fit(stored, frame(x=torch.ones(3))) and not bind.arguments_fit(stored, frame())


@pytest.mark.parametrize(("stored", "other"), [(1, True), (1, 1.0), (0.0, -0.0), ((1, 2), [1, 2]), ("a", "b")])
def test_pinned_value_is_compared_by_type_too(stored, other):
    pin = guards(X, **pinned(0, Hold.VALUE, stored))
    assert not bound(pin, frame(x=stored)).check({"x": other})
    assert bound(pin, frame(x=other)) is None


def test_pinned_list_that_changes_after_binding_no_longer_passes():
    steps = [1, 2]
    hit = bound(guards(X, **pinned(0, Hold.VALUE, [1, 2])), frame(x=steps))
    steps.append(3)
    assert not hit.check({"x": steps}) and hit.check({"x": [1, 2]})


def test_identity_is_bound_by_fingerprint_and_then_held_by_address():
    traced, live, twin = (function("def f(): return 1") for _ in range(3))
    stored = guards(X, **pinned(0, Hold.IDENTITY, traced))
    hit = bound(stored, frame(x=live))
    assert hit.check({"x": live}) and not hit.check({"x": twin})
    assert bound(stored, frame(x=function("def f(): return 2"))) is None


def test_weak_pin_keeps_nothing_alive_and_then_matches_nothing():
    model = torch.nn.ReLU()
    check = bound(guards(X, **pinned(0, Hold.WEAK, torch.nn.ReLU())), frame(x=model)).check
    assert check({"x": model})
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None and not check({"x": None})


def test_registry_must_have_the_same_classes_and_then_not_change():
    stored, registry = guards(X, **pinned(0, Hold.VERSION, {int: 1})), {int: 2}
    hit = bound(stored, frame(x=registry))
    assert hit.check({"x": registry})
    registry[float] = 3
    assert not hit.check({"x": registry}) and bound(stored, frame(x=registry)) is None


@pytest.mark.parametrize("is_shared", [False, True])
def test_objects_must_be_shared_exactly_as_in_the_trace(is_shared):
    stored, one = guards(X, Y, sharing=[(0, 0), (1, 0 if is_shared else 1)]), []
    assert (bound(stored, frame(x=one, y=one)) is not None) == is_shared
    assert (bound(stored, frame(x=one, y=[])) is not None) != is_shared


@pytest.mark.parametrize(
    ("probe", "make"),
    [
        (Probe.FUNCTION, lambda n: function(f"def f(x, by={n}): return x + by")),
        (Probe.OPAQUE, lambda n: function(f"STEP = {n}\ndef f(x): return x + STEP")),
        (Probe.RESULT, lambda n: (n, "a")),
        (Probe.CLASS, lambda n: function(f"class f:\n    def step(self): return {n}")),
        (Probe.SHAPE, lambda n: [0] * n),
        (Probe.WHOLE, lambda n: {"a": [{"b": n}]}),
        (Probe.ORDER, lambda n: dict.fromkeys("ab" if n == 1 else "ba")),
        (Probe.ANSWER, lambda n: n),
    ],
    ids=lambda it: getattr(it, "name", ""),
)
def test_fact_is_checked_when_binding_and_not_on_each_call(probe, make):
    fingerprint = bind.fact_fingerprint(Outliner(Fingerprinter(), []), probe, make(1))
    stored = guards(X, facts=[Fact(0, probe, fingerprint)])
    assert bound(stored, frame(x=make(1))).check({"x": make(2)})
    assert bound(stored, frame(x=make(2))) is None


def test_operator_that_is_not_defined_is_a_miss():
    assert bound(guards(X, facts=[Fact(0, Probe.OPERATOR, "")]), frame(x="nowhere::absent")) is None


@pytest.fixture
def late(tmp_path, monkeypatch):
    """Gives the file of a module that is not imported yet."""
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path / "late.py"
    sys.modules.pop("late", None)


def test_import_statement_runs_only_if_the_code_would_reach_it(late):
    late.write_text("STEP = 1")
    stored = guards(X, checks=[Check((0,), test="{0} is True")], import_statements=[Import("late", ("STEP",), (0,))])
    assert bound(stored, frame(x=False)) is None and "late" not in sys.modules
    assert bound(stored, frame(x=True)) and sys.modules["late"].STEP == 1


def test_import_that_fails_is_a_miss(late):
    late.write_text("raise KeyError")
    assert bound(guards(import_statements=[Import("late", (), ())]), frame()) is None


def test_optimizer_s_state_is_created_before_it_is_checked():
    class Counting(torch.optim.Optimizer):
        # torch's own constructor would import Dynamo.
        def __init__(self):
            self.param_groups, self.state = [{"lr": 1}], {}

        def _init_group(self, group, *lists):
            self.state["made"] = group, lists

    stored, optimizer = guards(X, checks=[Check((0,), test="'made' in {0}.state")]), Counting()
    assert bound(stored, frame(x=optimizer)) is None
    assert bound(stored, frame(x=optimizer), optimizer_setup=[OptimizerSetup(0, 1, 2)]) is None
    assert bound(stored, frame(x=[]), optimizer_setup=[OptimizerSetup(0, 0, 2)]) is None
    assert bound(stored, frame(x=optimizer), optimizer_setup=[OptimizerSetup(0, 0, 2)])
    assert optimizer.state["made"] == ({"lr": 1}, ([], []))


def test_binding_is_hidden_from_the_user_s_torch_function_mode():
    class Refusing(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, *rest):
            raise AssertionError(function)

    x = torch.ones(2)
    stored = guards(X, tensors=[tensor_check(0, x)], shapes=[Check((0,), test="{0}.size(0) == 2")])
    with Refusing():
        assert bind.arguments_fit(stored, frame(x=x)) and bound(stored, frame(x=x))
