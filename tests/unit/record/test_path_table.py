"""Turning Dynamo's sources into paths that mean the same in another process."""

import collections
import http
import json
import math
import types

import pytest
import torch
from support.guards import frame
from torch._dynamo import source

from preheat.errors import NotReplayable
from preheat.record.guards.paths import PathTable, as_source, call_source, importable_source
from preheat.replay.guards import helpers
from preheat.replay.guards.paths import Values, expression


def table(scope=None, imports=None, installed=None, **local):
    return PathTable(frame(scope, **local), imports or {}, installed or {})


def stored(paths, text):
    """Returns the expression that is stored for one of Dynamo's."""
    template, parents = paths.split(text)
    return template.format(*(expression(paths.paths, parent) for parent in parents))


def model(*steps):
    return types.SimpleNamespace(steps=list(steps))


def test_source_becomes_one_path_for_each_step_and_reads_another_frame():
    paths, steps = table(self=model(1, 2)), source.AttrSource(source.LocalSource("self"), "steps")
    first, second = (paths.of_source(source.GetItemSource(steps, index)) for index in (0, 1))
    assert [it.template for it in paths.paths] == ["L['self']", "{0}.steps", "{0}[0]", "{0}[1]"]
    assert (paths.values[second], paths.name(second)) == (2, "self.steps[1]")
    assert paths.split("L['self'].steps[0] > 0") == ("{0} > 0", (first,)) and len(paths.paths) == 4
    assert Values(paths.finished(), frame(self=model(3, 4)))[second] == 4


def test_only_paths_that_are_fetched_from_are_marked_with_their_kind():
    paths = table(self=model(1), n=1)
    paths.split("L['self'].steps[0] > 0")
    paths.add("type({0})", paths.add("L['n']"))
    assert [it.kind for it in paths.finished()] == ["SimpleNamespace", "list", "", "", ""]


def test_test_is_split_into_its_arithmetic_and_the_paths_that_it_reads():
    paths = table(x=torch.ones(2, 3), n=2)
    template, parents = paths.split("max(L['x'].size()[1], L['n']) % L['n'] in {0, 1}")
    assert template == "max({0}, {1}) % {1} in {{0, 1}}"
    assert [(paths.name(it), paths.values[it]) for it in parents] == [("x.size(1)", 3), ("n", 2)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("G['STEP']", "G['STEP']"),
        ("G['__import_json'].loads", "module('json').loads"),
        ("__import__('json').loads", "module('json').loads"),
        ("G['__builtins_dict___0']['len']", "B['len']"),
        ("G['_made_by_dynamo_123']", "module('math').sin"),
        ("dict(L['self'].__dict__)['steps']", "L['self'].__dict__['steps']"),
        ("L['plain']['{a}']", "L['plain']['{a}']"),
        ("L['plain'][L['key']]", "L['plain'][L['key']]"),
        ("L['counter']['a']", "dict_item(L['counter'], 'a')"),
    ],
)
def test_names_that_only_the_tracing_process_has_are_replaced(text, expected):
    local = {"self": model(), "plain": {"{a}": 1}, "key": "{a}", "counter": collections.Counter("a")}
    paths = table({"STEP": 1}, {"__import_json": "json"}, {"_made_by_dynamo_123": math.sin}, **local)
    assert stored(paths, text) == expected


def test_attribute_whose_absence_would_run_a_hook_is_read_through_the_dict():
    class Batch:
        def __getattr__(self, name):
            raise AssertionError(name)

    batch = Batch()
    batch.mask = 1
    paths = table(batch=batch, plain=model())
    assert stored(paths, "L['batch'].mask") == "L['batch'].__dict__['mask']"
    assert stored(paths, "L['plain'].steps") == "L['plain'].steps"


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("L['x'].absent", r"x\.absent cannot be read again: AttributeError"),
        ("___unknown(L['x']) == 1", "which preheat cannot evaluate"),
        ("<ephemeral>", "has no meaning in another process"),
    ],
)
def test_what_cannot_be_read_again_is_declined_and_leaves_no_path(text, reason):
    paths = table(x=1)
    with pytest.raises(NotReplayable, match=reason):
        paths.split(text)
    assert {it.template for it in paths.finished()} <= {"L['x']"}


def test_live_object_is_located_by_the_guards_way_to_it_before_its_name():
    scope = {}
    paths = table(scope, act=math.sin, load=json.loads)
    paths.split("L['act'] is L['load']")
    found = [expression(paths.paths, paths.locate(it)) for it in (math.sin, math.cos, scope, vars(json))]
    assert found == ["L['act']", "module('math').cos", "G", "L['load'].__globals__"]


@pytest.mark.parametrize("value", [json, json.JSONDecoder.decode, http.HTTPStatus.OK, dict.fromkeys, torch.relu])
def test_importable_source_leads_back_to_the_object(value):
    assert eval(importable_source(value), dict(helpers.NAMESPACE)) == value


@pytest.mark.parametrize("value", [lambda: 0, type("Path", (), {"__module__": "pathlib"}), types.ModuleType("json")])
def test_object_that_its_name_does_not_lead_to_is_declined(value):
    with pytest.raises(NotReplayable, match="cannot be found by name"):
        importable_source(value)


@pytest.mark.parametrize(
    "value", [None, True, -0.0, 0.1, -math.inf, math.nan, "'", b"\0", (), (1,), [1, (2.0,)], torch.int8]
)
def test_constant_is_written_so_that_it_reads_back_the_same(value):
    assert helpers.same(eval(as_source(value), dict(helpers.NAMESPACE)), value)


def test_call_is_written_from_constants_only():
    assert call_source([1], {"on": torch.device("meta")}) == "(1, on=device(type='meta'))"
    for value in ({1}, [object()], http.HTTPStatus.OK):
        with pytest.raises(NotReplayable, match="cannot be stored"):
            call_source([value], {})
