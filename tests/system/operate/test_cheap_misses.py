"""A call that is left to eager: what it imports, what it repeats, how it is counted, and how it comes to hit."""

import types

import pytest
import torch

from preheat.compat import dynamo_if_loaded

COUNT_LOOKUPS = """
    import threading, time
    from preheat.runtime.serve import search
    lookups, find = [], search.find
    search.find = lambda *args: lookups.append(1) or find(*args)
    def calls(): return preheat.stats().compiled_calls, preheat.stats().eager_calls
    def publish(source, store):
        from preheat.store.directory import DirectoryStore
        source, store = (DirectoryStore(__import__("pathlib").Path(it).absolute()) for it in (source, store))
        for item in [*source.scan("blobs"), *source.scan("entries")]: store.put(item.key, source.get(item.key))
"""


@pytest.mark.parametrize("on_miss", ["eager", "error", "compile", "background"])
def test_miss_with_no_compiler_imports_no_dynamo(project, on_miss):
    project.write("""
        import contextlib
        class Net(nn.Module):
            def forward(self, x): return x + 1
        net = Net()
        net.register_forward_hook(lambda *args: None)
        for model in (net, nn.Tanh()):
            with contextlib.suppress(preheat.CacheMiss): same(torch.compile(model)(data(4)), model(data(4)))
        assert "torch._dynamo" not in sys.modules
    """)
    run = project.run(on_miss=on_miss, compiler=False, dynamo=False, strict=0)
    # The hook is a frame too, if the call gets that far.
    assert run.misses == {"new": 2 if on_miss == "error" else 3}
    assert len(run.warnings) == (on_miss in ("compile", "background"))


def test_frames_that_are_skipped_without_asking_dynamo_are_ones_that_it_skips():
    from torch._dynamo import trace_rules

    for method in (torch.nn.Module._wrapped_call_impl, torch.nn.Module._call_impl, torch.nn.Module.__getattr__):
        assert dynamo_if_loaded.never_traces(types.SimpleNamespace(f_code=method.__code__, f_locals={}))
    assert set(trace_rules.THIRDPARTY_SKIPLIST) >= dynamo_if_loaded.SKIPPED_LIBRARIES


def test_unseen_shape_with_no_compiler_is_not_traced_but_an_edit_that_keeps_the_graph_is(project):
    source = """
        def f(x):
            <<pass||unused = 1>>
            return x + 1
        def run(compile): return compile(f)(data(4 + VERSION))
    """
    project.write(source).run()
    unseen = project.run(VERSION=1, compiler=False, strict=0)
    assert (unseen.served, unseen.misses, unseen.report["traced"]) == ({"eager_fallbacks": 1}, {"shape": 1}, 0)
    assert project.write(source, version=1).run(compiler=False).served == {"graph_hits": 1}


def test_repeated_miss_makes_no_lookup_and_hides_no_entry_that_comes_to_fit(project):
    project.write(
        COUNT_LOOKUPS
        + """
    from preheat.runtime.serve.eager import repeats
    repeats._SHORTEST_LIFE = repeats._LONGEST_LIFE = 600
    SCALE, options = 2, {"shift": 1}
    def helper(x): return x.sin()
    class Net(nn.Module):
        power = 2
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList([nn.LeakyReLU(0.5), nn.LeakyReLU(0.5)])
        def forward(self, x, mode):
            for layer in self.layers: x = layer(x)
            return helper(x) ** self.power * SCALE + options["shift"] + len(mode) + self.training
    net, x, mode = Net().eval(), data(4, 4), "a"
    fast = torch.compile(net)
    changes = [
        ("mode = 'bb'", "mode = 'a'"),
        ("net.train()", "net.eval()"),
        ("net.power = 3", "del net.power"),
        ("net.layers[1].negative_slope = 0.25", "net.layers[1].negative_slope = 0.5"),
        ("SCALE = 5", "SCALE = 2"),
        ("options = type('Other', (), {'__getitem__': lambda *_: 3})()", "options = {'shift': 1}"),
        ("net.layers, old = nn.ModuleList().eval(), net.layers", "net.layers = old"),
        ("options['shift'] = 2", "options['shift'] = 1"),
        ("x = x.t()", "x = x.t()"),
        ("x.requires_grad_()", "x.requires_grad_(False)"),
        ("helper, old = torch.cos, helper", "helper = old"),
        ("torch.set_num_threads(torch.get_num_threads() + 1)", "torch.set_num_threads(torch.get_num_threads() - 1)"),
    ]
    if not VERSION: fast(x, mode)
    for change, undo in changes * VERSION:
        torch.compiler.reset()
        exec(change)
        compiled, eager = calls()
        same(fast(x, mode), net(x, mode))
        lookups.clear()
        for _ in range(3): same(fast(x, mode), net(x, mode))
        assert not lookups and calls() == (compiled, eager + 4), (change, lookups, calls())
        exec(undo)
        same(fast(x, mode), net(x, mode))
        assert calls() == (compiled + 1, eager + 4), change
    """
    ).run()
    assert project.run(VERSION=1, on_miss="eager").report["compiled_calls"] == 12


