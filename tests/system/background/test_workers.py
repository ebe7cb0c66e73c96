"""on_miss="background": the call is answered eagerly, and a worker compiles."""

import os
import signal
import time
from pathlib import Path

import pytest
import torch

HELPERS = """
    import contextlib, glob, signal, time
    def calls(): return preheat.stats().compiled_calls, preheat.stats().eager_calls
    def parent_of(pid):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # It has ended since it was listed.
            return int(open(f"/proc/{pid}/stat").read().rpartition(")")[2].split()[1])
    def children(): return [int(it) for it in os.listdir("/proc") if it.isdigit() and parent_of(it) == os.getpid()]
"""

# A CUDA build refuses CUDA to every fork of the tests' server, even with no GPU. A worker is then a new Python.
runs_in_a_fork = pytest.mark.skipif(torch.version.cuda is not None, reason="a worker with a copy runs no frame")


def run(project, source, **options):
    return project.write(HELPERS + source).run(on_miss="background", **options)


def test_call_is_answered_eagerly_and_later_ones_hit_without_dynamo(project):
    result = run(
        project,
        """
    model = nn.Sequential(nn.Linear(256, 256), nn.Tanh()).eval()
    x, fast = data(256, 256), torch.compile(model)
    with torch.no_grad():
        expected = model(x)  # Starts OpenMP's threads, which a fork does not have.
        for _ in range(3): same(fast(x), expected)
        [worker] = children()
        assert calls() == (0, 3) and not preheat.wait(0) and preheat.wait()
        same(fast(x), expected)
    assert calls() == (1, 3) and not children() and "torch._dynamo" not in sys.modules
    """,
        dynamo=False,
    )
    assert result.served == {"eager_fallbacks": 1, "direct_hits": 1}


def test_first_call_imports_nothing_of_torch_s_even_where_dynamo_is_loaded(project):
    source = """
    import torch._dynamo, torch._inductor.cpp_builder
    fast, x = torch.compile(lambda x: x + 1), data(4)
    before = set(sys.modules)
    fast(x)
    assert children() and not [name for name in sys.modules.keys() - before if name.startswith("torch")]
    """
    run(project, source, dynamo=False)


@runs_in_a_fork
def test_one_worker_goes_past_graph_breaks_and_trains(project):
    result = run(
        project,
        """
    import copy
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.norm = nn.Linear(256, 256), nn.BatchNorm1d(256)
        def forward(self, x):
            x = self.norm(self.first(x))
            print("BREAK")
            return x.sin().sum() if x.abs().sum() > 0 else x
    model = Net()
    twin, fast = copy.deepcopy(model), torch.compile(model)
    for seed in range(3):
        for each in (twin, fast): each(data(256, 256, seed=seed)).mul(0.01).backward()
        same([it.grad for it in model.parameters()], [it.grad for it in twin.parameters()])
        same(model.state_dict(), twin.state_dict())
        assert preheat.wait()
    assert calls() == (2, 1), calls()
    """,
    )
    assert result.served == {"eager_fallbacks": 1, "direct_hits": 3} and result.stdout.count("BREAK") == 6


def test_no_side_effect_is_repeated_by_a_worker(project):
    result = run(
        project,
        """
    log = open("kept-open", "a", buffering=1)
    def by_descriptor(): log.write("x\\n")
    def by_name():
        with open("by-name", "a") as file: file.write("x\\n")
    def by_folder(): os.mkdir(f"folder-{os.getpid()}-{time.monotonic()}")
    effects = [torch.compiler.disable(it) for it in (by_descriptor, by_name, by_folder)]
    def f(x):
        effects[0]()
        effects[1]()
        effects[2]()
        return x + 1
    def g(x, shared):
        shared.add_(1)
        print(end="")
        return x + 1
    made = 0
    while calls()[0] == 0 and made < 8:
        same(torch.compile(f)(data(4)), data(4) + 1)
        made += 1
        preheat.wait()
    assert [len(open(name).readlines()) for name in ("kept-open", "by-name")] == [made, made]
    assert len(glob.glob("folder-*")) == made and calls() == (1, made - 1)
    shared = torch.zeros(1).share_memory_()
    torch.compile(g)(data(4), shared)
    preheat.wait()
    assert shared.item() == 1
    """,
    )
    assert "compiles" not in result.served


