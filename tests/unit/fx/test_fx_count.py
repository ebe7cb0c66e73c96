"""FLOPs and bytes equal their closed forms, in every kind of graph that a user can hold."""

import pytest
import torch
import torch.nn.functional as F
from support.graphs import (
    PRODUCT,
    SUBGRAPHS,
    aten_graph,
    dynamo_graph,
    find,
    flex_training_graph,
    lowered,
    smooth,
    value,
)
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._higher_order_ops import while_loop
from torch._higher_order_ops.associative_scan import associative_scan_op
from torch._subclasses.fake_tensor import FakeTensorMode

import preheat
from preheat import fx

aten = torch.ops.aten
rand = torch.randn


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def exported(function, *args):
    return torch.export.export(Calls(function), args)


def training_flops(function, *args):
    counts = []

    def count(gm, _):
        counts.append(fx.count_flops(gm))
        return torch._functorch.aot_autograd.make_boxed_func(gm.forward)

    torch._dynamo.reset()
    with torch._dynamo.config.patch(allow_rnn=True):
        torch.compile(function, backend=aot_autograd(fw_compiler=count), fullgraph=True)(*args).sum().backward()
    return counts


def attention(*shapes, **options):
    return lambda q, k, v: F.scaled_dot_product_attention(q, k, v, **options), shapes


CLOSED_FORMS = {
    "operator": (lambda a, b: a @ b, [(3, 4), (4, 5)], 2 * 3 * 4 * 5),
    "broadcast": (lambda a, b: a.matmul(b), [(2, 1, 3, 4), (6, 4, 5)], 2 * 12 * 3 * 4 * 5),
    "vector": (lambda a, b: torch.matmul(input=a, other=b), [(3, 4), (4,)], 2 * 3 * 4),
    "linear": (lambda x, w, b: F.linear(x, w, bias=b).relu(), [(2, 3, 4), (5, 4), (5,)], 2 * 6 * 4 * 5),
    "baddbmm": (lambda c, a, b: c.baddbmm(a, b), [(2, 3, 5), (2, 3, 4), (2, 4, 5)], 2 * 2 * 3 * 4 * 5),
    "einsum": (lambda a, b: torch.einsum("bik,bjk->bij", a, b), [(2, 3, 4), (2, 5, 4)], 2 * 2 * 3 * 4 * 5),
    "bilinear": (lambda a, b, w: F.bilinear(a, b, w), [(2, 3), (2, 4), (5, 3, 4)], 2 * 2 * 5 * 3 * 4),
    "vmap": (lambda a, b: torch.vmap(torch.mm)(a, b), [(7, 3, 4), (7, 4, 5)], 7 * 2 * 3 * 4 * 5),
    "grouped": (
        lambda x, w: F.conv2d(x, w, stride=2, padding=1, groups=2),
        [(2, 4, 9, 9), (6, 2, 3, 3)],
        2 * (2 * 6 * 5 * 5) * (2 * 3 * 3),
    ),
    "same": (lambda x, w: F.conv1d(x, w, padding="same", dilation=2), [(4, 9), (6, 4, 3)], 2 * (6 * 9) * (4 * 3)),
    "transposed": (
        lambda x, w: F.conv_transpose2d(x, w, stride=2, groups=2),
        [(2, 4, 5, 5), (4, 3, 3, 3)],
        2 * (2 * 4 * 5 * 5) * (3 * 3 * 3),
    ),
    "attention": (*attention(*[(1, 12, 64, 64)] * 3), 12_582_912),
    "grouped_query": (*attention((1, 8, 5, 4), (1, 2, 7, 4), (1, 2, 7, 4), enable_gqa=True), 2 * 8 * 5 * 7 * (4 + 4)),
    "pointwise": (lambda x: (x.sin() + x).softmax(-1).sum(), [(3, 4)], 0),
}


@pytest.mark.parametrize("trace", [dynamo_graph, aten_graph, exported])
@pytest.mark.parametrize("case", CLOSED_FORMS)
def test_flops_equal_the_closed_form(case, trace):
    function, shapes, expected = CLOSED_FORMS[case]
    cost = fx.measure(trace(function, *map(rand, shapes)))
    assert (type(cost.flops), cost.flops, cost.uncounted) == (int, expected, ())


