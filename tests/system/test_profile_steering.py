"""Recording what a program meets, and compiling for it."""

import shutil
import signal

import pytest
from support import finish

from preheat.profile.storage import ProfileStore
from preheat.store.cache import Cache
from preheat.store.directory import DirectoryStore

GROWING = """
    def f(x, n): return x * n<<|| + 1>>
    def run(compile): return [compile(f)(data(rows, 4), rows + 1) for rows in (3, 5, 7)]
"""


def profile_of(project, job="app", tag=""):
    return ProfileStore(Cache(DirectoryStore(project.store)), job, tag).load()


def inputs_of(project, **which):
    frames = profile_of(project, **which).latest()
    return [
        (it.name, frame.calls, {name: str(seen) for name, seen in frame.inputs.items()}) for it, frame in frames.items()
    ]


def keep_only_profiles(project):
    for folder in (project.store / "v1").iterdir():
        if folder.is_dir() and folder.name != "profiles":
            shutil.rmtree(folder)


def test_service_without_a_compiler_is_profiled_and_the_first_compile_is_dynamic(project):
    assert project.write(GROWING).run(compiler=False, on_miss="eager").served == {"eager_fallbacks": 3}
    assert inputs_of(project) == [("app.f", 3, {"L['n']": "?", "L['x']": "[?, 4]"})]
    assert project.run().served == {"compiles": 1}
    assert project.run(compiler=False).served == {"direct_hits": 1}
    assert profile_of(project).calls == 9


def test_frames_after_a_graph_break_are_recorded_cold_and_warm_and_steered(project):
    project.write("""
        def f(x):
            y = x + 1
            print(end="")
            return y * 2
        def run(compile): return [compile(f)(data(n)) for n in (3, 5, 7, 3)]
    """)
    assert project.run().served == {"compiles": 4}
    assert project.run(compiler=False).served == {"direct_hits": 4}
    assert inputs_of(project) == [("app.f", 8, {"L['x']": "[?]"}), ("app.f (resumed)", 8, {"L['y']": "[?]"})]
    assert "x size(0) 3 -> 5" in project.cli("profile", "show").stdout
    keep_only_profiles(project)
    assert project.run().served == {"compiles": 2}


def test_profile_survives_a_move_and_an_edit(project):
    project.write(GROWING).run(on_miss="eager")
    project.folder = project.folder.rename(project.root / "moved")
    run = project.write("\n    def other(): pass" + GROWING, version=1).run(verbose=1)
    assert run.served == {"compiles": 1}
    assert "app.f was edited since it was profiled: 2 of 2 inputs still fit" in run.stderr


def test_closures_of_one_factory_are_told_apart(project):
    project.write("""
        def make(act, scale): return lambda x: act(x) * scale
        for act, scale, n in ((torch.sin, 2, 3), (torch.cos, 2, 4), (torch.cos, 3, 5)):
            torch.compile(make(act, scale))(data(n))
    """).run(on_miss="eager")
    assert sorted(inputs["L['x']"] for _, _, inputs in inputs_of(project)) == ["[3]", "[4]", "[5]"]


def test_inputs_are_found_in_modules_containers_and_objects(project):
    project.write("""
        import collections
        Pair = collections.namedtuple("Pair", "a b")
        @dataclasses.dataclass
        class Batch: ids: object
        class Net(nn.Module):
            def forward(self, pair, *rest, scale=2.0, **named):
                return pair.b.sum() + rest[0].ids.sum() + named["k"].sum()
        def run(compile):
            net = compile(Net())
            return [net(Pair(None, data(n)), Batch(data(2, n)), k=data(n, 2).t()) for n in (3, 5, 7)]
    """).run(on_miss="eager")
    expected = {"L['named']['k']": "[2, ?]", "L['pair'][1]": "[?]", "L['rest'][0].ids": "[2, ?]", "L['scale']": "2.0"}
    assert inputs_of(project) == [("app.Net.forward", 3, expected)]
    assert project.run().served == {"compiles": 1}


def test_varying_global_is_steered_too(project):
    project.write("""
        def f(x): return x + TABLE.sum()
        for n in (3, 5, 7):
            TABLE = data(n)
            same(torch.compile(f)(data(4)), f(data(4)))
    """)
    assert project.run().served == {"compiles": 2}
    keep_only_profiles(project)
    assert project.run().served == {"compiles": 1}


@pytest.mark.parametrize(
    ("option", "mark", "compiles"),
    [
        ("dynamic=False", "x", 2),
        ("", "torch._dynamo.mark_static(x, 0)", 2),
        ("", "torch._dynamo.mark_dynamic(x, 0)", 1),
    ],
)
def test_the_user_s_own_choice_wins(project, option, mark, compiles):
    project.write(f"""
        f = torch.compile(lambda x: x + 1, {option})
        for x in (data(3), data(5)):
            {mark}
            same(f(x), x + 1)
    """).run(on_miss="eager")
    assert project.run().served == {"compiles": compiles}


