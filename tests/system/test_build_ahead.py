"""``preheat build`` and ``preheat.warm_up``."""

SERVICE = """
    import random
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(50, 4)
        def forward(self, ids, mask):
            hidden = self.table(ids) * mask[..., None]
            return hidden if ids.size(1) < 100 else hidden + 1
    net = Net()
    fast, rng = torch.compile(net), random.Random(VERSION)
    def request():
        ids = torch.randint(50, (rng.choice([1, 1, 1, 2, 4, 8, 16]), min(512, 2 + int(rng.lognormvariate(3, 1)))))
        return {"ids": ids, "mask": torch.ones_like(ids)}
    with torch.no_grad():
        for _ in range(int(sys.argv[1])):
            given = request()
            same(fast(**given), net(**given))
"""

# The general graph calls a kernel that takes a while, or not; a static graph never does.
HOT = """
    import time
    calls = []
    @torch.library.custom_op("app::pause", mutates_args=())
    def pause(x: torch.Tensor, general: bool) -> torch.Tensor:
        calls.append(general)
        time.sleep(0.05 if general == (os.environ["SLOW"] == "general") else 0)
        return x + 1
    pause.register_fake(lambda x, general: torch.empty_like(x))
    from torch.fx.experimental.symbolic_shapes import has_static_value
    f = torch.compile(lambda x: pause(x, not has_static_value(x.size(0))))
    if VERSION:
        print([(it.inputs, it.outcome) for it in preheat.warm_up(f, data(3))])
        preheat.configure(on_miss="eager")
    calls.clear()
    for n in (3, 64, 5, 64, 64, 7, 64): same(f(data(n)), data(n) + 1)
    print("GENERAL", calls)
"""


def test_build_from_a_profile_serves_further_requests_of_the_same_kind(project):
    project.write(SERVICE).run("app.py", "1000", compiler=False, on_miss="eager")
    built = project.cli("build", "app.py", "1", on_miss="eager")
    assert "ids=[1, ?], mask=[1, ?]" in built.stdout and built.stdout.count(" compiled") == 2
    assert "2/2" in built.stderr
    served = project.run("app.py", "1000", VERSION=1, compiler=False, on_miss="error")
    assert (served.served, served.misses) == ({"direct_hits": 4}, {})
    assert "2000 calls" in project.cli("profile", "show").stdout


def test_static_variant_is_kept_where_it_is_faster_and_goes_first(project):
    project.write(HOT).run(on_miss="eager", SLOW="general")
    static_for_64 = "GENERAL [True, False, True, False, False, True, False]"
    first = project.run(VERSION=1, SLOW="general")
    assert "[('x=[?]', 'compiled'), ('x=[64]', 'compiled')]" in first.stdout and static_for_64 in first.stdout
    assert first.served == {"compiles": 2, "direct_hits": 1}
    warm = project.run(VERSION=1, SLOW="general", compiler=False)
    assert "[('x=[?]', 'loaded'), ('x=[64]', 'loaded')]" in warm.stdout and static_for_64 in warm.stdout
    assert warm.served == {"direct_hits": 2}
    assert static_for_64 in project.run(SLOW="general", compiler=False, on_miss="error").stdout


def test_static_variant_that_is_no_faster_is_dropped_and_not_tried_again(project):
    project.write(HOT).run(on_miss="eager", SLOW="static")
    first = project.run(VERSION=1, SLOW="static")
    assert "('x=[64]', 'dropped')" in first.stdout and "False" not in first.stdout
    assert len(project.cli("ls", "--json").json) == 1
    assert project.run(VERSION=1, SLOW="static").served == {"direct_hits": 1}


def test_dynamic_variant_takes_back_a_call_that_the_static_one_refuses(project):
    project.write("""
        def f(x, flag): return x + flag
        fast = torch.compile(f)
        for n, flag in (((4, True), (5, False)), ((5, False), (4, False), (4, False), (4, True)))[VERSION]:
            same(fast(data(n), flag), f(data(n), flag))
    """).run()
    run = project.run(VERSION=1, compiler=False, on_miss="error")
    assert (run.served, run.misses) == ({"direct_hits": 2}, {})