@pytest.mark.parametrize("trace", [dynamo_graph, aten_graph, exported])
@pytest.mark.parametrize(("layer", "gates"), [(nn.LSTM, 4), (nn.GRU, 3), (nn.RNN, 1)])
def test_recurrent_layers_count_every_step_layer_and_direction(layer, gates, trace):
    network = layer(4, 5, num_layers=2, bidirectional=True)
    graph = exported(network, rand(2, 3, 4)) if trace is exported else trace(lambda x: network(x)[0], rand(2, 3, 4))
    assert fx.count_flops(graph) == 2 * (2 * 3) * 2 * gates * 5 * ((4 + 5) + (10 + 5))


@pytest.mark.parametrize(
    ("case", "ratio"), [("linear", 2), ("grouped", 2), ("transposed", 2), ("attention", 2.5), ("grouped_query", 2.5)]
)
def test_backward_is_counted(case, ratio):
    function, shapes, forward = CLOSED_FORMS[case]
    assert training_flops(function, *(rand(each, requires_grad=True) for each in shapes)) == [forward, forward * ratio]


def test_backward_of_flex_attention_is_counted():
    assert fx.count_flops(flex_training_graph()) == 2 * 4 * 4 * 4 * (2 * 8 + 5 * 8)


def test_backward_of_a_recurrent_layer_is_counted():
    def step(x, *weights):
        out = torch.lstm(x, [torch.zeros(1, 2, 5)] * 2, weights, True, 1, 0.0, True, False, False)[0]
        return torch.autograd.grad(out.sum(), (x, *weights))

    graph = aten_graph(step, rand(3, 2, 4, requires_grad=True), *nn.LSTM(4, 5).parameters(), mode="real")
    assert fx.count_flops(graph) == 3 * (2 * 6 * 20 * 9)


def test_backward_counts_only_the_gradients_that_are_wanted():
    function, (x, w), forward = CLOSED_FORMS["grouped"]
    assert training_flops(function, rand(x), rand(w, requires_grad=True)) == [forward, forward]


def test_gradient_inside_a_dynamo_graph_is_counted():
    graph = dynamo_graph(lambda x, w: torch.func.grad(lambda x: (x @ w).sum())(x), rand(3, 4), rand(4, 5))
    assert fx.count_flops(graph) == 2 * 120


def test_exported_module_is_counted_for_its_own_sizes_and_for_others():
    program = torch.export.export(nn.Linear(4, 5), (rand(3, 4),), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    cost = fx.measure(program.module())
    assert cost.at(cost.traced_sizes).flops == 120
    assert fx.count_flops(program.module(), [rand(30, 4)]) == 1200


def test_float_that_varies_is_no_obstacle():
    seen = []
    product = torch.compile(
        lambda x, scale: (x @ x) * scale,
        backend=lambda gm, inputs: seen.append((fx.measure(gm).uncounted, fx.count_flops(gm, inputs))) or gm,
        dynamic=True,
    )
    product(rand(4, 4), 0.5)
    assert seen == [((), 128)]


def test_modules_are_counted_from_example_inputs_and_left_as_they_were():
    model = nn.Sequential(nn.Conv1d(3, 4, 3), nn.BatchNorm1d(4), nn.Linear(6, 5), nn.LSTM(5, 2, batch_first=True))
    graph = torch.fx.symbolic_trace(model)
    with pytest.raises(fx.GraphError, match="input_1 has no fake value: pass example_inputs"):
        fx.count_flops(graph)
    cost = fx.measure(graph, [rand(2, 3, 8)])
    assert [each.flops for each in cost.nodes.values()] == [2 * 48 * 9, 0, 2 * 8 * 30, 2 * 8 * 8 * (5 + 2)]
    assert model[1].num_batches_tracked == 0
    assert all(fx.values.recorded(node) is fx.values.MISSING for node in graph.graph.nodes)
    assert model(rand(2, 3, 8))[0].sum().isfinite()


@pytest.mark.parametrize("training", [True, False])
def test_transformer_layer_counts_the_same_in_both_modes(training):
    graph = torch.fx.symbolic_trace(
        nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)).train(training)
    )
    with torch.inference_mode(not training):
        assert fx.count_flops(graph, [rand(3, 5, 8)]) == 2 * 15 * (4 * 64 + 2 * 128) + 4 * 3 * 25 * 8