def test_repeated_miss_hides_no_loaded_variant(project):
    project.write("""
        from preheat.runtime.serve.eager import repeats
        repeats._SHORTEST_LIFE = repeats._LONGEST_LIFE = 600
        def f(x, y, steps, scales): return steps[1](steps[0](x)) * scales[0] + y * scales[1]
        fast = torch.compile(f)
        fitting = dict(x=data(4), y=data(4, seed=1), steps=[torch.sin, torch.sin], scales=[0.5, 0.5])
        changes = [{"y": fitting["x"]}, {"steps": [torch.sin, torch.cos]}, {"scales": [0.5, 0.25]}]
        for change in [{}, *changes * VERSION]:
            for given in (fitting | change, fitting | change, fitting): same(fast(**given), f(**given))
    """).run()
    run = project.run(VERSION=1, on_miss="eager")
    assert (run.report["compiled_calls"], run.report["eager_calls"]) == (6, 6)


def test_repeated_miss_does_not_reach_the_evaluator_whatever_the_parameters(project):
    project.write("""
        import pytest
        from preheat.runtime.serve.eager import repeats
        from preheat.runtime.serve.region import Region
        repeats._SHORTEST_LIFE = 600
        callbacks, callback = [], Region.__call__
        Region.__call__ = lambda *args: callbacks.append(1) or callback(*args)
        def closed(shift, scale):
            def f(x, /, y=2, *rest, z=3, **more):
                inner = lambda: x * scale + shift + y
                return inner() + z + len(rest) + len(more)
            return f
        for model in (closed(1, 2), nn.Tanh(), nn.Tanh().forward):
            fast = torch.compile(model)
            in_full = [((5, 6), {"z": 1, "other": [data(2)]})] if type(model) is type(closed) else []
            for args, kwargs in [((), {}), *in_full]:
                fast(data(4), *args, **kwargs)
                callbacks.clear()
                same(fast(data(4), *args, **kwargs), model(data(4), *args, **kwargs))
                assert not callbacks
            with pytest.raises(TypeError, match="missing 1 required"): fast()
    """)
    assert project.run(on_miss="eager").report["eager_calls"] == 8


def test_odd_argument_after_a_remembered_miss_is_still_answered(project):
    project.write("""
        class Unhashable(type): __hash__ = None
        class Shy(tuple):
            def __iter__(self): raise RuntimeError
        fast = torch.compile(lambda x, other: x + 1)
        for other in (None, nn.UninitializedParameter(), Unhashable("Odd", (), {})(), Shy()) * 2:
            same(fast(data(4), other), data(4) + 1)
    """).run(on_miss="eager", strict=0)


@pytest.mark.parametrize("check", ["if x.shape[0] != 4: raise AssertionError", "assert x.shape[0] == 4"])
def test_request_that_the_program_refuses_keeps_no_other_from_being_compiled(project, check):
    project.write(f"""
        import pytest
        def f(x):
            {check}
            return x + 1
        fast = torch.compile(f, dynamic=False)
        for _ in range(3 * (not VERSION)):
            with pytest.raises(AssertionError): fast(data(3))
        same(fast(data(4)), data(4) + 1)
    """)
    first = project.run()
    # Dynamo 2.11 raises a failed assertion from the trace itself, and so traces each such call.
    traces = 4 if check.startswith("assert") and torch.__version__ < "2.12" else 2
    assert (first.served, first.report["traced"]) == ({"compiles": 1}, traces)
    assert project.run(VERSION=1, compiler=False).served == {"direct_hits": 1}


