"""preheat.compile stands in for torch.compile."""

import pytest
import torch

FORMS = """
    import functools, inspect
    @preheat.compile
    def bare(x):
        "Adds one."
        return x + 1
    newer = {"name": "named", "recompile_limit": 4} if torch.__version__ >= "2.12" else {}
    @preheat.compile(fullgraph=True, dynamic=False, mode="default", **newer)
    def with_arguments(x): return x + 1
    class Shift:
        @torch.compile()
        def method(self, x): return x + 1
        @staticmethod
        @torch.compile
        def static(x): return x + 1
        def plain(self, x): return x + 1
        def __call__(self, x): return x + 1
    @torch.compile
    class Layer(nn.Module):
        def forward(self, x): return x + 1
    x = data(4)
    others = (Shift().plain, Shift(), functools.partial(torch.add, other=1))
    for compiled in (bare, with_arguments, Shift().method, Shift.static, Layer(), *map(torch.compile, others)):
        same(compiled(x), x + 1)
    same(torch.compile(torch.neg)(x), -x)
    assert (bare.__name__, bare.__doc__, list(inspect.signature(bare).parameters)) == ("bare", "Adds one.", ["x"])
"""

MODULES = """
    import copy, pickle
    model = nn.Sequential(nn.Linear(4, 4)).eval()
    model.note = "kept"
    fast = torch.compile(model)
    assert fast._orig_mod is model and fast.note == "kept" and len(fast) == 1 and not fast.training
    assert list(fast.state_dict()) == ["_orig_mod.0.weight", "_orig_mod.0.bias"]
    fast.note = "changed"
    assert model.note == "changed" and fast.train().training and model.training and "note" in dir(fast)
    with torch.no_grad():
        x = data(2, 4)
        for twin in (fast, copy.deepcopy(fast), pickle.loads(pickle.dumps(fast)), torch.compile(fast)):
            same(twin(x), model(x))
        assert copy.deepcopy(fast)._orig_mod is not model
    assert type(fast).__name__ == fast.__class__.__name__ == "OptimizedModule"
    from torch._dynamo import OptimizedModule
    assert isinstance(fast, OptimizedModule)
"""


def test_every_form_is_compiled_and_then_replayed(project):
    assert project.write(FORMS).run().served.keys() <= {"compiles", "graph_hits"}
    warm = project.cli("run", "app.py", compiler=False)
    assert (warm.served, warm.misses) == ({"direct_hits": 9}, {})


def test_compiled_module_behaves_as_torch_s_with_and_without_dynamo_imported(project):
    assert project.write(MODULES).run().served == {"compiles": 1}
    assert project.cli("run", "app.py", compiler=False).served == {"direct_hits": 1}


def test_reset_forgets_replayed_variants(project):
    project.write("""
        f = torch.compile(lambda x: x + 1)
        for _ in range(1 + VERSION):
            f(data(4)), f(data(4))
            torch.compiler.reset()
    """).run()
    assert project.cli("run", "app.py", compiler=False, VERSION=1).served == {"direct_hits": 2}


def test_bad_arguments_and_the_user_s_exceptions_are_torch_s(project):
    project.write("""
        import pytest
        def f(x): return x + 1
        with pytest.raises(TypeError, match="nonsense"): preheat.compile(f, nonsense=1)
        with pytest.raises(RuntimeError, match="mode"): preheat.compile(f, mode="fastest")
        with pytest.raises(RuntimeError, match="Unexpected optimization option"): preheat.compile(f, options={"no": 1})
        with pytest.raises(RuntimeError, match="Either mode or options"): preheat.compile(f, mode="default", options={})
        with pytest.raises(preheat.SettingsError, match="on_miss"): preheat.compile(f, on_miss="maybe")
        def breaks(x): print(x); return x + 1
        with pytest.raises(torch._dynamo.exc.Unsupported): preheat.compile(breaks, fullgraph=True)(data(4))
        def raises(x):
            if (x + 1).sum() != 0: raise KeyError("mine")
        with pytest.raises(KeyError, match="mine") as caught: preheat.compile(raises)(data(4))
        assert str(caught.traceback[-1].path).endswith("app.py") and "KeyError" in str(caught.traceback[-1].statement)
    """).run()
    assert project.run(compiler=False).served == {"direct_hits": 1}


def test_index_out_of_range_is_still_an_error_when_replayed(project):
    project.write("""
        import pytest
        f = torch.compile(lambda x, i: x[i])
        f(data(4), torch.tensor([1]))
        with pytest.raises(RuntimeError, match="index out of bounds"): f(data(4), torch.tensor([9]))
    """).run()
    assert project.run(compiler=False).served == {"direct_hits": 1}