def test_symbolic_sizes_give_an_expression_and_add_no_guard():
    seen = {}

    def backend(gm, inputs):
        guards = torch._guards.TracingContext.get().fake_mode.shape_env.guards
        before = len(guards)
        seen.update(cost=fx.measure(gm), given=fx.count_flops(gm, inputs), added=len(guards) - before)
        seen["x"] = next(node.meta["example_value"] for node in gm.graph.nodes if node.name == "l_x_")
        return gm

    layer, x = nn.Conv1d(4, 6, 3, stride=2), rand(3, 4, 21)
    torch._dynamo.mark_dynamic(x, [0, 2])
    torch.compile(lambda x: layer(x).mT @ torch.ones(6, 2), backend=backend)(x)
    cost, (batch, _, length) = seen["cost"], seen["x"].shape
    assert seen["added"] == 0
    assert {str(each) for each in cost.flops.free_symbols} == {str(batch), str(length)}
    assert cost.at(cost.traced_sizes).flops == seen["given"] == 3 * 10 * (2 * 72 + 2 * 12)
    larger = cost.at({str(batch): 5, length.node.expr: 100})
    assert larger.flops == sum(each.flops for each in larger.nodes.values()) == 5 * 49 * (2 * 72 + 2 * 12)
    assert type(larger.bytes) is int
    with pytest.raises(fx.GraphError, match="no size batch; its sizes are: s"):
        cost.at({"batch": 2})


def test_size_that_depends_on_data_stays_a_symbol():
    graph = dynamo_graph(lambda x, w: x[x[:, 0] > 0] @ w, rand(6, 4), rand(4, 5))
    (rows,) = fx.count_flops(graph).free_symbols
    assert fx.count_flops(graph, sizes={rows: 3}) == 2 * 3 * 4 * 5


@pytest.mark.parametrize("trace", [dynamo_graph, aten_graph, exported])
@pytest.mark.parametrize(
    ("function", "elements"),
    [
        (lambda x, i: x.sin(), 2 * 60),
        (lambda x, i: x.t()[1:].unsqueeze(0), 0),
        (lambda x, i: x + x[:1].expand(10, 6), 60 + 6 + 60),
        (lambda x, i: torch.zeros_like(x), 60),
        (lambda x, i: F.embedding(i, x), 2 + 2 * 12),
        (lambda x, i: x @ x.t(), 60 + 60 + 100),
    ],
)
def test_bytes_are_what_is_read_and_written(function, elements, trace):
    assert fx.count_bytes(trace(function, rand(10, 6), torch.tensor([1, 2], dtype=torch.int32))) == 4 * elements


@pytest.mark.parametrize("case", SUBGRAPHS)
def test_subgraphs_count_as_often_as_they_run(case):
    function, expected = SUBGRAPHS[case]
    seen = []

    def backend(gm, inputs):
        seen.extend([fx.count_flops(gm), fx.count_flops(gm, inputs)])
        return aot_autograd(fw_compiler=lambda gm, _: seen.append(fx.count_flops(gm)) or gm)(gm, inputs)

    torch._dynamo.reset()
    torch.compile(function, backend=backend, fullgraph=True)(rand(5, 4, 4), rand(4, 4))
    assert seen == [expected] * 3


def test_associative_scan_combines_once_for_each_row_after_the_first():
    graph = aten_graph(lambda x: associative_scan_op(lambda a, b: [a * b], [x], ())[0], rand(5, 4))
    assert fx.count_bytes(graph) == 4 * (3 * 4 * 4)


