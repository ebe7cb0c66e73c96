"""Ways to get, edit and compile small graphs, for the tests of preheat.fx."""

import contextlib

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan
from torch._higher_order_ops.associative_scan import associative_scan_op
from torch._higher_order_ops.flex_attention import flex_attention as flex_operator
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.flex_attention import _create_empty_block_mask, flex_attention

from preheat import fx

rand = torch.randn


def dynamo_graph(function, *args, **options):
    graphs = []
    torch._dynamo.reset()
    with torch._dynamo.config.patch(allow_rnn=True, capture_dynamic_output_shape_ops=True):
        torch.compile(function, backend=lambda gm, _: graphs.append(gm) or gm, fullgraph=True, **options)(*args)
    return graphs[0]


def aten_graph(function, *args, mode="fake"):
    return make_fx(lambda *inputs: function(*inputs), tracing_mode=mode, _allow_non_fake_inputs=True)(*args)


def lowered(function, *args):
    """The graph that AOTAutograd makes of Dynamo's."""
    graphs = []

    class Enough(Exception):
        pass

    def keep(graph, _):
        graphs.append(graph)
        raise Enough

    torch._dynamo.reset()
    with pytest.raises(Exception, match="Enough"):
        torch.compile(function, backend=aot_autograd(fw_compiler=keep))(*args)
    return graphs[0]


def flex_training_graph():
    """Through the operator itself, since the public function refuses gradients on CPU."""

    def step(q, k, v, table):
        mask = _create_empty_block_mask(q, k).as_tuple()
        out = flex_operator(q, k, v, lambda s, b, h, i, j, table: s * table, mask, 1.0, {}, (table,), ())[0]
        return torch.autograd.grad(out.sum(), (q, k, v))

    return aten_graph(step, *(rand(1, heads, 4, 8, requires_grad=True) for heads in (4, 2, 2)), rand(()))


@torch.compiler.nested_compile_region
def block(x, w):
    return x @ w


PRODUCT = 2 * 4 * 4 * 4


SUBGRAPHS = {
    "cond": (lambda x, w: torch.cond(x.sum() > 0, lambda: w @ w, lambda: w @ w @ w), 2 * PRODUCT),
    "scan": (lambda x, w: scan(lambda c, row: (c @ row, row.sin()), w, x)[0], 5 * PRODUCT),
    "associative_scan": (lambda x, w: associative_scan_op(lambda a, b: [a * b], [x], ())[0] @ w, 5 * PRODUCT),
    "map": (lambda x, w: map_rows(lambda row, w: row @ w, x, w), 5 * PRODUCT),
    "shared": (lambda x, w: block(block(x, w), w), 10 * PRODUCT),
    "checkpoint": (lambda x, w: torch.utils.checkpoint.checkpoint(torch.mm, w, w, use_reentrant=False), PRODUCT),
    "flex": (lambda x, w: flex_attention(x[None], x[None], x[None], lambda s, b, h, q, k: s + w[q, k]), 10 * PRODUCT),
}

# Only later versions have these.
with contextlib.suppress(ImportError):
    from torch._higher_order_ops.switch import switch

    BRANCHES = [lambda w: w @ w, lambda w: w @ w @ w, lambda w: w.sin()]
    SUBGRAPHS["switch"] = (lambda x, w: switch(x.argmax() % 3, BRANCHES, (w,)), 2 * PRODUCT)
with contextlib.suppress(ImportError):
    from torch._higher_order_ops.flex_gemm import flex_gemm

    SUBGRAPHS["flex_gemm"] = (lambda x, w: flex_gemm(torch.mm, (x.sum(0), w), lambda y: y.relu() * w), PRODUCT)


@torch.library.custom_op("fx_test::smooth", mutates_args=())
def smooth(x: torch.Tensor, rounds: int = 2) -> torch.Tensor:
    return x.clone()


smooth.register_fake(lambda x, rounds=2: torch.empty_like(x))


def value(node):
    return node.meta.get("val", node.meta.get("example_value"))


def find(graph, target):
    return [node for node in graph.graph.nodes if node.target == target]


def insert(node, target, *args, **kwargs):
    """Puts a call between a node and its users."""
    with node.graph.inserting_after(node):
        new = node.graph.call_function(target, (node, *args), kwargs)
    node.replace_all_uses_with(new, lambda user: user is not new)
    return new


def compiled(function, passes, then="aot_eager", **options):
    def backend(graph, inputs):
        return torch._dynamo.lookup_backend(then)(fx.run_passes(graph, passes, inputs), inputs)

    torch._dynamo.reset()
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def sine_to_cosine(graph):
    for node in find(graph, torch.sin):
        node.target = torch.cos
