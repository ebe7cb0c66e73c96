"""preheat.fx with Inductor, a real model or a new process."""

import operator
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.graphs import aten_graph, compiled, find, insert, sine_to_cosine, value
from torch import nn

from preheat import fx

rand = torch.randn


def test_inductor_compiles_what_the_passes_leave_and_each_sees_fresh_metadata():
    seen = []

    def widen(graph):
        insert(find(graph, torch.cos)[0], torch.Tensor.to, torch.float64)

    def look(graph):
        seen.append(value(graph.graph.output_node().args[0][0]).dtype)

    layer, x = nn.Linear(4, 5), rand(3, 4)
    fast = compiled(lambda x: torch.sin(layer(x)) * 2, [look, sine_to_cosine, widen, look], "inductor", dynamic=True)
    with torch.no_grad():
        for inputs in (x, rand(7, 4)):
            torch.testing.assert_close(fast(inputs), layer(inputs).cos().double() * 2, rtol=1e-5, atol=1e-5)
    assert seen == [torch.float32, torch.float64]


@pytest.mark.parametrize("add", [setattr, nn.Module.register_buffer])
def test_pass_may_add_a_constant(add):
    def shift(graph):
        add(graph, "offset", torch.arange(4.0))
        (sine,) = find(graph, torch.sin)
        with graph.graph.inserting_before(sine):
            offset = graph.graph.get_attr("offset")
        insert(sine, operator.add, offset)

    x = rand(3, 4)
    torch.testing.assert_close(compiled(lambda x: torch.sin(x), [shift], "inductor")(x), x.sin() + torch.arange(4.0))


def test_examples_in_the_manual_print_what_it_says(capsys, monkeypatch, preheat_sandbox):
    monkeypatch.setattr(fx.operators, "_registered", {})
    source = "".join(re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/fx.md").read_text(), re.S))
    exec(source, {})
    promised = re.findall(r"^print\(.*\)  # (.*)", source, re.M)
    for line, promise in zip(capsys.readouterr().out.splitlines(), promised, strict=True):
        assert line.startswith(promise.partition("...")[0]) if "..." in promise else line == promise


def test_pass_s_code_and_captured_values_are_in_the_key(project):
    source = """
        def scaling(by):
            def scale(graph):
                for node in graph.graph.find_nodes(op="call_function", target=torch.mul):
                    node.args = (node.args[0], by<<|| + 1>>)
            return scale
        by, backend = int(os.environ["BY"]), os.environ.get("BACKEND", "inductor")
        fast = preheat.compile(lambda x: torch.mul(x, 1), passes=[scaling(by)], backend=backend)
        same(fast(data(4)), data(4) * (by<<|| + 1>>))
    """
    assert project.write(source).run(BY=2).served == {"compiles": 1}
    assert project.run(BY=2, compiler=False).served == {"direct_hits": 1}
    assert project.run(BY=3).misses == {"code": 1}
    edited = project.write(source, version=1).run(BY=2)
    assert (edited.served, edited.misses) == ({"compiles": 1}, {"code": 1})
    assert project.run(BY=2, BACKEND="eager").misses == {"unsupported": 1}


def test_packed_operators_of_inductor_are_counted():
    class Counted(Exception):
        pass

    def count(graph):
        raise Counted(fx.measure(graph.owning_module), [node.target for node in graph.nodes])

    model = nn.Sequential(nn.Conv2d(4, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 16)).eval()
    torch._dynamo.reset()
    freezing = torch._inductor.config.patch(freezing=True, post_grad_custom_post_pass=count)
    with torch.no_grad(), freezing, pytest.raises(Exception, match="Counted") as raised:
        torch.compile(model)(rand(2, 4, 8, 8))
    cost, targets = raised.value.inner_exception.args
    assert any(hasattr(each, "_inductor_lowering_function") for each in targets)
    assert (cost.flops, cost.uncounted) == (2 * 2 * 288 * 36 + 2 * 2 * 288 * 16, ())


@pytest.mark.libraries
def test_resnet_50_is_8_2_gigaflops():
    transformers = pytest.importorskip("transformers")
    with torch.device("meta"):
        model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000)).eval()
        graph = aten_graph(lambda x: model(x).logits, torch.empty(1, 3, 224, 224))
    assert fx.count_flops(graph) == pytest.approx(8.2e9, rel=0.01)


def test_formulas_import_neither_dynamo_nor_inductor():
    program = """
import sys, preheat.fx
assert preheat.fx.operator_flops("aten::mm", [[2, 3], [3, 4]]) == 48
assert not {"torch._dynamo", "torch._inductor", "sympy"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
