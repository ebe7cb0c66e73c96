"""No lookup waits for another thread's compile, lease or request to a remote store.

Nothing here is timed. One thread is held at the point in question until the others have answered.
"""

import pytest
import torch

HOLDING = """
    import threading
    from concurrent.futures import ThreadPoolExecutor
    inside, release = threading.Event(), threading.Event()
    def hold():
        inside.set()
        assert release.wait(300), "the other thread was kept waiting"
    def holding(function):
        def held(*args, **kwargs):
            if threading.current_thread() is not threading.main_thread() and not inside.is_set(): hold()
            return function(*args, **kwargs)
        return held
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 4)
        def forward(self, x): return self.layer(x).sin()
    def new(x): return x.cos() * 2
    def absent(x): return x.tanh()
    torch.set_grad_enabled(False)
    model, x, pool = Model(), data(2, 4), ThreadPoolExecutor(1)
"""

PLACES = {
    "tracing": "from torch._dynamo.symbolic_convert import InstructionTranslatorBase as owner; name = 'step'",
    "compiling": "from torch._inductor.graph import GraphLowering as owner; name = 'run'",
    "waiting for a lease": "from preheat.store.leases.lease import Lease as owner; name = '_contend'",
    "asking the remote store": "from preheat.store.remote import Remote as owner; name = 'read'",
}


@pytest.mark.parametrize("place", PLACES)
def test_first_hit_and_misses_are_answered_while_another_thread_is(project, place):
    if torch.__version__ < "2.12" and place in ("tracing", "compiling"):
        pytest.skip("torch 2.11 shows every thread the settings that a compile changes, so the lookup is doubtful")
    project.write(f"""{HOLDING}
    if VERSION:
        {PLACES[place]}
        setattr(owner, name, holding(getattr(owner, name)))
        other = pool.submit(torch.compile(new), x)
        assert inside.wait(300)
    same(torch.compile(model)(x), model(x))
    if VERSION:
        same(preheat.compile(absent, on_miss="eager")(x), absent(x))
        try: preheat.compile(absent, on_miss="error")(x)
        except preheat.CacheMiss: release.set()
        assert (preheat.stats().direct_hits, preheat.stats().compiles) == (1, 0)
        same(other.result(), new(x))
    """).run()
    run = project.run(VERSION=1, remote=project.root / "remote", timeout=600)
    assert run.served == {"direct_hits": 1, "eager_fallbacks": 1, "compiles": 1}


@pytest.mark.parametrize("on_miss", ["compile", "error"])
def test_entry_that_fails_only_for_another_thread_s_patches_is_still_hit(project, on_miss):
    """As FX does while it traces, the other thread's compile replaces a method of every module for a while."""
    project.write(f"""{HOLDING}
    fast = preheat.compile(model, on_miss={on_miss!r} if VERSION else None)
    if VERSION:
        from torch._inductor.graph import GraphLowering
        from preheat.runtime.serve import answers, search
        run, find, call = GraphLowering.run, search.find, nn.Module.__call__
        def patching(*args):
            nn.Module.__call__ = lambda *args: call(*args)
            hold()
            nn.Module.__call__ = call
            return run(*args)
        def finding(*args):
            found = find(*args)
            if inside.is_set() and not release.is_set() and isinstance(found, answers.Miss):
                assert found.is_doubtful
                release.set()
            return found
        GraphLowering.run, search.find = patching, finding
        other = pool.submit(torch.compile(new), x)
        assert inside.wait(300)
    same(fast(x), model(x))
    if VERSION: same(other.result(), new(x))
    """).run()
    run = project.run(VERSION=1)
    assert (run.served, run.misses) == ({"direct_hits": 1, "compiles": 1}, {"new": 1})


def test_threads_that_start_together_all_hit_from_a_remote_store(project):
    project.write("""
        import threading
        from concurrent.futures import ThreadPoolExecutor
        def scaling(factor):
            def f(x):
                x = x + factor
                torch._dynamo.graph_break()
                return x + factor
            return f
        functions, together = [torch.compile(scaling(factor), dynamic=False) for factor in (1, 2)], threading.Barrier(8)
        def call(index):
            if VERSION: together.wait()
            same(functions[index % 2](data(4)), data(4) + 2 * (1 + index % 2))
        sys.setswitchinterval(1e-5)
        with ThreadPoolExecutor(8 if VERSION else 1) as pool: list(pool.map(call, range(8)))
    """)
    shared = {"remote": project.root / "remote", "timeout": 600}
    project.run(**shared)
    for machine in range(5):
        run = project.run(VERSION=1, dir=project.root / str(machine), compiler=False, on_miss="error", **shared)
        assert (run.served, run.misses) == ({"direct_hits": 4}, {})