def test_neither_an_import_nor_a_fork_hook_of_the_program_acts_in_a_worker(project):
    result = run(
        project,
        """
    import threading, warnings
    def export():
        time.sleep(0.2)
        open("exported", "w")
    log = open("log", "a", buffering=1)
    preheat.compile(lambda x: x, on_miss="background")
    os.register_at_fork(after_in_child=lambda: (log.write("forked\\n"), threading.Thread(target=export).start()))
    warnings.simplefilter("error")
    def f(x):
        import plugin
        return x + plugin.SHIFT
    for _ in range(3):
        same(torch.compile(f)(data(4)), data(4) + 1)
        preheat.wait()
    assert calls() == (1, 2) and open("imported").read() == "once"
    assert not os.path.getsize("log") and not os.path.exists("exported")
    --- plugin.py
    SHIFT = 1
    with open("imported", "a") as file: file.write("once")
    """,
    )
    assert result.served == {"eager_fallbacks": 1, "direct_hits": 1}


def test_lazy_layer_and_both_modes_are_compiled_after_one_wait(project):
    run(
        project,
        """
    model = nn.Sequential(nn.LazyLinear(4), nn.Dropout(0.0))
    torch.set_grad_enabled(False)
    fast = torch.compile(model)
    for training in (True, True, False): fast.train(training)(data(2, 4))
    assert len(children()) == 2 and preheat.wait()
    for training in (True, False): same(fast.train(training)(data(2, 4)), model(data(2, 4)))
    assert calls() == (2, 3)
    """,
    )


def test_no_worker_is_forked_beside_another_thread_s_import_of_torch(project):
    run(
        project,
        """
    import threading, types
    inside, release = threading.Event(), threading.Event()
    def exec_module(module): inside.set(), release.wait()
    loader = types.SimpleNamespace(create_module=lambda spec: None, exec_module=exec_module)
    find = lambda name, *_: __import__("importlib").machinery.ModuleSpec(name, loader) if name == "torch.slow" else None
    sys.meta_path.insert(0, types.SimpleNamespace(find_spec=find))
    (importer := threading.Thread(target=__import__, args=["torch.slow"])).start()
    inside.wait()
    fast = torch.compile(lambda x: x + 1)
    fast(data(4))
    assert not children()
    release.set(), importer.join()
    fast(data(4))
    assert children()
    """,
    )


@runs_in_a_fork
def test_worker_that_loops_behind_the_fence_is_ended_and_a_copy_s_failure_is_not_stored(project):
    result = run(
        project,
        """
    from preheat.runtime.background import fence
    fence._MOST_SECONDS, parent = 0.2, os.getpid()
    def f(x):
        while os.getpid() != parent: time.sleep(0.01)
        return x
    torch.compile(f)(data(4))
    assert preheat.wait(60)
    library = torch.library.Library("bare", "DEF")
    library.define("twice(Tensor x) -> Tensor")
    library.impl("twice", lambda x: x * 2, "CompositeImplicitAutograd")
    torch.cuda._is_in_bad_fork = lambda: True
    def g(x): return torch.ops.bare.twice(x) + 1
    torch.compile(g)(data(4))
    preheat.wait()
    torch.compiler.reset()
    preheat.compile(g, on_miss="compile")(data(4))
    """,
        strict=0,
    )
    [warning] = result.warnings
    assert "app.g" in warning and result.served["compiles"] == 1


