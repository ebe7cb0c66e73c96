"""After any edit, the updater's metadata is what running the whole graph again would give."""

import functools
import operator
import random

import pytest
import torch
import torch.nn.functional as F
from support.graphs import SUBGRAPHS, aten_graph, block, dynamo_graph, find, flex_training_graph, insert, lowered, value
from torch import nn
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch._higher_order_ops import while_loop
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_leaves, tree_map_only

from preheat import fx

aten = torch.ops.aten
rand = torch.randn


def describe(values):
    """Storages are numbered as they appear, so equal descriptions have equal aliasing."""
    numbers, described = {}, {}
    for node, result in values.items():
        described[node.name] = [
            (
                str((each.shape, each.stride(), each.storage_offset(), each.dtype, each.device)),
                numbers.setdefault(each.untyped_storage()._cdata, len(numbers)),
            )
            for each in tree_leaves(tree_map_only(torch.Tensor, torch.func.debug_unwrap, result))
            if isinstance(each, torch.Tensor)
        ]
    return described


def assert_agrees_with_full_run(graph):
    """torch's own interpreter is the reference, on the graph and then on each subgraph."""
    inputs = [value(node) for node in graph.graph.find_nodes(op="placeholder")]
    mode = next(each.fake_mode for each in inputs if isinstance(each, torch.Tensor))
    interpreter = torch.fx.Interpreter(graph, garbage_collect_values=False)
    mode.cache_enabled = False
    with mode, enable_python_dispatcher(), TransformGetItemToIndex():
        interpreter.run(*inputs, enable_io_processing=False)
    mode.cache_enabled = True
    expected = {node: result for node, result in interpreter.env.items() if node.op != "output"}
    assert describe({node: value(node) for node in expected}) == describe(expected)
    for child in graph.children():
        if isinstance(child, torch.fx.GraphModule):
            assert_agrees_with_full_run(child)


# All keep a tensor 2-D, so that most edits leave a graph that runs.
UNARY = [
    (aten.sin.default,),
    (aten.t.default,),
    (aten.alias.default,),
    (aten.clone.default,),
    (aten.contiguous.default,),
    (aten.mul_.Scalar, 2),
    (aten.to.dtype, torch.float64),
    (aten.to.dtype, torch.float32),
    (aten.slice.Tensor, 0, 1),
    (aten.slice.Tensor, 1, 0, None, 2),
    (aten.sum.dim_IntList, [0], True),
    (aten.repeat.default, [1, 2]),
]


class Editor:
    def __init__(self, graph, seed):
        self.graph, self.random = graph.graph, random.Random(seed)

    def tensors(self, before=None):
        nodes = [node for node in self.graph.nodes if node.op != "output" and node.target not in self.TUPLES]
        return [node for node in nodes if before is None or node < before]

    TUPLES = (aten.sort.default, aten.tensor_split.sections)

    def unary(self):
        return [node for node in self.tensors() if node.target in {each[0] for each in UNARY}]

    def insert(self):
        insert(self.random.choice(self.tensors()), *self.random.choice(UNARY))

    def insert_with_copied_metadata(self):
        node = self.random.choice(self.tensors())
        insert(node, *self.random.choice(UNARY)).meta.update(node.meta)

    def insert_tuple(self):
        target = self.random.choice(self.TUPLES)
        source = self.random.choice(self.tensors())
        pair = insert(source, target, *[2] * (target is aten.tensor_split.sections))
        insert(pair, operator.getitem, 0)

    def join(self):
        node = self.random.choice(self.tensors())
        insert(node, aten.type_as.default, self.random.choice([node, *self.tensors(node)]))

    def retarget(self):
        for node in self.random.sample(self.unary(), min(1, len(self.unary()))):
            node.target, *rest = self.random.choice(UNARY)
            node.args = (node.args[0], *rest)

    def rewire(self):
        for node in self.random.sample(self.unary(), min(1, len(self.unary()))):
            node.update_arg(0, self.random.choice(self.tensors(node)))

    def remove(self):
        for node in self.random.sample(self.unary(), min(1, len(self.unary()))):
            node.replace_all_uses_with(node.args[0])
            self.graph.erase_node(node)

    def change_input(self):
        node = self.random.choice(self.graph.find_nodes(op="placeholder"))
        node.meta["val"] = value(node).t().clone()

    def edit(self):
        edits = [self.insert, self.insert_with_copied_metadata, self.insert_tuple, self.join]
        self.random.choice([*edits, self.retarget, self.retarget, self.rewire, self.remove, self.change_input])()


