"""What happens when no entry fits, and --check."""

import pytest
import torch

PROGRAM = """
    def f(x): return x + 1
    def run(compile): return [compile(f)(data(n)) for n in ((4,), (5, 5, 4, 5))[VERSION]]
"""


def test_eager_serves_what_is_stored_and_traces_nothing(project):
    project.write(PROGRAM).run()
    run = project.run(VERSION=1, on_miss="eager")
    assert (run.served, run.misses, run.report["traced"]) == ({"direct_hits": 1, "eager_fallbacks": 1}, {"shape": 1}, 0)


def test_error_names_the_difference(project):
    project.write(PROGRAM).run()
    run = project.run(VERSION=1, on_miss="error", check=False)
    assert run.status == 1
    assert "CacheMiss: no stored entry fits app.f" in run.stderr and "x has size [5] (stored: [4])" in run.stderr


def test_argument_and_configure_override_the_setting(project):
    project.write("""
        import pytest
        def f(x): return x + 1
        preheat.compile(f, on_miss="eager")(data(4))
        preheat.configure(on_miss="compile")
        preheat.compile(f)(data(4))
        preheat.configure(on_miss=None)
        with pytest.raises(preheat.CacheMiss): preheat.compile(f)(data(4).double())
    """)
    assert project.run(on_miss="error").served == {"eager_fallbacks": 1, "compiles": 1}


def test_frame_that_dynamo_skips_is_no_miss(project):
    project.write("""
        def loop(x):
            for _ in range(2):
                print(end="")
                x = x + 1
            return x
        def f(x): return loop(x + 1)
        def run(compile): return compile(f)(data(4))
    """).run()
    run = project.cli("run", "app.py", compiler=False, on_miss="error")
    assert (run.served, run.misses, run.report["traced"]) == ({"direct_hits": 1}, {}, 0)


def test_named_tuple_that_is_returned_is_no_miss(project):
    project.write("""
        import collections
        Pair = collections.namedtuple("Pair", "left right")
        def run(compile): return compile(lambda x: Pair(x + 1, None))(data(4))
    """).run()
    run = project.run(compiler=False, on_miss="error")
    assert (run.served, run.misses, run.report["traced"]) == ({"direct_hits": 1}, {}, 0)


def test_skipped_frame_is_compiled_once_its_graph_break_is_mended(project):
    source = """
        def note(): <<print(end="")||pass>>
        def f(x):
            for _ in range(2):
                note()
                x = x + 1
            return x
        def run(compile): return compile(f)(data(4))
    """
    assert project.write(source).run().served == {}
    assert project.write(source, version=1).run().served == {"compiles": 1}


def test_without_a_compiler_a_miss_runs_eagerly_with_one_warning(project):
    run = project.write(PROGRAM).cli("run", "app.py", VERSION=1, compiler=False, strict=0)
    assert run.served == {"eager_fallbacks": 2}
    [warning] = run.warnings
    assert "no C++ compiler" in warning


def test_graph_with_inlined_saved_tensor_hooks_is_not_reused(project):
    project.write("""
        import contextlib
        hooks = [torch.fx.symbolic_trace(lambda t: t.to(torch.bfloat16)), torch.fx.symbolic_trace(lambda t: t.float())]
        x = data(4).requires_grad_()
        with contextlib.nullcontext() if VERSION else torch.autograd.graph.saved_tensors_hooks(*hooks):
            torch.compile(lambda x: x.sin())(x).sum().backward()
        if VERSION: same(x.grad, data(4).cos())
    """)
    assert project.run().misses == {"unsupported": 1}
    assert project.run(VERSION=1).served == {"compiles": 1}


def test_readonly_compiles_and_writes_nothing(project):
    assert project.write(PROGRAM).run(readonly=1).served == {"compiles": 1}
    assert not project.store.exists()