def test_loop_of_unknown_length_counts_one_trip_and_is_named():
    graph = dynamo_graph(
        lambda i, w: while_loop(lambda i, w: i < 3, lambda i, w: (i + 1, w @ w), (i, w)), torch.tensor(0), rand(4, 4)
    )
    cost = fx.measure(graph)
    assert (cost.flops, cost.uncounted) == (PRODUCT, ("higher_order::while_loop",))


@pytest.mark.parametrize("trace", [dynamo_graph, aten_graph, exported])
def test_heavy_operator_without_formula_is_uncounted_not_zero(trace):
    graph = trace(lambda x: torch.linalg.inv(x @ x), rand(4, 4))
    assert fx.measure(graph).uncounted == ("aten::linalg_inv_ex",)
    with pytest.warns(preheat.PreheatWarning, match="aten::linalg_inv_ex are uncounted"):
        assert fx.count_flops(graph) == PRODUCT


@pytest.fixture
def formulas(monkeypatch):
    monkeypatch.setattr(fx.operators, "_registered", {})


@pytest.mark.parametrize("trace", [dynamo_graph, aten_graph])
def test_users_formula_counts_a_custom_operator(trace, formulas):
    graph = trace(lambda x: smooth(x) + smooth(x, rounds=5), rand(3, 4))
    assert fx.measure(graph).uncounted == ("fx_test::smooth",)
    fx.register_flops(smooth)(lambda x, rounds: x[0] * x[1] * rounds)
    assert fx.count_flops(graph) == 12 * 7
    fx.register_flops("fx_test::smooth")(lambda x, rounds: x[2])
    with pytest.raises(fx.GraphError, match="formula for fx_test::smooth raised IndexError"):
        fx.count_flops(graph)


@torch.library.custom_op("fx_test::accumulate", mutates_args=["total"])
def accumulate(total: torch.Tensor, x: torch.Tensor) -> None:
    total += x


def test_users_formula_counts_an_operator_that_mutates_after_it_is_functionalized(formulas):
    fx.register_flops(accumulate)(lambda total, x: total[0] * x[0])
    graph = lowered(lambda total, x: accumulate(total[:3], x), rand(5), rand(3))
    assert "auto_functionalized" in graph.code
    assert fx.count_flops(graph) == 9


def test_users_formula_counts_a_module(formulas):
    fx.register_flops(nn.LayerNorm)(lambda layer, x: 5 * x[0] * layer.normalized_shape[0])
    assert fx.count_flops(torch.fx.symbolic_trace(nn.Sequential(nn.LayerNorm(4))), [rand(3, 4)]) == 60


@pytest.mark.parametrize(
    ("operator", "args", "expected"),
    [
        ("aten::addmm", [[5], [3, 4], [4, 5], 1, 1], 120),
        (aten.mm.default, [rand(3, 4), rand(4, 5)], 120),
        ("aten.convolution.default", [[1, 2, 8], [3, 2, 3], None, [1], [0], [1], False, [0], 1], 2 * 18 * 6),
        ("aten::mkldnn_rnn_layer_backward", [[2, 3, 4], [20, 4], [20, 5]], 2 * 2 * 6 * 180),
        ("aten::_grouped_mm", [[10, 4], [3, 4, 5], [3]], 2 * 10 * 4 * 5),
        ("aten::_flash_attention_forward", [[1, 64, 12, 64]] * 3 + [None, None], 12_582_912),
        ("aten::_flash_attention_forward", [[64, 12, 64]] * 3 + [[3], [3]], None),
        ("mkl::_mkl_linear", [[3, 4], [999, 1], [5, 4], None, 3], 120),
        ("mkldnn::_linear_pointwise", [[3, 4], [3, 5], [5, 4], [5], "add"], 120),
        ("quantized::linear_dynamic_fp16_unpacked_weight", [[3, 4], [5, 4], [5]], 120),
        ("quantized::linear_unpack_fp16", [[8]], 0),
        ("aten::mm", [[], []], None),
        (aten.mm, [torch.eye(3).to_sparse(), rand(3, 3)], None),
        ("aten::_fft_r2c", [[8]], None),
        ("theirs::kernel", [[8]], None),
        *((f"aten::{name}", [[8]], 0) for name in ("add", "cummax", "upsample_bilinear2d", "linalg_vector_norm")),
    ],
)
def test_one_call_is_a_count_or_nothing_or_uncounted(operator, args, expected):
    assert fx.operator_flops(operator, args) == expected