@pytest.mark.parametrize(
    ("setup", "arguments", "reason"),
    [
        ("", "backend='eager'", "its back end is eager"),
        ("import time\ndef timed(graph): time.time()", "options={'post_grad_custom_post_pass': timed}", "module time"),
        pytest.param(
            *("f = lambda x: x + 1 + hash('name') % 1", "", "the value of an id() or a hash()"),
            marks=pytest.mark.skipif(torch.__version__ < "2.13", reason="Dynamo breaks the graph at hash()"),
        ),
        (
            "draw = torch.compiler.assume_constant_result(lambda n=iter(range(99)): next(n))\n"
            "f = lambda x: x + 1 + 0 * draw()",
            "",
            "gives another result each time",
        ),
        pytest.param(
            *("", "isolate_recompiles=True", "isolate_recompiles"),
            marks=pytest.mark.skipif(torch.__version__ < "2.13", reason="torch.compile has no such argument"),
        ),
        (
            "torch.set_grad_enabled(False)",
            "options={'freezing': True, 'freezing_discard_parameters': True}",
            "freezing_discard_parameters removes the weights",
        ),
        ("f = lambda x, shift=torch.compiler.allow_in_graph(lambda x: x + len(sys.argv)): shift(x)", "", "module sys"),
    ],
)
def test_what_cannot_be_stored_is_compiled_with_the_reason(project, setup, arguments, reason):
    project.write(f"def f(x): return x + 1\n{setup}\nsame(torch.compile(f, {arguments})(data(4)), data(4) + 1)")
    for _ in range(2):
        run = project.run()
        assert (run.misses, run.report["direct_hits"], run.report["traced"]) == ({"unsupported": 1}, 0, 1)
    assert reason in project.why()


@pytest.mark.parametrize("variables", [{"disable": 1}, {"TORCH_COMPILE_DISABLE": 1}])
def test_switched_off_it_touches_no_store(project, variables):
    run = project.write("def run(compile): return compile(lambda x: x + 1)(data(4))").run(**variables)
    assert run.served == {} and not project.store.exists()


# On an untested version install() does not watch Inductor. These tests change the version after it has run.
UNWATCHED = "from preheat.host import unserved; (unwatched := unserved.accounted_for()).__enter__()"


def test_untested_torch_is_plain_torch_compile_and_says_so_once(project):
    project.write(f"""
        {UNWATCHED}
        torch.__version__ = type(torch.__version__)("3.0.0")
        def run(compile): return compile(lambda x: x + 1)(data(4)), compile(lambda x: x + 2)(data(4))
    """)
    run = project.run(strict=0)
    assert (run.served, run.report["traced"], len(run.warnings)) == ({}, 2, 1)
    assert "3.0.0" in run.warnings[0] and not project.store.exists()


def test_untested_python_is_plain_torch_compile_and_says_so_once(project):
    project.write(f"""
        {UNWATCHED}
        from preheat.compat import version
        version.TESTED_PYTHONS = ((3, 8), (3, 9))
        def run(compile): return compile(lambda x: x + 1)(data(4)), compile(lambda x: x + 2)(data(4))
    """)
    run = project.run(strict=0)
    assert (run.served, run.report["traced"], len(run.warnings)) == ({}, 2, 1)
    assert "is untested (use 3.8 to 3.9)" in run.warnings[0] and not project.store.exists()


def test_stances_apply_to_replayed_code(project):
    project.write("""
        import pytest
        f = torch.compile(lambda x: x + (1 if torch.compiler.is_compiling() else 2))
        if VERSION:
            with torch.compiler.set_stance("fail_on_recompile"):
                same(f(data(4)), data(4) + 1)
                with pytest.raises(RuntimeError, match="fail_on_recompile"): f(data(5))
            with torch.compiler.set_stance("force_eager"): same(f(data(4)), data(4) + 2)
            with torch.compiler.set_stance("eager_on_recompile"): same(f(data(5)), data(5) + 2)
        same(f(data(4)), data(4) + 1)
    """).run()
    assert project.run(VERSION=1).served == {"direct_hits": 1, "eager_fallbacks": 1}


@pytest.mark.skipif(torch.__version__ < "2.12", reason="torch.compile has no such argument")
def test_replayed_variants_count_towards_the_recompile_limit(project):
    project.write("""
        def run(compile):
            f = compile(lambda x: x + 1, dynamic=False, recompile_limit=2)
            return [f(data(n)) for n in (4, 5, 6)]
    """)
    assert project.run().served == {"compiles": 2}
    assert project.run().served == {"direct_hits": 2}


