"""Jobs of several ranks, on gloo over loopback."""

import json
import re
import subprocess
import sys
import uuid

from support import Run, finish

TRAIN = """
    import copy, signal
    import torch.distributed as dist
    from torch.nn.parallel import DistributedDataParallel
    join_group()
    rank = dist.get_rank()
    if os.environ.get("KILL_MARK"):
        from torch._inductor import compile_fx
        def die(*args, **kwargs): os.kill(os.getpid(), signal.SIGKILL)
        if not os.path.exists(os.environ["KILL_MARK"]):
            compile_fx.compile_fx = lambda *args, **kwargs: (open(os.environ["KILL_MARK"], "w"), die())
    torch.manual_seed(0)
    # Each large layer fills a bucket, so Dynamo cuts the graph.
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.c = nn.Linear(8, 512), nn.Linear(512, 512), nn.Linear(512, 1)
        def forward(self, x): return self.c(self.b(self.a(x).relu_()).relu_())
    net = Net()
    def losses(compile):
        model = compile(DistributedDataParallel(copy.deepcopy(net), bucket_cap_mb=1))
        optimizer, found = torch.optim.SGD(model.parameters(), lr=0.01), []
        for step in range(20):
            loss = (model(data(6, 8, seed=2 * step + rank)) - rank).square().mean()
            optimizer.zero_grad(); loss.backward(); optimizer.step()
            found.append(loss.detach())
        return found
    same(losses(torch.compile), losses(lambda model: model))
    dist.destroy_process_group()
"""


