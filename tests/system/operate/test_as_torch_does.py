"""What torch.compile does beside compiling: its variables, logs, errors, pickles and attributes."""

import inspect
import json
import subprocess
import sys

import pytest
import torch

from preheat.runtime import api

ADD_ONE = "def run(compile): return compile(lambda x: x + 1)(data(4))"


def test_every_argument_of_torch_compile_is_known():
    parameters = inspect.signature(torch.compile).parameters
    defaults = {name: it.default for name, it in parameters.items() if name not in ("model", "backend")}
    assert defaults.items() <= (api._HANDLED | api._INERT).items()


def test_what_is_compiled_has_every_attribute_that_torch_s_has(project):
    project.write("""
        from preheat.compat.stock import stock_compile
        def f(x): return x
        layer = nn.Linear(1, 1)
        # The first of these is made before Dynamo is imported, and so is of preheat's own class.
        pairs = [(torch.compile(it), stock_compile()(it)) for it in (layer, layer, f)]
        pairs.append((pairs[0][0].forward, pairs[0][1].forward))
        lacking = {name for ours, theirs in pairs for name in vars(theirs) if not hasattr(ours, name)}
        # torch copies the module's own attributes onto the forward function.
        print("LACKING", sorted(lacking - vars(layer).keys()))
    """)
    assert project.run(dynamo=False).stdout.splitlines()[0] == "LACKING []"


@pytest.mark.skipif(torch.__version__ < "2.14", reason="it fails under earlier versions' own torch.compile too")
def test_compiled_function_inside_allow_in_graph_is_traced_through(project):
    project.write("""
        def run(compile):
            inner = compile(lambda x: x.sin())
            opaque = torch.compiler.allow_in_graph(lambda x: inner(x) + 1)
            return compile(lambda x: opaque(x) * 2)(data(4))
    """)
    assert project.run().served == {"compiles": 1}


@pytest.mark.skipif(torch.__version__ < "2.14", reason="there is no @dynamic_spec")
def test_dynamic_spec_is_honoured(project):
    project.write("""
        from torch.fx.experimental.dynamic_spec import ShapeVar, TensorSpec, dynamic_spec
        @dynamic_spec({"x": TensorSpec([ShapeVar("size")])})
        def f(x): return x + 1
        def run(compile): return [compile(f)(data(size)) for size in (4, 5, 1, 0)]
    """)
    run = project.run()
    assert run.report["traced"] == 1 and "@dynamic_spec" in project.why()


@pytest.mark.skipif(torch.__version__ < "2.13", reason="earlier versions do not raise")
def test_fullgraph_raises_where_nothing_was_compiled_but_not_for_a_miss(project):
    project.write("""
        import contextlib, pytest
        from preheat.compat.stock import stock_compile
        from torch.utils._python_dispatch import TorchDispatchMode
        class Watch(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, args=(), kwargs=None): return function(*args, **kwargs or {})
        def plain(x): return x + 1
        def skipped(x): return x + 1
        torch._dynamo.eval_frame.skip_code(skipped.__code__)
        for compile in (torch.compile, stock_compile()):
            cases = [(plain, Watch()), (lambda x: x + 1, torch._dynamo.config.patch(disable=True))]
            for function, context in [*cases, (skipped, contextlib.nullcontext())]:
                compiled = compile(function, fullgraph=True)
                with context, pytest.raises(RuntimeError, match="found no compiled frames"): compiled(data(4))
        same(preheat.compile(lambda x: x + 1, fullgraph=True, on_miss="eager")(data(4)), data(4) + 1)
        class Net(nn.Module):
            def forward(self, x): return x
        fast = torch.compile(net := Net(), fullgraph=True)
        net.forward = lambda x: Net.forward(net, x)
        same(fast(data(4)), data(4))
    """).run()