@pytest.mark.parametrize(("mode", "seed", "rounds"), [*(("fake", seed, 40) for seed in range(8)), ("symbolic", 8, 15)])
def test_random_edits_agree_with_full_propagation(mode, seed, rounds):
    graph = aten_graph(lambda x, y: (x.sin().t().clone(), y.t().sin()), rand(6, 8), rand(5, 7), mode=mode)
    updater, editor = fx.FakeTensorUpdater(graph), Editor(graph, seed)
    for _ in range(rounds):
        for _ in range(editor.random.randint(1, 3)):
            editor.edit()
        before = {node: value(node) for node in graph.graph.nodes}
        updated = updater.update()
        assert updated == sum(value(node) is not old for node, old in before.items())
        assert_agrees_with_full_run(graph)
        assert updater.update() == 0


def test_only_the_edit_and_what_it_changes_are_run():
    ran = []

    def step(x, name):
        ran.append(name)
        return x.sum(0) if name == "sum" else x + 1

    graph = aten_graph(lambda x: x.sin(), rand(3, 4))
    first = node = find(graph, aten.sin.default)[0]
    for name in ("a", "b", "sum", "c", "d"):
        node = insert(node, step, name)
    updater = fx.FakeTensorUpdater(graph)
    assert (updater.update(), ran) == (5, ["a", "b", "sum", "c", "d"])
    ran.clear()
    first.target = aten.cos.default
    assert (updater.update(), ran) == (0, [])
    insert(first, aten.repeat.default, [2, 1])
    assert (updater.update(), ran) == (3, ["a", "b", "sum"])
    assert next(iter(first.users)).next.meta["val"].shape == (6, 4)


def test_change_of_dtype_or_device_alone_is_followed():
    graph = aten_graph(lambda x: x.sin().cos(), rand(3))
    updater = fx.FakeTensorUpdater(graph)
    cast, last = insert(find(graph, aten.sin.default)[0], aten._to_copy.default), find(graph, aten.cos.default)[0]
    assert updater.update() == 1
    for name, setting in (("dtype", torch.float64), ("device", torch.device("meta"))):
        cast.update_kwarg(name, setting)
        assert updater.update() == 2
        assert getattr(value(last), name) == getattr(last.meta["tensor_meta"], name, setting) == setting


class Labelled(torch.Tensor):
    """A subclass with a context, which is where a DTensor has its placements."""

    def __new__(cls, inner, label):
        self = cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        self.inner, self.label = inner, label
        return self

    def __tensor_flatten__(self):
        return ["inner"], self.label

    @classmethod
    def __tensor_unflatten__(cls, inners, label, *_):
        return cls(inners["inner"], label)

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        return cls(function(args[0].inner, *args[1:], **kwargs or {}), args[0].label)


class OtherLabelled(Labelled):
    pass


def test_change_of_a_subclass_s_type_or_context_alone_is_followed():
    def wrap(x, kind, label):
        return kind(x, label) if kind else x

    graph = aten_graph(lambda x: x.sin().cos(), rand(3))
    updater = fx.FakeTensorUpdater(graph)
    wrapping = insert(find(graph, aten.sin.default)[0], wrap, None, None)
    for kind, label in ((Labelled, "partial"), (Labelled, "whole"), (OtherLabelled, "whole"), (None, None)):
        wrapping.args = (wrapping.args[0], kind, label)
        assert updater.update() == 2
        result = value(find(graph, aten.cos.default)[0])
        assert (type(result), getattr(result, "label", None)) == (kind or FakeTensor, label)
        assert updater.update(full=True) == 0


def test_update_after_an_error_loses_nothing():
    graph = aten_graph(lambda x, w: ((x.sin() @ w).relu(), x.cos().exp()), rand(3, 4), rand(4, 5))
    updater = fx.FakeTensorUpdater(graph)
    wrong = insert(find(graph, aten.sin.default)[0], aten.repeat.default, [2, 2])
    insert(find(graph, aten.cos.default)[0], aten.t.default)
    for _ in range(2):
        with pytest.raises(fx.GraphError, match="mm cannot be run on fake tensors: RuntimeError"):
            updater.update()
    wrong.update_arg(1, [2, 1])
    updater.update()
    assert_agrees_with_full_run(graph)
    wrong.update_arg(0, find(graph, aten.relu.default)[0])
    with pytest.raises(fx.GraphError, match="uses relu, which does not come before it"):
        updater.update()


