"""Inductor's `freezing`, which builds a model's weights into its graph."""

import pytest
import torch
from support.subclasses import SCALED

# By the variable, so that nothing imports Dynamo. A process that has imported it has read the variable already.
FROZEN = {"TORCHINDUCTOR_FREEZING": 1, "dynamo": False}
FREEZE = "import torch._inductor.config\ntorch._inductor.config.freezing = True\n"
NET = """
torch.set_grad_enabled(False)
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Linear(288, 512)
        self.norm.running_mean.normal_()
        self.gain = nn.Parameter(torch.tensor(2.0))
        self.register_buffer("calls", torch.zeros(()))
    def forward(self, x):
        self.calls += 1
        return self.head(self.norm(self.conv(x)).relu().flatten(1)) * self.gain + self.calls
def run(compile):
    model = Net().eval()
    if change := os.environ.get("CHANGE"):
        model.get_submodule(change.rpartition(".")[0]).state_dict()[change.rpartition(".")[2]].view(-1)[-1] += 1
    fast = compile(model)
    results = [fast(data(2, 3, 8, 8, seed=seed)) for seed in (0, 1)]
    print("has Dynamo:", "torch._dynamo" in sys.modules)
    return results, model.calls
"""


def test_frozen_model_hits_without_dynamo_and_its_entry_holds_no_weights(project):
    project.write(NET)
    assert project.run(**FROZEN).served == {"compiles": 1}
    warm = project.run(compiler=False, **FROZEN)
    assert warm.served == {"direct_hits": 1} and "has Dynamo: True" not in warm.stdout, project.why()
    assert project.cli("ls", "--json").json[0]["requires"] == ["freezing"]
    assert sum(file.stat().st_size for file in project.files("blobs")) < 288 * 512 * 4 / 4

    project.cli("export", "model.bundle")
    assert "1 entry is frozen: only the same weights will hit" in project.cli("inspect", "model.bundle").stdout

    for weight in ("conv.weight", "norm.running_var"):
        assert project.run(CHANGE=weight, on_miss="eager", **FROZEN).served == {"eager_fallbacks": 1}
        assert f"the frozen weight self.{weight} has other values" in project.differences()
    # The graph changes this buffer, so it stays an input.
    assert project.run(CHANGE="calls", compiler=False, **FROZEN).served == {"direct_hits": 1}
    # Inductor writes this one into a kernel, so the stored graph must not serve either.
    assert project.run(CHANGE="gain", **FROZEN).served == {"compiles": 1}


# Each defines `model`, whose `weight` the change reaches, and `inputs`.
MODELS = {
    "any_batch": "model, inputs = nn.Conv2d(3, 4, 3), [data(n, 3, 6, 6) for n in (2, 5)]\noptions['dynamic'] = True",
    "template_of_max_autotune": (
        "model, inputs = nn.Linear(1024, 80), [data(8, 1024)]\n"
        "options = {'options': {'max_autotune': True, 'max_autotune_gemm_backends': 'CPP'}}"
    ),
    "bfloat16": (
        "layer, inputs = nn.Linear(16, 16, bias=False).bfloat16(), [torch.eye(16).bfloat16()]\n"
        "model = lambda x: layer(x)\nmodel.weight = layer.weight"
    ),
    "parts_of_a_weight": (
        "weight, inputs = nn.Parameter(data(6, 16)), [data(2, 16)]\n"
        "def model(x): return sum(x * part.exp() for part in weight.split(2)) + weight[0] * torch.tensor([2.0] * 16)\n"
        "model.weight = weight"
    ),
    "subclass": (
        f"{SCALED}weight, inputs = nn.Parameter(Scaled(data(16), 2), requires_grad=False), [data(16)]\n"
        "def model(x): return x * weight.sin()\nmodel.weight = weight.inner"
    ),
}


@pytest.mark.table
@pytest.mark.parametrize("name", MODELS)
def test_frozen_graph_hits_until_a_weight_changes(project, name):
    project.write(f"""{FREEZE}torch.set_grad_enabled(False)\ntorch.manual_seed(0)\noptions = {{}}\n{MODELS[name]}
model.weight.data.view(-1)[-1] += VERSION
def run(compile): return list(map(compile(model, **options), inputs))
""")
    assert project.run().served == {"compiles": 1}
    assert project.run(compiler=False).served == {"direct_hits": 1}, project.why()
    assert max(file.stat().st_size for file in project.files("blobs")) < 1024 * 80 * 4 / 2
    assert list(project.run(VERSION=1, on_miss="eager").served) == ["eager_fallbacks"]
    assert "has other values" in project.why()