# What the traced code adds to its input, and a change that makes that another number.
CHANGES = {
    "list": ("len(steps)", "steps.append(1)"),
    "dict": ("sum(table.values())", "table.update(second=1)"),
    "attribute": ("getattr(settings, 'step', 1)", "setattr(settings, 'step', 2)"),
    "hook": ("layer(1)", "layer.register_forward_hook(lambda layer, inputs, output: output + 1)"),
    "tensor": ("(1 + weight.requires_grad)", "weight.requires_grad_()"),
}


@pytest.mark.parametrize("kind", CHANGES)
def test_object_that_another_thread_changes_during_the_compile_is_not_stored(project, kind):
    step, change = CHANGES[kind]
    project.write(f"""{HOLDING}
    class Settings: pass
    steps, table, settings, layer, weight = [1], dict(first=1), Settings(), nn.Identity(), data(1)
    def f(x): return x + {step}
    if VERSION:
        {change}
        same(torch.compile(f)(x), x + 2)
    else:
        {PLACES["compiling"]}
        setattr(owner, name, holding(getattr(owner, name)))
        other = pool.submit(torch.compile(f), x)
        assert inside.wait(300)
        {change}
        release.set()
        other.result()
    """).run()
    assert "changed while the frame was compiled" in project.why()
    assert "direct_hits" not in project.run(VERSION=1).served


def test_child_that_is_forked_during_a_compile_runs_its_misses_eagerly_and_takes_no_lease(project):
    project.write(f"""{HOLDING}
    import signal
    from preheat.store.leases.lease import Lease
    {PLACES["compiling"]}
    setattr(owner, name, holding(getattr(owner, name)))
    other = pool.submit(torch.compile(new), x)
    assert inside.wait(300)
    if (child := os.fork()) == 0:
        signal.alarm(60)
        Lease.__enter__ = None
        same(torch.compile(absent)(x), absent(x))
        os._exit(preheat.stats().eager_calls)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1
    release.set()
    same(other.result(), new(x))
    """)
    [warning] = project.run(strict=0).warnings
    assert "forked while another thread compiled" in warning


def test_dynamo_is_not_set_up_for_other_arguments_during_a_compile(project):
    """That patches Inductor's settings for a moment, and torch 2.11 shows those to the compile."""
    run = project.write(f"""{HOLDING}
    from preheat.compat import dynamo
    from preheat.runtime.serve.turn import Turn
    {PLACES["compiling"]}
    setattr(owner, name, holding(getattr(owner, name)))
    other = pool.submit(torch.compile(new), x)
    assert inside.wait(300)
    taken, optimize, set_up_after = Turn.taken, dynamo.optimize, []
    def taking(*args):
        release.set()
        return taken(*args)
    def optimizing(*args):
        set_up_after.append(preheat.stats().compiles)
        return optimize(*args)
    Turn.taken, dynamo.optimize = taking, optimizing
    same(torch.compile(absent, options=dict(epilogue_fusion=False))(x), absent(x))
    same(other.result(), new(x))
    assert set_up_after == [1]
    """).run()
    assert run.served == {"compiles": 2}


@pytest.mark.skipif(torch.__version__ >= "2.13", reason="preheat adds no setting to this Inductor")
def test_thread_that_goes_through_inductor_s_settings_outlasts_the_first_compile(project):
    run = project.write(f"""{HOLDING}
    from torch._inductor import config
    names, count = iter(config._config), len(config._config)
    same(pool.submit(torch.compile(new), x).result(), new(x))
    assert len(list(names)) == count == len(config._config) - 1
    """).run()
    assert run.served == {"compiles": 1}


def test_threads_that_load_a_graph_break_together_resume_in_one_function(project):
    project.write(f"""{HOLDING}
    def broken(x):
        x = x + 1
        torch._dynamo.graph_break()
        return x * 2
    fast = torch.compile(broken)
    if VERSION:
        from preheat.replay import bytecode
        bytecode.Resumed = holding(bytecode.Resumed)
        other = pool.submit(torch.no_grad()(fast), x)
        assert inside.wait(300)
    same(fast(x), (x + 1) * 2)
    if VERSION:
        release.set()
        same(other.result(), (x + 1) * 2)
    """).run()
    assert project.run(VERSION=1, on_miss="error").served == {"direct_hits": 2}