def test_each_distinct_call_that_returns_is_sent_to_the_builder_even_with_no_local_folder(project):
    project.write("""
        import pytest
        def f(x, flag, number): return x.view(2, -1)
        fast = torch.compile(f)
        with pytest.raises(RuntimeError): fast(data(5), True, 1)
        for _ in range(2):
            fast(data(4), True, 1)
            with torch.no_grad(): fast(data(4), True, 1)
            fast(data(6), False, 1)
    """).run(on_miss="eager", remote=project.root / "remote", dir=project.folder / "app.py" / "store")
    assert len(list((project.root / "remote").glob("v1/missed/*/*"))) == 3


def test_outermost_calls_are_counted_once_however_they_are_left_to_eager(project):
    project.write(
        COUNT_LOOKUPS
        + """
    inner = preheat.compile(lambda x: x + 1, on_miss="eager")
    hidden = torch.compiler.disable(lambda x: inner(x))
    outer = torch.compile(lambda x, deep: hidden(x) if deep else x)
    outer(data(4), False)
    assert calls() == (1, 0)
    threads = [threading.Thread(target=lambda: [outer(data(4), True) for _ in range(50)]) for _ in range(4)]
    outer(data(4), True)
    for step in ("start", "join"): [getattr(it, step)() for it in threads]
    assert calls() == (1, 201)
    torch._dynamo.config.recompile_limit = 1
    limited = torch.compile(lambda x, word: x + len(word))
    for word in ("a", "bb", "ccc", "bb", "a"): same(limited(data(4), word), data(4) + len(word))
    assert calls() == (3, 204), calls()
    """
    ).run()


def test_graph_that_runs_eagerly_after_a_trace_is_counted_and_gives_way_to_a_new_entry(project):
    project.write(
        COUNT_LOOKUPS
        + """
    torch.compile(lambda x: x + 1)(data(4))
    fast = torch.compile(lambda x: x * 3)
    if VERSION: fast(data(4))
    if VERSION == 2:
        same(fast(data(4)), data(4) * 3)
        assert calls() == (1, 2)
        publish("../full", os.environ["PREHEAT_DIR"])
        give_up = time.monotonic() + 60
        while calls()[0] == 1 and time.monotonic() < give_up: same(fast(data(4)), data(4) * 3)
    """
    ).run()
    project.run(VERSION=1, dir=project.root / "full")
    run = project.run(VERSION=2, compiler=False, strict=0)
    assert run.served == {"direct_hits": 2, "eager_fallbacks": 1} and run.report["traced"] == 1


def test_once_a_frame_is_followed_no_call_asks_the_remote_store(project, empty_remote):
    remote = empty_remote("folder")
    project.write(
        COUNT_LOOKUPS
        + """
    from preheat.store.remote import Remote
    def f(x):
        x = x + 1
        if len(x) == 5: print(end="")
        return x + 0
    fast = torch.compile(f, dynamic=False)
    fast(data(4 + VERSION % 2))
    if VERSION == 2:
        [state] = preheat.runtime.regions._Regions.get().all[0][1].frame_states()
        while not state._followed: time.sleep(0.05)
        askers, request = set(), Remote.request
        Remote.request = lambda *args, **kwargs: askers.add(threading.current_thread()) or request(*args, **kwargs)
        fast(data(5))
        publish("../later", os.environ["PREHEAT_REMOTE"])
        give_up = time.monotonic() + 60
        while calls()[0] == 1 and time.monotonic() < give_up: same(fast(data(5)), data(5) + 1)
        assert askers and threading.current_thread() not in askers
    """
    ).run(**remote)
    project.run(VERSION=1, PREHEAT_REMOTE=project.root / "later", dir=project.root / "other")
    run = project.run(VERSION=2, on_miss="eager", compiler=False, dir=project.root / "empty", **remote)
    assert run.served == {"direct_hits": 3, "eager_fallbacks": 2} and run.report["remote_hits"] == 3
    assert len(list((project.root / "remote").glob("v1/missed/*/*"))) == 1


def test_program_that_leaves_the_calls_to_its_forks_is_not_warned_of_that(project):
    project.write("""
        fast = preheat.compile(nn.Tanh())
        if VERSION and (child := os.fork()): os.waitpid(child, 0)
    """)
    runs = [project.cli("run", "app.py", VERSION=version, strict=0) for version in (0, 1)]
    assert ["never called" in run.stderr for run in runs] == [True, False]