def test_check_agrees_and_repeats_no_side_effect(project):
    project.write("""
        def f(x, w, log):
            log.append(1)
            x.add_(1)
            return (x * w + torch.rand_like(x)).sum()
        def run(compile):
            x, w, log = data(4), data(4, seed=1).requires_grad_(), []
            out = compile(f, options={"fallback_random": True})(x, w, log)
            out.backward()
            return out, x, w.grad, log, torch.rand(1)
    """).run()
    checked = project.run(PREHEAT_CHECK=1, verbose=1)
    assert (checked.served, checked.misses) == ({"direct_hits": 1}, {})
    assert "agrees with a fresh compile" in checked.stderr


def test_check_quarantines_an_entry_that_disagrees(project):
    # No guard or fingerprint can see a change to the insides of Inductor.
    project.write("""
        from torch._inductor.codegen import cpp
        if not VERSION:
            for kind in (cpp.CppOverrides, cpp.CppVecOverrides): kind.sinh = staticmethod(kind.cosh)
        out = torch.compile(lambda x: x.sinh())(data(4))
        print("RIGHT", torch.allclose(out, data(4).sinh()))
    """)
    assert "RIGHT False" in project.run().stdout
    checked = project.run(VERSION=1, strict=0, PREHEAT_CHECK=1)
    assert "RIGHT True" in checked.stdout and checked.misses == {"quarantined": 1}
    assert "disagrees with a fresh compile: output 0 differs" in checked.warnings[0]
    rebuilt = project.run(VERSION=1)
    assert "RIGHT True" in rebuilt.stdout and (rebuilt.served, rebuilt.misses) == ({"compiles": 1}, {"quarantined": 1})
    healed = project.run(VERSION=1, compiler=False)
    assert "RIGHT True" in healed.stdout and healed.served == {"direct_hits": 1}


def test_graphs_that_torch_has_no_key_for_are_not_taken_for_each_other(project):
    project.write("""
        import random
        @torch.compiler.allow_in_graph
        def up(x): return x + 1
        @torch.compiler.allow_in_graph
        def down(x): return x - 1
        def run(compile):
            random.seed(0)
            return compile(lambda x: up(x))(data(4)), compile(lambda x: down(x))(data(4))
    """)
    assert project.run().served == {"compiles": 2}


def test_error_in_a_frame_that_runs_eagerly_for_want_of_a_compiler_leaves_no_mode_on(project):
    project.write("""
        def f(x, rows):
            with torch.no_grad(), torch.autocast("cpu"): return x.index_select(0, rows) + 1
        if not VERSION: torch.compile(lambda x: x + 1)(data(4))  # With no graph stored, nothing would be traced.
        compiled = torch.compile(f) if VERSION else f
        same(compiled(torch.eye(2), torch.tensor([1])), f(torch.eye(2), torch.tensor([1])))
        try: compiled(torch.eye(2), torch.tensor([2]))
        except IndexError: print("MODES", torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"))
    """).run()
    run = project.run(VERSION=1, compiler=False, strict=0)
    assert (run.served, run.report["traced"]) == ({"eager_fallbacks": 1}, 1) and "MODES True False" in run.stdout


@pytest.mark.skipif(torch.__version__ < "2.13", reason="Dynamo breaks the graph at hash()")
def test_machine_that_does_not_trace_says_why_a_frame_was_not_stored(project):
    source = """
        def f(x): return x + <<hash("name") % 1||1>>
        def run(compile): return compile(f)(data(4))
    """
    remote = {"remote": project.root / "remote"}
    project.write(source).run(**remote)
    elsewhere = remote | {"dir": project.root / "other", "compiler": False}
    assert project.run(on_miss="eager", **elsewhere).misses == {"unsupported": 1}
    refused = project.run(on_miss="error", check=False, **elsewhere)
    assert "it was not stored: it" in refused.stderr and "a hash()" in refused.stderr
    assert project.write(source, version=1).run(on_miss="eager", **elsewhere).misses == {"new": 1}
