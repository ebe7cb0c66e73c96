"""Users' passes run on Dynamo's graph and the back end gets what they leave; the questions that passes ask."""

import copy
import functools
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from support.graphs import aten_graph, block, compiled, dynamo_graph, find, insert, sine_to_cosine, smooth, value
from torch import nn
from torch.fx.passes.infra.pass_base import PassResult

from preheat import fx

aten = torch.ops.aten
rand = torch.randn


def on_a_copy(graph):
    graph = copy.deepcopy(graph)
    sine_to_cosine(graph)
    return graph


class SineToCosine(torch.fx.Transformer):
    def call_function(self, target, args, kwargs):
        return super().call_function(torch.cos if target is torch.sin else target, args, kwargs)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "rewrite",
    [
        on_a_copy,
        lambda graph: on_a_copy(graph).graph,
        lambda graph: PassResult(on_a_copy(graph), True),
        lambda graph: SineToCosine(graph).transform(),
        lambda graph: torch.fx.replace_pattern(graph, lambda x: torch.sin(x), lambda x: torch.cos(x)),
    ],
)
def test_pass_may_edit_in_place_or_return_a_new_graph(rewrite, dynamic):
    layer, x, seen = nn.Linear(4, 5), rand(3, 4), []
    passes = [rewrite, lambda graph: seen.append(value(find(graph, torch.cos)[0]).dim())]
    got = compiled(lambda x: torch.sin(layer(x)).flatten(), passes, dynamic=dynamic)(x)
    expected = layer(x).cos().flatten()
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), layer.weight) for each in (got, expected)))
    assert seen == [2]


def test_pass_may_edit_around_subgraphs_and_sizes_that_depend_on_data():
    def function(x, w, activation=torch.sin):
        y = block(block(activation(x), w), w)
        return y[y > 0] * x[y > 0]

    def copy_first(graph):
        sine_to_cosine(graph)
        insert(find(graph, torch.cos)[0], torch.clone)
        fx.FakeTensorUpdater(graph).update(full=True)

    x, w = rand(3, 4), rand(4, 4, requires_grad=True)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        got, expected = compiled(function, [copy_first])(x, w), function(x, w, torch.cos)
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), w) for each in (got, expected)))


def test_added_constant_lives_as_long_as_its_variant():
    added = []

    def add_to_a_copy(graph):
        graph = copy.deepcopy(graph)
        graph.register_buffer("offset", torch.ones(3))
        added.append(weakref.ref(graph.offset))
        return graph

    def backend(graph, inputs):
        fx.run_passes(graph, [add_to_a_copy], inputs)
        return graph

    fast = torch.compile(lambda x: x.sin(), backend=backend)
    fast(rand(3))
    gc.collect()
    assert added[0]() is not None
    torch._dynamo.reset()
    gc.collect()
    assert added[0]() is None


def test_pass_may_add_a_layer_that_trains():
    layer, x = nn.Linear(4, 2), rand(3, 4)

    def project(graph):
        graph.add_submodule("head", layer)
        output = graph.graph.output_node()
        with graph.graph.inserting_before(output):
            output.args = ((graph.graph.call_module("head", output.args[0]),),)

    compiled(lambda x: torch.sin(x), [project])(x).sum().backward()
    torch.testing.assert_close(layer.weight.grad, x.sin().sum(0).expand(2, 4))


def test_graph_without_metadata_gets_it_from_the_example_inputs():
    shapes = []
    graph = torch.fx.symbolic_trace(nn.Sequential(nn.Linear(4, 5)))
    fx.run_passes(graph, [lambda graph: shapes.append(value(graph.graph.output_node().prev).shape)], [rand(3, 4)])
    assert shapes == [(3, 5)]


def raises(graph, message):
    raise KeyError(message)


def misorders(graph):
    find(graph, torch.sin)[0].prepend(find(graph, torch.mm)[0])


def misshapes(graph):
    insert(find(graph, torch.sin)[0], torch.t)


def adds_an_input(graph):
    with graph.graph.inserting_before(find(graph, torch.sin)[0]):
        graph.graph.placeholder("extra")


@pytest.mark.parametrize(
    ("passes", "message"),
    [
        (misorders, "passes must be a list of functions, not function"),
        ([misorders, "fuse"], r"passes\[1\] is not callable: 'fuse'"),
        ([SineToCosine], r"passes\[0\] is the class SineToCosine: give an instance"),
        ([id, functools.partial(raises, message="gone")], r"passes\[1\] \(raises\) raised KeyError: 'gone'"),
        ([misorders], r"\(misorders\) left a broken graph: .* used before it has been defined"),
        ([misshapes], r"\(misshapes\) left a broken graph: mm cannot be run on fake tensors"),
        ([adds_an_input], "it had 2 inputs and 1 outputs, and now has 3 and 1"),
        ([repr], r"\(repr\) must return a GraphModule or None, not str"),
    ],
)
def test_bad_pass_is_named_in_one_line(passes, message):
    inputs = rand(3, 4), rand(4, 5)
    with pytest.raises(fx.PassError, match=message) as raised:
        fx.run_passes(dynamo_graph(lambda x, w: torch.mm(torch.sin(x), w), *inputs), passes, inputs)
    assert "\n" not in str(raised.value)


def test_realized_nodes_are_those_that_inductor_cannot_fuse_away():
    def function(x, w):
        values, _ = torch.linalg.inv_ex(x.sin().cos() @ w)
        return smooth(values.exp().tanh()).neg().abs()

    graph = aten_graph(function, rand(3, 4), rand(4, 3))
    fused = {node.name for node in graph.graph.nodes if not fx.is_realized(node)}
    assert fused == {"sin", "exp", "neg"}


def test_fake_arguments_replace_nodes_at_any_depth():
    graph = dynamo_graph(lambda x, y: torch.cat(tensors=[x, y], dim=1), rand(3, 4), rand(3, 2))
    (node,) = find(graph, torch.cat)
    args, kwargs = fx.fake_arguments(node)
    assert (args, [each.shape for each in kwargs["tensors"]], kwargs["dim"]) == ((), [(3, 4), (3, 2)], 1)
    del node.all_input_nodes[0].meta["example_value"]
    with pytest.raises(fx.GraphError, match="l_x_, an argument of cat, has no fake value"):
        fx.fake_arguments(node)


@pytest.mark.parametrize(
    ("tail", "module_type", "function", "expected"),
    [
        (F.relu, nn.Linear, F.relu, True),
        (lambda y: torch.relu(input=y), nn.Linear, torch.relu, True),
        (lambda y: y.relu(), nn.Linear, "relu", True),
        (lambda y: y.relu(), nn.Linear, torch.Tensor.relu, True),
        (F.relu, nn.Module, F.relu, False),
        (F.gelu, nn.Linear, F.relu, False),
        (lambda y: F.relu(y) + y, nn.Linear, F.relu, False),
        (lambda y: F.relu(y + 1), nn.Linear, F.relu, False),
    ],
)
def test_module_then_function_matches_only_a_sole_user(tail, module_type, function, expected):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(4, 4))

        def forward(self, x):
            return tail(self.layers(x))

    nodes = torch.fx.symbolic_trace(Model()).graph.nodes
    assert sum(fx.matches_module_function(node, module_type, function) for node in nodes) == expected