def test_replayed_entry_checks_every_later_call(project):
    project.write("""
        class Model(nn.Module):
            step = 1
            def forward(self, x): return x + self.step if x.shape[0] < 10 else x
        def run(compile):
            model, results = Model(), []
            fast = compile(model, dynamic=True)
            changes = [
                lambda: data(4),
                lambda: data(12),
                lambda: data(4).double(),
                lambda: data(4, 2)[:, 0],
                lambda: data(4).requires_grad_(),
                lambda: setattr(model, "step", 2.5) or data(4),
                lambda: setattr(Model, "forward", lambda self, x: x - 1) or data(4),
            ]
            original = Model.forward
            results = [fast(change()) for change in changes[: 1 + 6 * VERSION]]
            Model.forward = original
            return results
    """).run()
    run = project.run(VERSION=1, compiler=False, on_miss="eager")
    # The call with the new step is of the same kind as the strided one, so it is not counted as another variant.
    assert run.served == {"direct_hits": 1, "eager_fallbacks": 5} and run.report["eager_calls"] == 6


def test_replayed_entry_checks_each_layer_at_every_later_call(project):
    project.write("""
        def edit(layer, kind):
            match kind:
                case 0: layer[0].register_forward_hook(lambda module, args, out: out + 1)
                case 1: layer.register_forward_pre_hook(lambda module, args: args[0] * 2)
                case 2: layer[0].forward = torch.tanh
                case 3: layer[0].weight.data = layer[0].weight.data.t()
                case 4: layer[0].bias = None
                case 5: layer[1].negative_slope = 0.5
                case 6: layer[1].__class__ = nn.ReLU
                case 7: layer.append(nn.Tanh())
        def build(): return nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.LeakyReLU(float("0.1"))) for _ in "abc"))
        fast, x = torch.compile(lambda model, x: model(x)), data(2, 4)
        same(fast(model := build(), x), model(x))
        for kind in range(8 * VERSION):
            for place in range(3):
                same(fast(model := build(), x), model(x))
                edit(model[place], kind)
                same(fast(model, x), model(x))
    """).run()
    run = project.run(VERSION=1, compiler=False, on_miss="eager")
    assert (run.report["compiled_calls"], run.report["eager_calls"]) == (25, 24)


@pytest.mark.parametrize(("is_static", "eager_calls"), [(True, 0), (False, 1)])
def test_mark_on_a_parameter_counts_where_a_trace_would_read_it(project, is_static, eager_calls):
    project.write(f"""
        torch._dynamo.config.force_parameter_static_shapes = {is_static}
        fast, weight = torch.compile(lambda weight: weight * 2), nn.Parameter(data(4))
        same(fast(weight), weight * 2)
        if VERSION:
            torch._dynamo.mark_dynamic(weight, 0)
            same(fast(weight), weight * 2)
    """).run()
    run = project.run(VERSION=1, compiler=False, on_miss="eager")
    assert (run.served["direct_hits"], run.report["eager_calls"]) == (1, eager_calls)


def test_replayed_entry_keeps_no_model_alive(project):
    project.write("""
        import gc, weakref
        model = nn.Linear(4, 4)
        torch.compile(model)(data(2, 4))
        alive = weakref.ref(model.weight)
        del model
        gc.collect()
        assert not VERSION or alive() is None
    """).run()
    assert project.run(VERSION=1).served == {"direct_hits": 1}


def test_compiled_but_never_called_is_said(project):
    project.write("""
        class Model(nn.Linear):
            def predict(self, x): return self(x)
        torch.compile(Model(4, 4)).predict(data(4))
    """)
    [warning] = project.cli("run", "app.py", strict=0).warnings
    assert "Model was compiled but never called" in warning


def test_what_runs_only_inside_another_compiled_function_is_not_said_to_be_uncalled(project):
    project.write("""
        layer, idle = torch.compile(nn.Linear(4, 4)), torch.compile(nn.Tanh())
        @torch.compile
        def double(x): return x * 2
        @torch.compile
        def f(x): return layer(double(x)) + 1
        with torch.no_grad(): f(data(4))
    """)
    for served in ("compiles", "direct_hits"):
        run = project.cli("run", "app.py", strict=0)
        assert run.served == {served: 1}
        assert [warning.partition(".")[0] for warning in run.warnings] == ["Tanh was compiled but never called"]


AROUND_PREHEAT = {
    "dynamo": ("torch._dynamo.optimize('inductor')(f)(data(4))", "f was compiled", "did not come through preheat"),
    "inductor": (
        "torch._inductor.compile(torch.fx.symbolic_trace(lambda x: (f(x),)), [data(4)])",
        "<module> was compiled",
        "did not come through preheat",
    ),
    "announced": (
        "torch.compile(f, options={'guard_filter_fn': lambda guards: [True] * len(guards)})(data(4))",
        "f was left to torch.compile",
        "guard_filter_fn",
    ),
}


@pytest.mark.parametrize("route", AROUND_PREHEAT)
def test_compile_that_goes_around_preheat_is_one_miss_with_a_reason(project, route):
    call, *said = AROUND_PREHEAT[route]
    run = project.write(f"def f(x): return x + 1\n{call}").run()
    assert (run.served, run.misses) == ({"compiles": 1}, {"unsupported": 1})
    assert all(text in project.why() for text in said), project.why()