def torchrun(project, job, *flags, command=("run", "app.py"), **variables):
    # Through files: torch's TCP store would listen on every interface.
    meeting = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={project.root / job}"]
    meeting += [f"--rdzv-id={job}", "--local-addr=127.0.0.1"]
    variables |= {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1}
    return subprocess.Popen(
        [sys.executable, "-m", "torch.distributed.run", *meeting, *flags, "-m", "preheat", *command],
        cwd=project.folder,
        env=project.environment(**variables),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def two_ranks(project, **options):
    return finish(torchrun(project, uuid.uuid4().hex, "--nproc-per-node=2", **options)).succeeded()


def two_nodes(project, stores, *flags, **options):
    job = uuid.uuid4().hex
    nodes = [torchrun(project, job, "--nnodes=2", *flags, dir=project.root / it, **options) for it in stores]
    runs = [finish(node) for node in nodes]
    return Run(0, *("".join(getattr(run.succeeded(), name) for run in runs) for name in ("stdout", "stderr")))


def served(run):
    """The counters of all ranks together."""
    reports = [json.JSONDecoder().raw_decode(text.strip())[0] for text in run.stdout.split("REPORT")[1:]]
    totals = {
        name: sum(it[name] for it in reports) for name in ("direct_hits", "graph_hits", "compiles", "eager_fallbacks")
    }
    return {name: count for name, count in totals.items() if count}


def test_ddp_ranks_compile_once_between_them_and_restart_with_no_compiler(project):
    project.write(TRAIN)
    assert served(two_ranks(project)) == {"compiles": 1, "direct_hits": 1}
    assert served(two_ranks(project, compiler=False)) == {"direct_hits": 2}
    from preheat.entry import program, records
    from preheat.store.cache import Cache
    from preheat.store.directory import DirectoryStore

    cache = Cache(DirectoryStore(project.store))
    [(_, graph)] = cache.every(records.Graph)
    assert len(records.unpack(cache.blob(graph.program), program.Program).pieces) == 2
    stats = project.cli("stats", "--json").json
    assert sorted((it["compiles"], it["direct_hits"]) for it in stats["ranks"].values()) == [(0, 2), (1, 1)]
    assert re.search(r"rank [01]: .* was compiled", project.cli("why").stdout)
    assert "80 calls on 2 ranks" in project.cli("profile", "show").stdout


def test_nodes_that_share_only_redis_compile_once_whether_warm_or_cold(project, empty_remote):
    redis = empty_remote("redis")
    project.write(TRAIN)
    assert served(two_nodes(project, "ab", **redis)) == {"compiles": 1, "direct_hits": 1}
    assert served(two_nodes(project, "ac", compiler=False, **redis)) == {"direct_hits": 2}


def test_warm_node_and_cold_node_with_nothing_shared_run_to_the_end(project):
    project.write(TRAIN)
    two_ranks(project, dir=project.root / "a")
    assert served(two_nodes(project, "ab")) == {"compiles": 1, "direct_hits": 1}


def test_restarted_job_takes_over_the_lease_of_a_killed_compiler(project, empty_remote):
    redis = empty_remote("redis")
    project.write(TRAIN)
    run = two_nodes(project, "ab", "--max-restarts=3", KILL_MARK=project.root / "killed", **redis)
    assert (project.root / "killed").exists() and sum(served(run).values()) == 2
    assert len({file.name for store in "ab" for file in (project.root / store).glob("v1/graphs/*/*")}) == 1


def test_ranks_share_collectives_but_nothing_that_holds_a_rank_or_group(project):
    project.write("""
        import torch.distributed as dist
        import torch.distributed._functional_collectives as collectives
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
        join_group()
        rank, alone = dist.get_rank(), [dist.new_group([n]) for n in range(2)]
        def summed(x, group): return collectives.all_reduce(x * 2, "sum", group) + 1
        def ranked(x): return x * (dist.get_rank() + 2)
        def ranked_in(x, group): return x * (dist.get_rank(group) + 2)
        def asks_group(x, group): return x * (group.rank() + 2)
        def in_place(x):
            y = x * dist.get_world_size()
            dist.all_reduce(y)
            return y
        def sharded(x): return (x * 3).sum()
        x = torch.full((4,), rank + 1.0)
        for name, function, args in [
            ("world", summed, (x, dist.group.WORLD)),
            ("alone", summed, (x, alone[rank])),
            ("in_place", in_place, (x,)),
            ("ranked", ranked, (x,)),
            ("ranked_in", ranked_in, (x, dist.group.WORLD)),
            ("asks_group", asks_group, (x, dist.group.WORLD)),
        ]:
            before = preheat.stats().direct_hits
            same(torch.compile(function)(*args), function(*args) + 0)
            print(f"HIT {name} {preheat.stats().direct_hits - before};", flush=True)
        spread = distribute_tensor(data(4), init_device_mesh("cpu", (2,)), [Shard(0)])
        same(torch.compile(sharded)(spread).full_tensor(), sharded(data(4)))
        dist.destroy_process_group()
    """)

    def hits(run):
        found = re.findall(r"HIT (\w+) (\d)", run.stdout)
        return {name: sum(int(count) for each, count in found if each == name) for name, _ in found}

    cold = hits(two_ranks(project))
    assert cold == {"world": 1, "in_place": 1, "alone": 0, "ranked": 0, "ranked_in": 0, "asks_group": 0}
    assert hits(two_ranks(project)) == dict.fromkeys(cold, 2)


SHARDED = """
    import copy
    import torch.distributed as dist
    from torch.distributed.tensor import init_device_mesh
    join_group()
    mesh = init_device_mesh("cpu", (2,))
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Linear(8, 16), nn.Linear(16, 8)
        def forward(self, x): return x + self.b(self.a(x).relu())
    torch.manual_seed(int(os.environ.get("WEIGHTS", 0)))
    net = nn.Sequential(Block(), Block())
    %s
    same(results(torch.compile), results(lambda it: it))
    dist.destroy_process_group()
    # The mesh keeps gloo's threads alive, and one that frees its last tensors while Python ends aborts the process.
    __import__("time").sleep(0.3)
"""


def test_tensor_parallel_ranks_hit_until_a_placement_changes(project):
    program = """
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
    def results(compile):
        model = copy.deepcopy(net[0])
        by_rows = {"a": ColwiseParallel(), "b": RowwiseParallel()}
        by_columns = {name: ColwiseParallel(output_layouts=Replicate()) for name in "ab"}
        parallelize_module(model, mesh, (by_rows, by_columns)[VERSION])
        loss = compile(model)(data(4, 8)).square().mean()
        loss.backward()
        return [loss.detach(), *(it.grad.full_tensor() + 0 for it in model.parameters())]
    """
    project.write(SHARDED % program)
    assert served(two_ranks(project)) == {"compiles": 2}
    assert served(two_ranks(project, compiler=False, WEIGHTS=1)) == {"direct_hits": 2}, project.why()
    assert served(two_ranks(project, on_miss="eager", VERSION=1)) == {"eager_fallbacks": 2}


def test_fsdp_layers_and_their_optimizer_hit_until_a_setting_changes(project):
    program = """
    from torch.distributed.fsdp import fully_shard
    from torch.utils.checkpoint import checkpoint
    class Checkpointed(nn.Sequential):
        def forward(self, x): return checkpoint(self[0], x, use_reentrant=False)
    def results(compile):
        model = nn.Sequential(*map(Checkpointed, copy.deepcopy(net)))
        for layer in model:
            layer.forward = compile(layer.forward)
            fully_shard(layer, mesh=mesh)
        fully_shard(model, mesh=mesh)
        optimizer = torch.optim.AdamW(model[0].parameters(), weight_decay=(0.01, 0.5)[VERSION])
        step = compile(optimizer.step)
        for _ in range(2):
            optimizer.zero_grad()
            model(data(4, 8, seed=dist.get_rank()).requires_grad_()).square().mean().backward()
            step()
        return [it.full_tensor().detach() + 0 for it in model.parameters()]
    """
    project.write(SHARDED % program)
    assert served(two_ranks(project)) == {"compiles": 3, "direct_hits": 1}
    assert served(two_ranks(project, compiler=False, WEIGHTS=1)) == {"direct_hits": 4}, project.why()
    assert served(two_ranks(project, on_miss="eager", VERSION=1)) == {"direct_hits": 2, "eager_fallbacks": 2}
    assert "weight_decay" in project.why()


def test_build_on_two_ranks_compiles_each_variant_once(project):
    project.write("""
        import itertools
        import torch.distributed as dist
        if "RANK" in os.environ: join_group()
        f = torch.compile(lambda x: x.permute(2, 1, 0))
        every = [sizes for sizes in itertools.product((1, 2), repeat=3)] + [(3, 4, 5)]
        for sizes in every if VERSION else every[-1:]: same(f(data(*sizes)), data(*sizes).permute(2, 1, 0))
    """).run(VERSION=1, on_miss="eager")
    project.cli("profile", "export", "shapes.json")
    project.cli("profile", "import", "shapes.json", dir=project.root / "alone")
    assert project.cli("build", "app.py", dir=project.root / "alone", OMP_NUM_THREADS=1).served == {"compiles": 8}
    built = two_ranks(project, command=("build", "app.py"))
    assert served(built)["compiles"] == 8 and "graph_hits" not in served(built)
    assert [it["compiles"] for it in project.cli("stats", "--json").json["ranks"].values()] == [4, 4]
    both, alone = (project.cli("ls", "--json", dir=it).json for it in (project.store, project.root / "alone"))
    assert sorted(it["inputs"] for it in both) == sorted(it["inputs"] for it in alone) and len(both) == 8


def test_ranks_with_no_shared_store_exchange_profiles_and_plan_alike(project):
    project.write("""
        import torch.distributed as dist
        join_group()
        f = torch.compile(lambda x: x + 1)
        for _ in range(2): f(data(4 + dist.get_rank()))
        whole = preheat.profile.exchange()
        print(f"PLAN {[(it.inputs, it.calls) for it in preheat.profile.plan(whole)]}", flush=True)
        dist.destroy_process_group()
    """)
    assert two_nodes(project, "ab", on_miss="eager").stdout.count("PLAN [('x=[?]', 4)]") == 2
    assert "4 calls on 2 ranks" in project.cli("profile", "show", dir=project.root / "b").stdout


def test_warm_up_never_pairs_collectives_wrongly(project):
    project.write("""
        import torch.distributed as dist
        join_group()
        def total(x):
            dist.all_reduce(y := x[:1].clone())
            return y
        f = torch.compile(total)
        preheat.configure(on_miss="eager")
        for n in ((4, 8, 16, 9, 1), (4,) * 5)[dist.get_rank()]: f(torch.ones(n))
        preheat.configure(on_miss="compile")
        for agree in (lambda: None, preheat.profile.exchange):
            agree()
            outcomes = [it.outcome for it in preheat.warm_up(f, torch.ones(4))]
            assert outcomes and "failed" not in outcomes
            same(f(torch.full((4,), 7.0)), torch.tensor([14.0]))
        dist.destroy_process_group()
    """)
    assert "eager_fallbacks" in served(two_ranks(project))


def test_no_rank_waits_as_long_as_its_process_group_would(project):
    project.write("""
        import datetime
        import torch.distributed as dist
        from preheat.host import ranks
        assert ranks.longest_wait() == 300
        minute = datetime.timedelta(seconds=60)
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=minute)
        assert ranks.longest_wait() == 20
    """).run(GLOO_SOCKET_IFNAME="lo")


def test_split_graph_with_dynamic_sizes_is_replayed(project):
    project.write("""
        import torch.distributed as dist
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.a, self.b = nn.Linear(8, 512), nn.Linear(512, 512)
            def forward(self, x): return self.b(self.a(x)).view(len(x), 2, -1)
        def run(compile):
            net = Net()
            model = nn.parallel.DistributedDataParallel(compile(net), bucket_cap_mb=1)
            for n in (3, 5, 7): model(data(n, 8)).sum().backward()
            return [weight.grad for weight in net.parameters()]
    """)
    assert project.run(GLOO_SOCKET_IFNAME="lo").served == {"compiles": 2}
    assert project.run(GLOO_SOCKET_IFNAME="lo", compiler=False).served == {"direct_hits": 2}


def test_tensor_parallel_ranks_share_an_entry_unless_the_code_asks_for_its_place(project):
    program = """
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
    def results(compile):
        model = parallelize_module(copy.deepcopy(net[0]), mesh, {"a": ColwiseParallel(), "b": RowwiseParallel()})
        def placed(x): return model(x) + mesh.get_coordinate()[0]
        with torch.no_grad(): return [compile(placed if VERSION else model)(data(4, 8)) + 0]
    """
    project.write(SHARDED % program)
    assert served(two_ranks(project)) == {"compiles": 1, "direct_hits": 1}, project.why()
    assert served(two_ranks(project, VERSION=1)) == {"compiles": 2}
