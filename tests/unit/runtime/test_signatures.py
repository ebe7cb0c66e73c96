"""Reading the sizes and numbers of a call, which is its signature."""

import collections
import math
import types
import weakref

import pytest
import torch

from preheat.profile.histogram import Shape
from preheat.runtime.observe.signatures import MAX_DEPTH, Parameters, SignatureReader, tensor_sources

Pair = collections.namedtuple("Pair", "left right")


def read(function, *args, bound=0, **kwargs):
    """Returns a call's signature as a dict. The second call takes the quick way, and must read the same."""
    reader = SignatureReader(Parameters(function, bound))
    first, second = (reader.signature(args, kwargs) for _ in range(2))
    assert first == second == tuple(sorted(first))
    return dict(first)


def one(x):
    pass


def test_arguments_have_the_names_that_they_have_in_the_frame():
    def f(self, a, /, b, *rest, c, **named):
        pass

    assert read(f, 1, 2, 3, 4, c=5, a=6, bound=1) == {
        "L['a']": 1,
        "L['b']": 2,
        "L['rest'][0]": 3,
        "L['rest'][1]": 4,
        "L['c']": 5,
        "L['named']['a']": 6,
    }


def test_signature_is_the_same_by_position_by_keyword_and_by_default():
    def f(x, scale=2.0, *, top=3, name="a", flag=True):
        pass

    x, expected = torch.ones(4), {"L['x']": Shape((4,)), "L['scale']": 2.0, "L['top']": 3}
    assert read(f, x) == read(f, x, 2.0) == read(f, top=3, scale=2.0, x=x) == expected
    assert read(f, x, 0.5) == expected | {"L['scale']": 0.5}


def test_strides_are_kept_only_if_the_tensor_is_not_contiguous():
    assert read(one, torch.ones(2, 3)) == {"L['x']": Shape((2, 3))}
    assert read(one, torch.ones(2, 3).t()) == {"L['x']": Shape((3, 2), (1, 3))}


def test_tensors_are_found_in_containers_and_objects_but_numbers_not_in_objects():
    batch = types.SimpleNamespace(ids=torch.ones(2), step=7, sizes=[8])
    assert read(one, {"pair": Pair(None, torch.ones(1)), 0: [batch, 5]}) == {
        "L['x']['pair'][1]": Shape((1,)),
        "L['x'][0][0].ids": Shape((2,)),
        "L['x'][0][1]": 5,
    }


@pytest.mark.parametrize(
    "value",
    [
        *(True, "text", 2**31, math.nan, math.inf, list(range(9)), ["a", 1], {"sk-secret": 7}, {10**6: 7}),
        *(torch.nn.Linear(2, 2), torch.ones(2).to_sparse(), torch.nn.UninitializedParameter()),
    ],
    ids=lambda value: type(value).__name__,
)
def test_content_weights_and_what_has_no_sizes_are_left_out(value):
    assert read(one, value) == {}


def test_search_is_bounded_and_a_large_argument_hides_no_other():
    nested, loop = torch.ones(1), []
    loop.append(loop)
    for _ in range(MAX_DEPTH):
        nested = [nested]
    assert (len(read(one, nested)), read(one, [nested]), read(one, loop)) == (1, {}, {})
    found = read(lambda many, x: None, [torch.ones(1)] * 1000, torch.ones(7))
    assert found["L['x']"] == Shape((7,)) and len(found) == 32


def test_none_of_the_user_s_code_runs():
    ran = []

    def noting(*args, **kwargs):
        ran.append(args)

    hooks = dict.fromkeys(("__getattribute__", "__getitem__", "__iter__", "__len__", "items", "get"), noting)
    x = torch.ones(2).as_subclass(type("Sub", (torch.Tensor,), {"__torch_function__": classmethod(noting)}))
    batch, hidden = type("Batch", (), hooks)(), type("Hidden", (), {"__dict__": property(noting)})()
    batch.ids = x
    found = read(one, (type("Row", (list,), hooks)([x]), type("Table", (dict,), hooks)(a=x), batch, hidden))
    assert (list(found), ran) == (["L['x'][0][0]", "L['x'][1]['a']", "L['x'][2].ids"], [])


def test_calls_of_one_layout_share_it_and_equal_sizes_give_equal_readings():
    reader = SignatureReader(Parameters(one))
    first, same, longer, other = (reader.read([x], {}) for x in (torch.ones(2), torch.zeros(2), torch.ones(3), 2))
    assert first == same != longer and first[0] is longer[0] is not other[0]


def test_reader_that_has_met_many_layouts_reads_each_as_a_new_one_would():
    x = torch.ones(2)
    calls = [x, 1, 1.5, None, {"a": x}, {"b": x}, {"a": 1}, (x,), Pair(x, x), Pair(1, x)]
    calls += [types.SimpleNamespace(a=x), types.SimpleNamespace(b=x), *([x] * count for count in range(12))]
    reader = SignatureReader(Parameters(one))
    for value in [*calls, *reversed(calls)]:
        assert dict(reader.signature([value], {})) == read(one, value)


def test_sparse_tensor_is_left_out_after_a_dense_one_too():
    reader, x = SignatureReader(Parameters(one)), torch.ones(2)
    assert reader.signature([x], {}) and not reader.signature([x.to_sparse()], {})


def test_reading_keeps_no_argument_alive():
    reader, x = SignatureReader(Parameters(one)), torch.ones(2)
    reading, alive = reader.read([[x]], {}), weakref.ref(x)
    assert tensor_sources({"x": x})
    del x
    assert alive() is None and reading[1] == (2,)


def test_tensor_that_a_frame_holds_twice_has_its_shortest_name():
    x, y = torch.ones(1), torch.ones(1)
    assert tensor_sources({"a": [x, y], "n": 3, "x": x}) == {id(x): "L['x']", id(y): "L['a'][1]"}
