"""Fetching the values behind stored paths, and naming them as the user would."""

import collections
import sys
import types

import pytest
from support.guards import frame, local

from preheat.entry.guards import Check, Path
from preheat.replay.guards.paths import Unreachable, Values, expression, imported_by, kind_of, spelled


class Counting:
    reads = 0

    @property
    def layers(self):
        self.reads += 1
        return ["first", "second"]


LAYERS = [local("self", kind="Counting"), Path("{0}.layers", (0,)), Path("{0}[0]", (1,)), Path("{0}[1]", (1,))]


def test_paths_start_at_each_of_the_frame_s_scopes():
    here = frame({"a": "global"}, a="local")
    here.closure = (types.CellType("cell"),)
    paths = [Path(text) for text in ("L['a']", "G['a']", "B['len']", "C[0].cell_contents", "module('sys')")]
    assert [Values(paths, here)[index] for index in range(5)] == ["local", "global", len, "cell", sys]


def test_each_path_is_fetched_once_and_only_when_it_is_needed():
    model = Counting()
    values = Values(LAYERS, frame(self=model))
    assert (values[0], model.reads) == (model, 0)
    assert (values[2], values[3], values[2], model.reads) == ("first", "second", "first", 1)


def test_nothing_is_fetched_from_a_value_of_another_kind():
    model = type("Other", (Counting,), {})()
    with pytest.raises(Unreachable) as raised:
        Values(LAYERS, frame(self=model))[2]
    assert (raised.value.path, raised.value.found, model.reads) == (0, "Other", 0)


def test_path_that_leads_nowhere_names_the_first_step_that_fails():
    paths = [local("x"), Path("{0}.absent", (0,)), Path("{0}[0]", (1,))]
    for here, step, cause in ((frame(), 0, KeyError), (frame(x=1), 1, AttributeError)):
        with pytest.raises(Unreachable) as raised:
            Values(paths, here)[2]
        assert (raised.value.path, raised.value.found, type(raised.value.__cause__)) == (step, "", cause)


def test_class_and_module_keep_their_kind_under_another_metaclass_or_subclass():
    values = (type("Meta", (type,), {})("Made", (), {}), type("Lazy", (types.ModuleType,), {})("lazy"), [])
    assert list(map(kind_of, values)) == ["type", "module", "list"]


def test_reading_an_absent_key_adds_nothing_to_a_defaultdict():
    table = collections.defaultdict(list)
    with pytest.raises(Unreachable):
        Values([local("x"), Path("dict_item({0}, 'a')", (0,))], frame(x=table))[1]
    assert table == {}


def test_module_is_imported_only_if_the_entry_lists_it(tmp_path, monkeypatch, request):
    (tmp_path / "late.py").write_text("STEP = 3")
    monkeypatch.syspath_prepend(tmp_path)
    request.addfinalizer(lambda: sys.modules.pop("late", None))
    paths = [Path("module('late')"), Path("{0}.STEP", (0,))]
    assert list(map(imported_by, paths)) == ["late", ""]
    with pytest.raises(Unreachable):
        Values(paths, frame(), importable=["other"])[1]
    assert "late" not in sys.modules and Values(paths, frame(), importable=["late"])[1] == 3


@pytest.mark.parametrize(
    ("test", "passes"),
    [("{0} < {1}", True), ("{1} < {0}", False), ("{1} / {0}", False), ("{0}.absent", False), ("len({1})", False)],
)
def test_check_that_raises_does_not_pass(test, passes):
    assert Values([local("x"), local("y")], frame(x=0, y=2)).passes(Check((0, 1), test=test)) is passes


def test_expression_writes_out_every_parent():
    paths = [*LAYERS, Path("{1}.index({0})", (3, 1))]
    assert expression(paths, 4) == "L['self'].layers.index(L['self'].layers[1])"


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("L['self']._modules['layers']._modules['0']._parameters['weight']", "self.layers[0].weight"),
        ("module('__main__').CONFIG.__dict__['step']", "CONFIG.step"),
        ("dict_item(G['TABLE'], 'a')", "TABLE['a']"),
        ("L['kwargs']['mask'].size()[1]", "mask.size(1)"),
        ("module('os').environ._data[b'STEP']", "$STEP"),
        ("___as_tensor(L['gain']).item()", "gain"),
        ("outcome(getattr, L['batch'], 'mask')", "batch.mask"),
        ("outcome(type(G['Base']).__instancecheck__, G['Base'], L['x'])", "isinstance(x, Base)"),
        ("place_of(L['table'], 'a')", "the place of 'a' in table"),
        ("L['___stack0']", "a value from before the graph break"),
    ],
)
def test_path_is_named_as_the_user_would_write_it(text, name):
    assert spelled(text) == name