def test_sizes_that_keep_changing_cost_two_workers(project):
    result = run(
        project,
        """
    fast = torch.compile(lambda x: x.sin() * 2)
    for size in range(2, 40): same(fast(data(size)), data(size).sin() * 2)
    assert len(children()) == 2 and preheat.wait()
    for size in range(30, 90): same(fast(data(size)), data(size).sin() * 2)
    assert calls() == (60, 38) and not children()
    """,
    )
    assert result.served["direct_hits"] == 1


def test_worker_that_is_killed_or_hangs_costs_one_warning(project):
    result = run(
        project,
        """
    from preheat.runtime.background import workers
    workers._GRACE_SECONDS = workers._SECONDS_BETWEEN_CHECKS = 0.1
    fast = torch.compile(lambda x: x.cos())
    for number in (signal.SIGKILL, signal.SIGSTOP):
        same(fast(data(4)), data(4).cos())
        [worker] = children()
        while os.getpriority(os.PRIO_PROCESS, worker) == os.nice(0): time.sleep(0.001)
        os.kill(worker, number)
        assert preheat.wait(60)
    same(fast(data(4)), data(4).cos())
    assert calls() == (0, 3) and not children()
    """,
        strict=0,
        lease_wait=0.1,
    )
    [warning] = result.warnings
    assert "its worker was killed" in warning


def test_failed_compile_is_not_repeated_and_a_bad_call_spoils_nothing(project):
    result = run(
        project,
        """
    import pytest
    def breaks(x):
        print(end="")
        return x + 1
    whole = torch.compile(breaks, fullgraph=True)
    for _ in range(3):
        same(whole(data(4)), data(4) + 1)
        preheat.wait()
    whole(data(4))
    assert not children()
    product = torch.compile(lambda a, b: a @ b)
    for size in range(5, 40):
        with pytest.raises(RuntimeError, match="shapes cannot"): product(data(4, 4), data(size, 4))
        preheat.wait()
    for _ in range(2):
        product(data(4, 4), data(4, 4))
        preheat.wait()
    assert calls() == (1, 5), calls()
    """,
        strict=0,
    )
    [warning] = result.warnings
    assert "its compile failed with Unsupported" in warning


def test_what_cannot_be_stored_says_why_once(project):
    result = run(
        project,
        """
    fast = torch.compile(nn.Linear(4, 4), options={"freezing": True, "freezing_discard_parameters": True})
    with torch.no_grad():
        for size in (2, 3, 4):
            fast(data(size, 4))
            assert len(children()) == (size == 2) and preheat.wait()
    preheat.configure(readonly=True)
    for size in (2, 3): torch.compile(lambda x: x + 1)(data(size))
    assert calls() == (0, 5) and not children()
    """,
        strict=0,
    )
    unstored, readonly = result.warnings
    assert "removes the weights" in unstored and "none that can be written" in readonly


def test_worker_and_its_compiler_die_with_a_parent_that_is_killed(project):
    compiler = project.folder / "slow-compiler"
    compiler.write_text("#!/bin/sh\necho $$ $PPID > pids.tmp; mv pids.tmp pids; exec sleep 600\n")
    compiler.chmod(0o755)
    source = """
    torch.compile(lambda x: x + 1)(data(4))
    if os.fork() == 0:  # Another child must not keep the worker alive.
        print("SIBLING", os.getpid(), flush=True)
        time.sleep(60)
        os._exit(0)
    while not os.path.exists("pids"): time.sleep(0.05)
    os.kill(os.getpid(), signal.SIGKILL)
    """
    result = project.write(HELPERS + source).run(on_miss="background", check=False, dynamo=False, CXX=compiler)
    try:
        stats = [Path(f"/proc/{pid}/stat") for pid in (project.folder / "pids").read_text().split()]
        give_up = time.monotonic() + 20
        while any(map(is_alive, stats)) and time.monotonic() < give_up:
            time.sleep(0.05)
        assert result.status == -signal.SIGKILL and len(stats) == 2 and not any(map(is_alive, stats))
    finally:
        os.kill(int(result.stdout.split()[1]), signal.SIGKILL)


def is_alive(stat):
    try:
        return stat.read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False