def test_counting_leaves_metadata_and_modes_alone():
    def function(x):
        with torch.no_grad(), torch.autocast("cpu"):
            return (x @ x.t()).unsqueeze_(0)

    graph = dynamo_graph(function, rand(3, 4))
    before = [getattr(node.meta.get("example_value"), "shape", None) for node in graph.graph.nodes]
    assert fx.count_flops(graph) == 72
    assert before == [getattr(node.meta.get("example_value"), "shape", None) for node in graph.graph.nodes]
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")


def test_modes_that_a_graph_never_switches_back_are_left_alone():
    def modes():
        torch.autocast_increment_nesting()
        autocast = (
            torch.autocast_decrement_nesting(),
            torch.is_autocast_cache_enabled(),
            torch.get_autocast_dtype("xpu"),
        )
        gradients = torch._C._is_fwd_grad_enabled(), torch._C._functorch.get_inplace_requires_grad_allowed()
        return torch.are_deterministic_algorithms_enabled(), *autocast, *gradients

    graph, before = aten_graph(torch.mm, rand(3, 4), rand(4, 5)), modes()
    updater = fx.FakeTensorUpdater(graph)
    with graph.graph.inserting_before(find(graph, aten.mm.default)[0]):
        for setter, *args in (
            (torch._C._set_deterministic_algorithms, True),
            (torch.autocast_increment_nesting,),
            (torch.set_autocast_cache_enabled, False),
            (torch.set_autocast_dtype, "xpu", torch.bfloat16),
            (torch._C._set_fwd_grad_enabled, False),
            (torch._C._functorch.set_inplace_requires_grad_allowed, True),
        ):
            graph.graph.call_function(setter, tuple(args))
    assert fx.count_flops(graph) == 120 and modes() == before
    updater.update()
    assert modes() == before


@pytest.mark.parametrize("form", [lambda program: program, lambda program: program.module()], ids=["program", "module"])
def test_exported_inputs_are_bound_by_name_and_weights_need_not_be_given(form):
    class Model(nn.Linear):
        def forward(self, pair, *, last):
            return super().forward(pair["left"] @ pair["right"]) @ last

    pair, last = {"right": rand(6, 4), "left": rand(30, 6)}, rand(5, 2)
    traced = {"left": rand(3, 6), "right": rand(6, 4)}
    graph = form(torch.export.export(Model(4, 5), (traced,), {"last": last}))
    for inputs in ([pair, last], [pair, {"last": last}], [pair["left"], pair["right"], last]):
        assert fx.count_flops(graph, inputs) == 2 * 30 * (6 * 4 + 4 * 5 + 5 * 2)
    with pytest.raises(fx.GraphError, match="the same containers, with the same keys"):
        fx.count_flops(graph, [{"left": rand(3, 6), "other": rand(6, 4)}, last])
    for inputs in ([pair, last, last], [last] * 4):
        with pytest.raises(fx.GraphError, match="takes 3 inputs, and 4 were given"):
            fx.count_flops(graph, inputs)
    fx.FakeTensorUpdater(graph, [pair, last]).update()
    assert value(graph.graph.output_node().args[0][0]).shape == (30, 2)


def test_bad_input_gets_a_clear_error():
    graph = aten_graph(torch.mm, rand(3, 4), rand(4, 5))
    with pytest.raises(fx.GraphError, match="not Linear: trace or export it first"):
        fx.count_flops(nn.Linear(2, 2))
    with pytest.raises(fx.GraphError, match="takes 2 inputs, and 1 were given"):
        fx.count_flops(graph, [rand(3, 4)])
    with pytest.raises(fx.GraphError, match="mm cannot be run on fake tensors"):
        fx.count_flops(graph, [rand(3, 4), rand(5, 5)])
    with FakeTensorMode():
        inputs = [torch.empty(30, 4), torch.empty(4, 5)]
    assert fx.count_flops(graph, inputs) == 1200