@pytest.mark.parametrize("trace", [dynamo_graph, functools.partial(aten_graph, mode="symbolic")])
def test_size_that_depends_on_data_keeps_its_symbol_while_it_can(trace):
    graph = trace(lambda x: aten.nonzero.default(aten.sin.default(x)).float().cos(), rand(6))
    (sine,), (nonzero,), last = (
        find(graph, aten.sin.default),
        find(graph, aten.nonzero.default),
        graph.graph.output_node().prev,
    )
    (symbol,) = nonzero.meta["unbacked_bindings"]
    updater = fx.FakeTensorUpdater(graph)
    insert(sine, aten.neg.default)
    assert updater.update() == 1
    assert list(nonzero.meta["unbacked_bindings"]) == list(free_unbacked_symbols(value(last))) == [symbol]

    with graph.graph.inserting_after(nonzero):
        twin = graph.graph.call_function(aten.nonzero.default, nonzero.args)
    nonzero.replace_all_uses_with(twin)
    graph.graph.erase_node(nonzero)
    updater.update()
    assert list(twin.meta["unbacked_bindings"]) == list(free_unbacked_symbols(value(last)))
    assert not value(last).fake_mode.shape_env.pending_fresh_unbacked_symbols


def test_bound_on_an_old_size_is_not_kept_for_a_larger_input():
    graph = aten_graph(lambda x: x.sin().nonzero().neg(), rand(6))
    updater = fx.FakeTensorUpdater(graph)
    insert(find(graph, aten.sin.default)[0], aten.repeat.default, [10])
    assert updater.update() == 3
    rows = value(find(graph, aten.neg.default)[0]).shape[0].node
    assert rows.shape_env.var_to_range[rows.expr].upper == 60


def loop(x, w):
    return while_loop(lambda i, w: i < 3, lambda i, w: (i + 1, w @ w), (torch.tensor(0), w))[1]


HIGHER_ORDER = {name: function for name, (function, _) in SUBGRAPHS.items()} | {"while_loop": loop}


# AOTAutograd inlines a checkpoint.
@pytest.mark.parametrize(
    ("case", "trace"),
    [
        *((case, dynamo_graph) for case in HIGHER_ORDER),
        *((case, lowered) for case in HIGHER_ORDER if case != "checkpoint"),
    ],
)
def test_subgraphs_follow_their_callers_and_their_own_edits(case, trace):
    graph = trace(HIGHER_ORDER[case], rand(5, 4, 4), rand(4, 4))
    updater = fx.FakeTensorUpdater(graph)
    assert updater.update() == 0
    for node in graph.graph.find_nodes(op="placeholder"):
        insert(node, aten.to.dtype, torch.float64)
    assert updater.update() > 2
    inner = [value(node) for child in graph.children() for node in child.graph.nodes]
    assert torch.float32 not in {each.dtype for each in inner if isinstance(each, torch.Tensor)}
    assert value(graph.graph.output_node().all_input_nodes[0]).dtype == torch.float64
    assert_agrees_with_full_run(graph)
    for child in graph.children():
        insert(child.graph.find_nodes(op="placeholder")[-1], aten.clone.default)
    assert updater.update() >= len(list(graph.children()))
    assert_agrees_with_full_run(graph)
    assert updater.update() == 0


@pytest.mark.parametrize("trace", [dynamo_graph, lowered])
def test_edit_in_a_shared_subgraph_reaches_every_caller(trace):
    graph = trace(lambda x, y, w: (block(x, w).sin(), block(y, w).cos()), rand(3, 4), rand(3, 4), rand(4, 5))
    (child,) = graph.children()
    updater = fx.FakeTensorUpdater(graph)
    insert(child.graph.output_node().prev, aten.repeat.default, [2, 1])
    assert updater.update() == 1 + 2 * 3
    assert [value(node).shape for node in graph.graph.output_node().args[0]] == [(6, 5), (6, 5)]
    assert_agrees_with_full_run(graph)

    second = find(graph, torch.ops.higher_order.invoke_subgraph)[1]
    odd = insert(next(each for each in second.args[2:] if len(each.users) == 1), aten.repeat.default, [2, 1])
    with pytest.raises(fx.GraphError, match="share a subgraph but give it different inputs"):
        updater.update()
    odd.update_arg(1, [1, 1])
    updater.update()
    assert_agrees_with_full_run(graph)


def test_subgraphs_of_the_backward_of_flex_attention_are_followed():
    graph = flex_training_graph()
    updater = fx.FakeTensorUpdater(graph)
    for node in graph.graph.find_nodes(op="placeholder"):
        insert(node, aten.to.dtype, torch.float64)
    updater.update()
    assert value(graph.joint_graph0.graph.output_node().args[0][0]).dtype == torch.float64
    assert {value(node).dtype for node in graph.graph.output_node().args[0]} == {torch.float64}


def test_subgraph_that_inductor_wraps_for_ordering_is_followed():
    from torch._inductor.fx_passes.control_dependencies import preserve_node_ordering

    graph = aten_graph(lambda x, y: (x.sin(), y.cos().exp()), rand(3), rand(4))
    preserve_node_ordering(graph.graph, {find(graph, aten.cos.default)[0]: find(graph, aten.sin.default)})
    updater = fx.FakeTensorUpdater(graph)
    insert(graph.graph.find_nodes(op="placeholder")[1], aten.repeat.default, [2])
    updater.update()
    (child,) = graph.children()
    assert value(find(child, aten.cos.default)[0]).shape == value(find(graph, aten.exp.default)[0]).shape == (8,)