def test_context_of_a_frozen_subclass_is_compared(project):
    project.write(f"""{FREEZE}{SCALED}
weight = nn.Parameter(Scaled(data(16), 2 + VERSION), requires_grad=False)
def run(compile):
    with torch.no_grad(): return compile(lambda x: x * weight.sin())(data(16))
""").run()
    assert project.run(VERSION=1, on_miss="eager").served == {"eager_fallbacks": 1}


def test_tensor_that_is_no_longer_marked_static_is_not_taken_as_frozen(project):
    project.write("""
        torch._inductor.config.freezing = True
        table = data(16)
        if not VERSION: torch._dynamo.mark_static_address(table)
        def run(compile):
            fast = compile(lambda x: x * table.exp())
            with torch.no_grad():
                first = fast(data(16))
                table.neg_()
                second = fast(data(16)) if VERSION else None
                table.neg_()
            return first, second
    """).run()
    assert project.run(compiler=False).served == {"direct_hits": 1}
    assert project.run(VERSION=1, on_miss="eager").served == {"eager_fallbacks": 1}


def test_custom_operator_that_freezing_runs_is_not_stored(project):
    project.write("""
        torch._inductor.config.freezing = True
        @torch.library.custom_op("own::scale", mutates_args=())
        def scale(x: torch.Tensor) -> torch.Tensor: return x * (2 + VERSION)
        scale.register_fake(lambda x: torch.empty_like(x))
        weight = nn.Parameter(torch.tensor(3.0))
        def run(compile):
            with torch.no_grad(): return compile(lambda x: x * scale(weight))(data(16))
    """).run()
    assert project.run(VERSION=1).misses == {"unsupported": 1}
    assert "scale ran while it was compiled" in project.why()


def test_check_compares_a_frozen_graph(project):
    project.write(
        FREEZE + "def run(compile):\n    with torch.no_grad(): return compile(nn.Linear(4, 4))(data(2, 4))"
    ).run()
    assert "agrees with a fresh compile" in project.run(PREHEAT_CHECK=1, verbose=1).stderr


# In each, the second process differs in what a later change of the first tensor reaches.
SHARING = {
    "buffers_that_shared_memory": """
first = torch.ones(16)
model = nn.Module()
model.first, model.second = nn.Buffer(first), nn.Buffer(first.clone() if VERSION else first.view(16))
def f(x): return x * model.first + model.second
""",
    "mark_that_no_longer_guards": """
torch._inductor.config.freezing, OPTIONS = False, {"options": {"freezing": True}}
torch._dynamo.mark_static_address(first := torch.ones(16), guard=not VERSION)
def f(x): return x * first.exp()
""",
    "mark_of_another_frame": """
model = nn.Module()
model.first = first = nn.Buffer(torch.ones(16))
if not VERSION:
    with torch.no_grad(): torch.compile(lambda x: x + model.first)(data(16))
def f(x): return x * first.exp()
""",
}


@pytest.mark.table
@pytest.mark.parametrize("name", SHARING)
def test_frozen_entry_misses_where_other_tensors_would_be_frozen(project, name):
    call = "with torch.no_grad(): torch.compile(f, **OPTIONS)(data(16))"
    project.write(f"{FREEZE}OPTIONS = {{}}{SHARING[name]}{call}").run()
    assert project.run(VERSION=1, on_miss="eager").served == {"eager_fallbacks": 1}


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch.compile cannot freeze a subclass of Parameter")
def test_view_of_a_frozen_weight_of_any_class_still_shares_its_memory(project):
    project.write(f"""{FREEZE}
class Weight(nn.Parameter): pass
weight = Weight(torch.ones(4, 4))
with torch.no_grad():
    fast = torch.compile(lambda x: x + weight.t())
    fast(data(4, 4)), weight.add_(1)
    same(fast(data(4, 4)), data(4, 4) + 2)
""").run()
    assert project.run(compiler=False).served == {"direct_hits": 1}