def test_warm_up_leaves_arguments_buffers_and_random_state_alone(project):
    project.write("""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.register_buffer("total", torch.zeros(()))
            def forward(self, x, log):
                log.append(1)
                self.total += x.add_(1).sum()
                return x + torch.rand_like(x)
        net = Net()
        net.compile(options={"fallback_random": True})
        preheat.configure(on_miss="eager")
        for n in (1, 5, 9): net(data(n), [])
        preheat.configure(on_miss="compile")
        net.total.zero_(); torch.manual_seed(0)
        x, log = torch.zeros(2), []
        assert [it.outcome for it in preheat.warm_up(net, x, log=log)] == ["compiled"] * 2
        after = torch.rand(1)
        torch.manual_seed(0); torch.rand(2)
        same((x, log, net.total, after), (torch.ones(2), [1], torch.tensor(2.0), torch.rand(1)))
        preheat.configure(on_miss="error")
        for n in (1, 77): net(data(n), [])
    """)
    assert project.run().served == {"eager_fallbacks": 3, "compiles": 2}


def test_recompile_limit_fits_the_plan(project):
    project.write("""
        import itertools
        f = torch.compile(lambda x: x.t().t() if x.dim() < 3 else x.view(x.shape))
        for sizes in itertools.product((1, 2), repeat=4): f(data(*sizes))
    """).run(on_miss="eager")
    assert project.run().served == {"compiles": 16}


def test_build_says_when_there_is_nothing_to_go_by(project):
    project.write("pass")
    nothing = project.cli("build", "app.py", check=False)
    assert nothing.status == 1 and "called nothing that preheat compiles" in nothing.stderr


def test_signature_that_the_function_refuses_is_reported(project):
    project.write("""
        @torch.compiler.disable
        def check(x):
            if VERSION and len(x) == 1: raise ValueError("too short")
        def f(x):
            check(x)
            return x + 1
        for n in ((1, 4, 5), (4,))[VERSION]: torch.compile(f)(data(n))
    """).run(on_miss="eager")
    built = project.cli("build", "app.py", VERSION=1, check=False)
    assert built.status == 1 and "failed: ValueError: too short" in built.stdout and "compiled" in built.stdout


def test_warm_up_undoes_what_it_does_to_a_model_that_the_function_names(project):
    project.write("""
        class Handle:
            def __init__(self): self.open = [True]
            def __del__(self): self.open.clear()
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.norm, self.longest = nn.BatchNorm1d(3), 0
            def forward(self, x):
                if len(x) > self.longest:
                    self.longest = len(x)
                    self.register_buffer("scale", torch.tensor(1 / len(x)))
                return self.norm(x) * self.scale
        def step(x, handle, generator): MODEL(x + torch.rand(3, generator=generator)).square().sum().backward()
        def state(call):
            global MODEL
            MODEL, handle, generator = Net(), Handle(), torch.Generator().manual_seed(0)
            call(data(4, 3), handle, generator)
            return [MODEL.longest, MODEL.state_dict(), MODEL.norm.weight.grad, handle.open[:], generator.get_state()]
        fast, MODEL = torch.compile(step), Net()
        for n in (8, 32): fast(data(n, 3), Handle(), None)
        same(state(lambda *args: print("TRIED", len(preheat.warm_up(fast, *args)))), state(step))
    """)
    assert "TRIED 1" in project.run(on_miss="eager", strict=0).stdout


def test_build_compiles_variants_in_workers_and_skips_a_static_one_that_is_all_matrix_products(project):
    project.write("""
        from preheat.host import capacity
        capacity.compiles_at_once = lambda: 2
        weight = data(1024, 1024)
        fast = torch.compile(lambda x: x @ weight @ weight)
        for rows in [1, 200, *[256] * 20][: 1 if VERSION else None]:
            same(fast(data(rows, 1024)), data(rows, 1024) @ weight @ weight)
    """).run(on_miss="eager")
    built = project.cli("build", "app.py", VERSION=1)
    assert (built.served, built.report["traced"]) == ({"compiles": 2}, 0), built.stdout
    assert "matrix products take" in " ".join(built.stdout.split())
    assert list(project.run(compiler=False).served) == ["direct_hits"]