def test_node_is_run_in_the_modes_that_surround_it():
    def function(x):
        with torch.autocast("cpu"):
            inside = torch.mm(x, x)
        return inside, torch.vmap(torch.dot)(x, x), torch.mm(x, x)

    graph = dynamo_graph(function, rand(4, 4))
    updater = fx.FakeTensorUpdater(graph)
    assert updater.update(full=True) == 0
    insert(graph.graph.find_nodes(op="placeholder")[0], aten.slice.Tensor, 0, 0, 4)
    updater.update()
    assert [value(node).dtype for node in find(graph, torch.mm)] == [torch.bfloat16, torch.float32]
    inside, outside = find(graph, torch.mm)
    inside.append(outside)
    assert updater.update() == 1
    assert value(outside).dtype == torch.bfloat16
    assert not torch.is_autocast_enabled("cpu") and torch._C._functorch.peek_interpreter_stack() is None


def test_shape_changed_in_place_is_seen_by_later_users_only():
    def function(x):
        y = torch.sin(x)
        before = torch.cos(y)
        y.t_()
        return before, torch.exp(y)

    graph = dynamo_graph(function, rand(3, 4))
    updater = fx.FakeTensorUpdater(graph)
    insert(graph.graph.find_nodes(op="placeholder")[0], aten.repeat.default, [2, 1])
    updater.update()
    assert [value(node).shape for node in graph.graph.output_node().args[0]] == [(6, 4), (4, 6)]


def test_gradient_and_change_of_a_parameter_are_followed():
    def function(x, w):
        gradient = torch.func.grad(lambda x: (x @ w).sin().sum())(x)
        return gradient, w.mul_(2)

    with torch.no_grad():
        graph = dynamo_graph(function, rand(3, 4), rand(4, 5, requires_grad=True))
    updater = fx.FakeTensorUpdater(graph)
    insert(find(graph, "L_x_")[0], aten.repeat.default, [2, 1])
    updater.update()
    assert value(graph.graph.output_node().args[0][0]).shape == (6, 4)


def test_layers_and_attributes_are_followed_when_they_are_swapped():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.scale = nn.Linear(4, 5), nn.Parameter(rand(1))

        def forward(self, x):
            return F.relu(self.layer(x)) * self.scale

    graph = torch.fx.symbolic_trace(Model())
    with pytest.raises(fx.GraphError, match="x has no fake value: pass example_inputs"):
        fx.FakeTensorUpdater(graph).update()
    updater = fx.FakeTensorUpdater(graph, [rand(3, 4)])
    (last,) = find(graph, operator.mul)
    assert updater.update() == 4 and value(last).shape == (3, 5)
    graph.layer = nn.Linear(4, 7)
    assert updater.update() == 3 and value(last).shape == (3, 7)
    graph.scale = nn.Parameter(rand(2, 1, 1))
    assert updater.update() == 2 and value(last).shape == (2, 3, 7)


def test_inductor_lowering_keeps_its_metadata_or_says_why_not():
    def lowering(x):
        raise AssertionError("it takes Inductor's IR")

    lowering._inductor_lowering_function = True
    graph = aten_graph(lambda x: x.sin().cos(), rand(3, 4))
    (sine,) = find(graph, aten.sin.default)
    updater = fx.FakeTensorUpdater(graph)
    node = insert(sine, lowering)
    with pytest.raises(fx.GraphError, match=r"lowering, which cannot be run: give it meta\['val'\]"):
        updater.update()
    node.meta["val"] = given = value(sine).double()
    assert updater.update() == 1
    assert value(find(graph, aten.cos.default)[0]).dtype == torch.float64
    between = insert(sine, aten.neg.default)
    assert updater.update() == 1 and value(node) is given
    between.target = aten.t.default
    with pytest.raises(fx.GraphError, match="inputs of lowering have changed"):
        updater.update()
    node.meta["val"] = given.t()
    updater.update()
    assert value(find(graph, aten.cos.default)[0]).shape == (4, 3)
    lowering._inductor_lowering_output_metadata_fn = lambda x: x.sum()
    between.target = aten.neg.default
    updater.update()
    assert value(node).shape == ()


def test_updater_works_inside_another_fake_mode():
    graph = aten_graph(lambda x: x.sin().cos(), rand(3, 4))
    updater = fx.FakeTensorUpdater(graph)
    insert(find(graph, aten.sin.default)[0], aten.t.default)
    with FakeTensorMode():
        assert updater.update() == 2
    assert_agrees_with_full_run(graph)