def test_profile_that_breaks_a_compile_costs_only_time(project):
    project.write("""
        def static_only(graph):
            assert not any(isinstance(node.meta.get("example_value"), torch.SymInt) for node in graph.graph.nodes)
        f = preheat.compile(lambda x: x + 1, passes=[static_only])
        for n in ((3, 5), (3,))[VERSION]: same(f(data(n)), data(n) + 1)
    """).run(on_miss="eager")
    assert project.run(VERSION=1).served == {"compiles": 1}


def test_kernels_are_tuned_for_the_sizes_that_hold_the_work(project):
    project.write("""
        from torch._inductor.utils import run_and_get_code
        torch.set_num_threads(2)
        f = torch.compile(lambda x: x.exp())
        out, code = run_and_get_code(f, data(4))
        same(out, data(4).exp())
        print("PARALLEL", any("omp parallel" in each for each in code))
        for n in (5, 100_000, 100_001): same(f(data(n)), data(n).exp())
    """).run(on_miss="eager")
    run = project.run()
    assert "PARALLEL True" in run.stdout and run.served == {"compiles": 1}


def test_jobs_tags_and_named_profiles(project):
    project.write(GROWING).run(on_miss="eager", job="nightly-1", tag="blue", write_profile="lasting")
    assert [profile_of(project, *it).calls for it in (("nightly-1", "blue"), ("lasting", "blue"), ("lasting", ""))] == [
        3,
        3,
        0,
    ]
    assert project.run(job="nightly-2", tag="blue", read_profile="lasting").served == {"compiles": 1}


@pytest.mark.parametrize(
    "switch", ["preheat.configure(disable=True)", "torch.compiler.config.force_disable_caches = True"]
)
def test_disabling_turns_the_profile_off(project, switch):
    project.write(f"f = torch.compile(lambda x: x + 1)\nf(data(4))\n{switch}").run(on_miss="eager")
    assert not project.files("profiles")


def test_record_off_stops_recording_and_the_stored_profile_still_steers(project):
    project.write(GROWING).run(on_miss="eager", record="off")
    assert not project.files("profiles")
    project.run(on_miss="eager")
    recorded = project.files("profiles")
    assert project.run(record="off").served == {"compiles": 1}
    assert project.files("profiles") == recorded and profile_of(project).calls == 3


def test_recording_can_be_switched_while_a_program_runs(project):
    project.write("""
        f = torch.compile(lambda x: x + 1)
        for n, record in ((3, True), (4, False), (3, True)):
            preheat.configure(record=record)
            f(data(n))
    """).run(on_miss="eager")
    assert [it[1:] for it in inputs_of(project)] == [(2, {"L['x']": "[3]"})]


def test_unchanged_profile_is_not_written_again_and_a_fork_counts_its_own_calls(project):
    project.write("""
        import glob
        def written(): return {it: os.stat(it).st_ino for it in glob.glob("../store/v1/profiles/*/*")}
        f = torch.compile(lambda x: x + 1)
        f(data(4)); preheat.flush()
        first = written()
        preheat.flush()
        assert written() == first and len(first) == 1
        f(data(5))
        if os.fork() == 0:
            f(data(6)); preheat.flush(); os._exit(0)
        os.wait()
    """).run(on_miss="eager")
    assert (profile_of(project).calls, len(project.files("profiles"))) == (3, 2)


def test_server_under_a_launcher_that_is_killed_has_saved_its_profile(project):
    launcher = project.root / "bin" / "serve"
    launcher.parent.mkdir()
    launcher.write_text("import os, sys\nsys.path.insert(0, os.getcwd())\n__import__(sys.argv[-1].partition(':')[0])")
    project.write(
        """
        import glob, time
        torch.compile(lambda x: x + 1)(data(4))
        while not glob.glob(os.environ["PREHEAT_DIR"] + "/v1/profiles/*/*"): time.sleep(0.05)
        print("saved", flush=True)
        time.sleep(60)
    """,
        name="shop.py",
    )
    process = project.start("run", launcher, "--bind", "127.0.0.1:0", "shop:application", on_miss="eager")
    assert process.stdout.readline() == "saved\n"
    process.kill()
    assert finish(process).status == -signal.SIGKILL and profile_of(project, "shop").calls == 1


def test_a_request_s_content_is_not_recorded_and_odd_calls_hide_no_others(project):
    project.write("""
        import weakref
        f = torch.compile(lambda x, extra: x * 2)
        f(data(4).to_sparse(), None)
        f(data(5), None)
        f(data(5), weakref.proxy(nn.ReLU()))
        f(data(5), {"sk-secret": 7, "card": 4111111111111111, "ids": list(range(99)), "top_k": 3})
        for n in range(400): f(data(5), {f"request-{n}": data(1)})
    """).run(on_miss="eager")
    [(_, calls, inputs)] = inputs_of(project)
    assert (calls, len(inputs), inputs["L['x']"]) == (404, 256, "[5]")
    assert [name for name in inputs if "request" not in name] == ["L['x']", "L['extra']['top_k']"]