@pytest.mark.parametrize("dynamo", [False, True])
def test_pickled_module_loads_where_preheat_is_absent_and_keeps_its_arguments(project, dynamo):
    project.write("""
        import copy, pickle
        fast = torch.compile(nn.Linear(4, 4), dynamic=True)
        torch.save(fast, "model.pt")
        for twin in (torch.load("model.pt", weights_only=False), copy.copy(fast), copy.deepcopy(fast)):
            assert twin.dynamo_ctx.region is fast.dynamo_ctx.region
        chosen = preheat.compile(nn.Identity(), on_miss="eager")
        chosen.register_forward_hook(slice)
        for twin in (pickle.loads(pickle.dumps(chosen)), copy.deepcopy(chosen)):
            assert twin.dynamo_ctx.region is chosen.dynamo_ctx.region and type(twin(data(4))) is slice
    """).run(dynamo=dynamo)
    load = """if True:
        import sys, types, torch
        sys.meta_path.insert(0, types.SimpleNamespace(find_spec=lambda name, *_: 1 / 0 if name == "preheat" else None))
        torch.compile = lambda **arguments: lambda module: (type(module).__name__, arguments)
        print(torch.load("model.pt", weights_only=False))
    """
    loaded = subprocess.run([sys.executable, "-c", load], cwd=project.folder, capture_output=True, text=True)
    assert loaded.stdout == "('Linear', {'dynamic': True})\n", loaded.stderr


@pytest.mark.parametrize(("variable", "value"), [("TORCH_COMPILER_COLLECTIVES", 1), ("TORCH_BISECT_BACKEND", "eager")])
def test_variable_that_needs_torch_s_own_compile_is_seen_before_dynamo_is_imported(project, variable, value):
    project.write("""
        from preheat.runtime import api
        assert "torch._dynamo" not in sys.modules and api._left_to_torch(nn.Tanh(), {})
    """).run(dynamo=False, **{variable: value})


def test_hit_shows_in_torch_s_logs_and_trace_and_ignores_torch_s_redis(project):
    project.write(f"torch._logging._internal.LOG_TRACE_HANDLER = None; torch._logging._init_logs()\n{ADD_ONE}")
    assert "preheat:" not in project.run(TORCH_TRACE=project.root / "trace").stderr
    variables = {
        "TORCH_LOGS": "recompiles",
        "TORCH_TRACE": project.root / "trace",
        "TORCHINDUCTOR_REDIS_HOST": "unused",
    }
    warm = project.run(compiler=False, dynamo=False, **variables)
    assert warm.served == {"direct_hits": 1} and "preheat: app.run.<locals>.<lambda> was loaded" in warm.stderr
    lines = (line for file in (project.root / "trace").iterdir() for line in file.read_text().splitlines())
    records = [json.loads(line.partition("] ")[2]) for line in lines if '] {"artifact"' in line]
    names = {it["artifact"]["name"].removeprefix("preheat_") for it in records}
    assert names >= {"compile", "direct_hit", "profile_read", "profile_write"}


def test_program_s_own_artifacts_are_saved_before_dynamo_is_imported(project):
    project.write("""
        from torch.compiler._cache import CacheArtifact, CacheArtifactFactory, CacheArtifactManager
        @CacheArtifactFactory.register
        class Note(CacheArtifact):
            @staticmethod
            def type(): return "note"
            def populate_cache(self): pass
        CacheArtifactManager.record_artifact("note", "key", b"the content")
        assert "torch._dynamo" not in sys.modules
        data, info = torch.compiler.save_cache_artifacts()
        assert b"the content" in data and info.artifacts["note"] == ["key"]
    """).run(dynamo=False)


def test_compile_that_torch_starts_for_the_program_is_stored_and_misses_when_its_mask_changes(project):
    project.write("""
        from torch.nn.attention.flex_attention import create_block_mask
        def window(batch, head, query, key): return query >= key + 4 * VERSION
        masks = [create_block_mask(window, 1, 1, 8, 8, device="cpu", BLOCK_SIZE=4, _compile=it) for it in (True, False)]
        same(*(it.to_dense() for it in masks))
    """)
    assert project.run().served == {"compiles": 1}
    assert project.run(compiler=False).served == {"direct_hits": 1}
    changed = project.run(VERSION=1, compiler=False, on_miss="eager")
    assert changed.served == {"eager_fallbacks": 1} and "VERSION" in project.why()
