"""Tensors that wrap other tensors: a program's own, jagged ones and torchao's."""

import sys
from pathlib import Path

import pytest
import torch
from support.subclasses import SCALED

# The change, the call, and what `why` must say.
CHANGES = {
    "context": ("", "sine(Scaled(data(4), 2 + VERSION))", "scale of x is 3"),
    "context_of_an_equal_value": ("", "sine(Scaled(data(4), (2, 2.0)[VERSION]))", "scale of x is 2.0"),
    "inner_dtype": ("", "sine(Scaled((data(4), torch.arange(4))[VERSION], 2.0))", "x.inner has dtype"),
    "global_that_it_reads": ("OFFSETS['sin'] = VERSION", "sine(Scaled(data(4), 2))", "OFFSETS"),
    "class_attribute": ("Scaled.gain = 1 + VERSION", "sine(Scaled(data(4), 2))", "gain"),
    "helper": ("def dense(it): return it.inner * it.scale + <<1||2>>", "sine(Scaled(data(4), 2))", "dense"),
    "nested": ("", "sine(Scaled(Scaled(data(4), 2 + VERSION), 2))", "scale of x.inner is 3"),
    "returned": ("OFFSETS['sin'] = VERSION", "compile(lambda x: -x)(Scaled(data(4), 2))", "OFFSETS"),
    "dynamic_sizes": (
        "OFFSETS['sin'] = VERSION",
        "[compile(lambda x: x.sin() * x.size(0), dynamic=True)(Scaled(data(n, n + 3), 2)) for n in (4, 5)]",
        "OFFSETS",
    ),
    "inner_offset": (
        "def dense(it): return it.inner.as_strided((2,), (1,), 4)",
        "sine(Scaled(data(8)[2 * VERSION :][:4], 2))",
        "storage_offset",
    ),
    "reach_of_one_of_two_equal_contexts": (
        "def dense(it): return it.inner * it.scale(1)\n"
        "def by(k):\n    exec('def scale(x): return x * K', scope := {'K': k, '__name__': 'scales'})\n"
        "    return scope['scale']",
        "compile(lambda x, y: x.sin() + y.cos())(Scaled(data(4), by(2 + VERSION)), Scaled(data(4), by(2)))",
        "K",
    ),
    "rule_of_an_operator": (
        "library = torch.library.Library('own', 'FRAGMENT')\nlibrary.define('f(Tensor x) -> Tensor')\n"
        "library.impl('f', lambda x: x * 2, 'CPU')\ntorch.library.register_fake('own::f', lambda x: x.clone())\n"
        "if VERSION: torch.library.register_torch_dispatch('own::f', Scaled, lambda *given: given[3][0].inner * 5)",
        "compile(lambda x: torch.ops.own.f(x).sin())(Scaled(data(4), 2))",
        "own::f",
    ),
    "gradient": (
        "def grad(f, x):\n    f(x, w := data(4).requires_grad_()).sum().backward()\n    return w.grad",
        "grad(compile(lambda x, w: x.sin() * w), Scaled(data(4), 2 + VERSION))",
        "scale of x is 3",
    ),
}


@pytest.mark.table
@pytest.mark.parametrize("name", CHANGES)
def test_subclass_hits_until_its_code_or_context_changes(project, name):
    if name == "inner_offset" and torch.__version__ < "2.13":
        pytest.skip("this version of torch.compile is wrong here itself")
    change, call, reason = CHANGES[name]
    source = f"{SCALED}{change}\ndef run(compile):\n    sine = compile(lambda x: x.sin())\n    return plain({call})\n"
    assert project.write(source).run().served == {"compiles": 1}
    again = project.run(compiler=False)
    assert (again.served, again.report["traced"]) == ({"direct_hits": 1}, 0), project.why()
    assert "direct_hits" not in project.write(source, version=1).run(VERSION=1).served
    assert reason in "\n".join(project.differences())


def test_later_calls_of_a_replayed_entry_check_the_context(project):
    project.write(f"""{SCALED}
def run(compile):
    sine = compile(lambda x: x.sin())
    return [sine(Scaled(data(4), scale)) for scale in (2, 3, 2)[: 1 + 2 * VERSION]]
""").run()
    run = project.run(VERSION=1, on_miss="eager")
    assert run.served == {"direct_hits": 1, "eager_fallbacks": 1} and run.report["compiled_calls"] == 2


@pytest.mark.parametrize("scale", ["[2]", "object()"])
def test_returned_subclass_is_not_stored_if_a_copy_of_its_context_would_differ(project, scale):
    project.write(f"""{SCALED}
class Kept(Scaled):
    def __new__(cls, inner, scale): return torch.Tensor._make_wrapper_subclass(cls, inner.shape)
    @staticmethod
    def __tensor_unflatten__(parts, context, size, stride): return Kept(parts["inner"], context["scale"])
    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None): return Kept(op(args[0].inner), args[0].scale)
    __metadata_guard__ = classmethod(lambda cls, old, new: True)
def run(compile): return compile(lambda x: x.sin())(Kept(data(4), scale := {scale})).scale is scale
""").run()
    assert project.run().misses == {"unsupported": 1} and "which can change" in project.why()


def test_jagged_tensor_hits_with_other_lengths_but_not_with_another_operator(project):
    project.write("""
        if os.environ.get("RULE"):
            from torch.nested._internal import ops
            @ops.register_jagged_func(torch.ops.aten.cos.default, "self: jt_all")
            def cosine(op, x): return ops.NestedTensor(x._values * 7, **ops.extract_kwargs(x))
        def run(compile):
            lengths = ((2, 3, 4), (5, 2, 6))[VERSION]
            x = torch.nested.nested_tensor([data(n, 8) for n in lengths], layout=torch.jagged)
            return compile(lambda x: x.sin().sum(dim=1))(x), list(compile(lambda x: x.cos() * 2)(x).unbind())
    """)
    assert project.run().served == {"compiles": 2}
    assert project.run(compiler=False, VERSION=1).served == {"direct_hits": 2}, project.why()
    assert project.run(RULE=1).served == {"compiles": 2}


TORCHAO = Path(sys.prefix, "apart")


@pytest.mark.libraries
@pytest.mark.skipif(not (TORCHAO / "torchao").exists(), reason="`make test` installs torchao")
def test_quantised_llama_generates_from_stored_code_until_its_recipe_changes(project):
    project.write(f"""
        sys.path.append({str(TORCHAO)!r})
        import transformers
        from torchao.quantization import Int8DynamicActivationInt8WeightConfig, Int8WeightOnlyConfig, quantize_
        def run(compile):
            sizes = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=1)
            torch.manual_seed(int(os.environ.get("WEIGHTS", 0)))
            model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes)).eval()
            quantize_(model, (Int8WeightOnlyConfig, Int8DynamicActivationInt8WeightConfig)[VERSION]())
            model.forward = compile(model.forward)
            options = dict(max_new_tokens=2, do_sample=False, return_dict_in_generate=True, output_logits=True)
            return model.generate(torch.arange(3, 9)[None], **options).logits
    """)
    assert list(project.run().served) == ["compiles"]
    warm = project.run(compiler=False, WEIGHTS=1)
    assert (list(warm.served), warm.misses, warm.report["traced"]) == (["direct_hits"], {}, 0), project.why()
    assert list(project.run(VERSION=1, on_miss="eager").served) == ["eager_fallbacks"]
    assert "act_quant_kwargs" in project.why()
