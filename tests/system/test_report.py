"""What a report measures. Each program saves reports as JSON, which is what the tests read."""

import json
import subprocess
import sys

import pytest

from preheat import cli

PRODUCT = 2 * 8 * 16 * 16

FOUR_PRODUCTS = """
    @torch.compiler.disable
    def left_out(x, w):
        return x @ w

    def model(x, w):
        return left_out(x @ w @ w, w) @ w

    x, w = data(8, 16), data(16, 16)
    fast = torch.compile(model, backend=os.environ.get("BACKEND", "inductor"))
    with preheat.report.measure() as report:
        y = fast(x, w)
    report.save("report.json")
    same(y, x @ w @ w @ w @ w)
"""


def saved(project, name="report.json"):
    return json.loads((project.folder / name).read_text())


def counts(report):
    """All that does not depend on the clock."""
    graphs = [
        (it["id"], it["calls"], it["backward_calls"], it["operators"], it["flops"], it["bytes"], it["inputs"])
        for it in report["graphs"]
    ]
    eager = [
        (it["source"], it["kind"], it["reason"], it["hint"], it["calls"], it["flops"]) for it in report["uncaptured"]
    ]
    return sorted(graphs, key=str), sorted(eager, key=str)


def by_source(report):
    return {row["source"]: row for row in report["uncaptured"]}


def test_three_of_four_products_are_captured_cold_and_warm(project):
    project.write(FOUR_PRODUCTS)
    assert project.run().served == {"compiles": 2}
    cold = saved(project)
    assert project.run(compiler=False).served == {"direct_hits": 2}
    warm = saved(project)
    for report in (cold, warm):
        assert (report["captured"]["flops"], report["captured"]["operators"]) == (0.75, 0.75)
        assert report["total"]["flops"] == 4 * PRODUCT
        assert 0 < report["captured"]["time"] < 1
        assert (report["distinct_graphs"], report["graph_calls"], report["operators_fused"]) == (2, 2, 1)
        (row,) = report["uncaptured"]
        assert (row["file"], row["function"], row["source"]) == ("app.py", "left_out", "return x @ w")
        assert row["reason"] == "left_out is under torch.compiler.disable"
        assert (project.folder / "app.py").read_text().splitlines()[row["line"] - 1].strip() == row["source"]
    assert counts(cold) == counts(warm)
    assert [each["outcome"] for each in cold["timeline"]] == ["compile"] * 2 and cold["misses"] == {"new": 2}
    assert [each["outcome"] for each in warm["timeline"]] == ["direct_hit"] * 2 and not warm["misses"]
    assert cold["compile_seconds"] > 0 and warm["compile_seconds"] == 0 and warm["load_seconds"] > 0


BREAKS = """
    def looping(x):
        for _ in range(2):
            x = x.cos()
            x = x[torch.tensor(x.tolist()).argsort()[:, 0].argsort()]
        return x

    def model(x, w):<<||
        # A comment moves the lines, and leaves the entries valid.
        >>
        x = x @ w
        scale = x.sum().item() and 1
        return looping(x @ w) * scale

    w = data(16, 16).requires_grad_()
    fast = torch.compile(model, dynamic=True)
    with preheat.report.measure() as report:
        for rows in (8, 24):
            fast(torch.ones(rows, 16), w).sum().backward()
    report.save("report.json")
"""


def test_warm_start_knows_sizes_backwards_and_breaks_after_lines_have_moved(project):
    assert project.write(BREAKS).run().served.keys() == {"compiles"}
    cold = saved(project)
    run = project.write(BREAKS, version=1).run(compiler=False)
    assert run.served.keys() == {"direct_hits"} and run.report["traced"] == 0
    warm = saved(project)
    # The first product needs the gradient of w alone.
    assert cold["in_graphs"]["flops"] == (2 + 3) * 4 * PRODUCT
    assert cold["in_graphs"]["operators"] == warm["in_graphs"]["operators"]
    assert sorted(str(row[1:]) for row in counts(cold)[0]) == sorted(str(row[1:]) for row in counts(warm)[0])
    assert counts(cold)[1] == counts(warm)[1]
    rows = by_source(warm)
    item, loop = rows["scale = x.sum().item() and 1"], rows["x = x.cos()"]
    assert (item["kind"], item["cause"]) == ("break", None) and "item()" in item["reason"]
    assert loop["kind"] == "skipped" and "loop" in loop["reason"] and "tolist()" in loop["cause"]["source"]
    assert loop["cause"]["line"] == loop["line"] + 1
    assert loop["calls"] == {"aten::cos": 4, "CosBackward0": 4}
    assert warm["histograms"]["app.model"] == {"x.size(0)": [[8, 1], [24, 1]]}
    assert rows["fast(torch.ones(rows, 16), w).sum().backward()"]["kind"] == "outside"


def test_every_back_end_gives_the_same_figures(project):
    project.write("""
        def hiding(graph, inputs):
            return lambda *inputs: graph(*inputs)

        torch.manual_seed(0)
        conv, linear, x = nn.Conv2d(3, 4, 3, stride=2), nn.Linear(4, 4), data(2, 3, 9, 9)

        def model(x):
            q = linear(conv(x))
            return F.scaled_dot_product_attention(q, q, q)

        backends = {"none": None, "eager": "eager", "aot": "aot_eager", "own": hiding, "inductor": "inductor"}
        for name, backend in backends.items():
            fast = torch.compile(model, backend=backend) if backend else model
            with preheat.report.measure() as report:
                fast(x).sum().backward()
            report.save(f"{name}.json")
    """).run()
    conv, linear, attention = 2 * 2 * 4 * 16 * 27, 2 * 32 * 16, 4 * 8 * 4 * 4 * 4
    flops = 2 * conv + 3 * linear + int(3.5 * attention)
    assert (saved(project, "none.json")["total"]["flops"], saved(project, "none.json")["captured"]["flops"]) == (
        flops,
        0,
    )
    for name in ("eager", "aot", "own", "inductor"):
        report = saved(project, f"{name}.json")
        (graph,) = report["graphs"]
        assert (graph["calls"], graph["backward_calls"], graph["operators"], graph["flops"]) == (1, 1, 6, flops), name
        assert graph["intensity"] == (conv + linear + attention) / graph["bytes"]
        assert report["captured"]["flops"] == 1 and report["compile_seconds"] > 0
        assert {row["kind"] for row in report["uncaptured"]} == {"outside"}


def test_measuring_changes_neither_results_nor_what_is_compiled(project):
    project.write("""
        from preheat.compat.stock import stock_compile

        def model(x, w):
            return F.dropout(x @ w).sin()

        def other(x, w):
            return x @ w @ w

        x, w = data(8, 16), data(16, 16)
        unseen = stock_compile()(other, backend="eager")
        unseen(x, w)
        models = [torch.compile(model), torch.compile(lambda x, w: model(x, w), backend="eager"), unseen]

        def results():
            torch.manual_seed(0)
            return [each(x, w) for each in models]

        before, frames = results(), torch._dynamo.utils.counters["frames"]["total"]
        graphs = {name: value for name, value in globals().items() if "__compiled_fn" in name}
        with preheat.report.measure() as report:
            during = results()
        assert all(map(torch.equal, before, during)) and all(map(torch.equal, before, results()))
        assert frames == torch._dynamo.utils.counters["frames"]["total"]
        assert sys.gettrace() is None and not torch.autograd._profiler_enabled()
        assert all(globals()[name] is value for name, value in graphs.items())
        report.save("report.json")
    """)
    for served in ({"compiles": 1}, {"direct_hits": 1}):
        assert project.run().served == served
        report = saved(project)
        assert (report["distinct_graphs"], report["in_graphs"]["operators"]) == (3, 3 + 3 + 2)
        assert (report["in_graphs"]["flops"], report["captured"]["flops"]) == (4 * PRODUCT, 1)
        assert report["compile_seconds"] == 0 and "did not see" in report["notes"][0]


def test_stored_formulas_agree_with_a_count_of_every_node(project):
    project.write("""
        from preheat.record.trace import figures
        layers = nn.Sequential(*(nn.TransformerEncoderLayer(8, 2, width, batch_first=True) for width in (16, 16, 24)))
        checked = []

        def checking(graph, inputs):
            found, cost = figures.of_graph(graph), preheat.fx.measure(graph)
            sizes = dict(zip(sorted(found.sizes), (3, 11), strict=True))
            at = cost.at(sizes)
            checked.append([eval(it, {"math": __import__("math")}, sizes) for it in (found.flops, found.bytes)])
            assert checked[-1] == [at.flops, at.bytes] and at.flops > 0
            return graph

        torch.compile(lambda x: layers(x * x)[:, 1:], backend=checking, dynamic=True, fullgraph=True)(data(2, 5, 8))
        assert len(checked) == 1
    """).run()


def test_failure_to_count_costs_no_entry(project):
    project.write(
        """
        import preheat.fx
        preheat.fx.measure = None
        fast = torch.compile(lambda x: x @ x.T)
        x = data(8, 16)
        with preheat.report.measure() as report:
            fast(x)
        assert report.in_graphs.flops == PRODUCT // 2, report
    """.replace("PRODUCT", str(PRODUCT))
    )
    assert project.run().served == {"compiles": 1}
    assert project.run().served == {"direct_hits": 1}


def test_misses_limits_and_unknown_operators_are_named(project):
    project.write("""
        def missing(x):
            return x.sin()

        def varying(x, name):
            return x.cos() * len(name)

        x = data(4)
        torch._dynamo.config.recompile_limit = 1
        with preheat.report.measure() as report:
            limited = torch.compile(varying, backend="eager")
            limited(x, "a"), limited(x, "bb")
            preheat.compile(missing, on_miss="eager")(x)
            torch.fft.fft(x)
        report.save("report.json")
    """).run()
    report = saved(project)
    rows = by_source(report)
    assert rows["return x.sin()"]["kind"] == "miss"
    assert "recompile limit" in rows["return x.cos() * len(name)"]["reason"]
    assert report["uncounted"] == ["aten::fft_fft"]


def test_line_gets_neither_the_break_of_a_namesake_nor_the_miss_of_another_frame(project):
    project.write("""
        class Looping(nn.Module):
            def forward(self, x):
                for _ in range(2):
                    x = x.cos()
                    torch._dynamo.graph_break()
                return x

        class Plain(nn.Module):
            def forward(self, x):
                return x.tan()

        def deep(x, depth):
            return deep(x, depth - 1) if depth else x.sin()

        x, plain, layer = data(4), torch.compile(Plain(), backend="eager"), nn.Softplus()
        torch._dynamo.eval_frame.skip_code(Plain.forward.__code__)
        with preheat.report.measure() as report:
            torch.compile(Looping(), backend="eager")(x)
            preheat.compile(lambda x: deep(x, 9), on_miss="eager")(x)
            preheat.compile(layer, on_miss="eager")(x)
            plain(x)
        report.save("report.json")
    """).run()
    rows = by_source(saved(project))
    assert rows["x = x.cos()"]["cause"]["source"] == "torch._dynamo.graph_break()"
    assert rows["return x.tan()"]["reason"] == "Left to eager without a graph break"
    missed = {name for row in rows.values() if row["kind"] == "miss" for name in row["calls"]}
    assert missed == {"aten::sin", "aten::softplus"}


def test_report_quotes_no_environment_value_and_counts_no_sparse_product_as_dense(project):
    project.write("""
        def model(x):
            torch._dynamo.graph_break(msg=os.environ["TOKEN"])
            return x

        def looping(x):
            for _ in range(2):
                x = model(x.cos())
            return x

        x, eye = data(8, 16), torch.eye(8)
        with preheat.report.measure() as report:
            torch.compile(looping, backend="eager")(x)
            eye @ x, eye.to_sparse() @ x, torch.mm(eye.to_sparse_csr(), x)
        report.save("report.json")
    """).run(TOKEN="open-sesame-1234")
    report = saved(project)
    assert "sesame" not in json.dumps(report) and "$TOKEN" in by_source(report)["x = model(x.cos())"]["detail"]
    assert report["total"]["flops"] == PRODUCT // 2
    assert report["uncounted"] == ["aten::matmul (sparse)", "aten::mm (sparse)"]


def test_sizes_are_those_of_the_block_and_tell_variants_apart(project):
    project.write("""
        w = nn.Parameter(data(16, 16), requires_grad=False)
        fast = torch.compile(lambda x: x @ w)
        for _ in range(5):
            fast(data(8, 16))
        with preheat.report.measure() as report:
            fast(data(8, 16))
            with preheat.report.measure() as inner:
                fast(data(24, 16))
            fast(data(12, 16))
        report.save("report.json")
        assert not inner.histograms
    """).run()
    report = saved(project)
    assert list(report["histograms"].values()) == [{"x.size(0)": [[8, 1], [12, 1], [24, 1]]}]
    assert {graph["calls"]: graph["inputs"] for graph in report["graphs"]} == {
        1: [{"dtype": "float32", "least": [8, 16], "most": [8, 16]}],
        2: [{"dtype": "float32", "least": [12, 16], "most": [24, 16]}],
    }


def test_outer_report_outlives_an_inner_one_that_meets_a_profiler_or_cannot_start(project):
    project.write("""
        import time
        from unittest import mock
        from preheat.report import measurement
        x, profile, refused = data(4), torch.profiler.profile(), []

        def try_inner():
            try:
                with preheat.report.measure():
                    pass
            except Exception as error:
                refused.append(type(error).__name__)
            time.sleep(0.01)

        with preheat.report.measure() as report:
            x.sin()
            with torch.profiler.profile():
                try_inner()
            time.sleep(0.01)
            x.cos()
            with preheat.report.measure():
                profile.start()
            x.neg()
            profile.stop()
            time.sleep(0.01)
            x.tan()
            with mock.patch.object(measurement.Meter, "wrap_new_graphs", side_effect=[KeyError, None]):
                try_inner()
            x.exp()
        report.save("report.json")
        assert refused == ["ReportError", "KeyError"] and [event.name for event in profile.events()] == ["aten::neg"]
        assert sys.gettrace() is None and not torch.autograd._profiler_enabled()
    """).run()
    report = saved(project)
    assert by_source(report).keys() == {"x.sin()", "x.cos()", "x.tan()", "x.exp()"}
    assert report["notes"] == ["What ran under the program's own torch.profiler was not measured."]


def test_checkpoints_functions_and_library_loops_are_counted_once(project):
    project.write("""
        from torch.utils.checkpoint import checkpoint
        from preheat.report import measurement
        sys.path.append(os.path.abspath("site-packages"))
        import library

        class Product(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x @ w)
            backward = staticmethod(lambda ctx, gradient: gradient @ w)

        measurement.BATCH_NANOSECONDS, measurement.MAX_OVERDUE_STEPS = 1_000_000, 400
        x, w = data(8, 16).requires_grad_(), data(16, 16)
        fast = torch.compile(nn.Linear(16, 16).requires_grad_(False), backend="aot_eager")
        checkpoint(fast, x, use_reentrant=True).sum().backward()
        with preheat.report.measure() as report:
            y = checkpoint(fast, x, use_reentrant=True)
            Product.apply(y).sum().backward()
            library.loop(w)
        report.save("report.json")
    """)
    (project.folder / "site-packages").mkdir()
    (project.folder / "site-packages/library.py").write_text(
        "import time\ndef step(w): time.sleep(0.001), w.sin()\ndef loop(w):\n  for _ in range(600):\n    step(w)"
    )
    project.run()
    report = saved(project)
    (graph,) = report["graphs"]
    assert (graph["name"], graph["calls"]) == ("torch.nn.modules.linear.Linear", 2)
    assert report["total"]["flops"] == 5 * PRODUCT and report["in_graphs"]["flops"] == 3 * PRODUCT
    assert by_source(report)["library.loop(w)"]["calls"] == {"aten::sin": 600} and not report["notes"]


def test_long_program_is_added_up_in_batches(project):
    project.write("""
        from preheat.report import profiler, measurement
        measurement.BATCH_NANOSECONDS = measurement._RETRY_NANOSECONDS = 0
        sizes, stop = [], profiler.stop

        def stopping(on_gpu):
            batch = stop(on_gpu)
            sizes.append(len(batch.roots))
            return batch

        profiler.stop = stopping
        w = data(16, 16).requires_grad_()
        x, fast = data(8, 16), torch.compile(lambda x: x @ w, backend="eager")
        with preheat.report.measure() as report, torch.profiler.record_function("all of it"):
            for _ in range(100):
                y = fast(x)
                y = y @ w
                y.sum().backward()
        report.save("report.json")
        assert len(sizes) > 100 and max(sizes) < 50, sizes
    """).run()
    report = saved(project)
    assert (report["graph_calls"], report["in_graphs"]["flops"]) == (200, 200 * PRODUCT)
    assert by_source(report)["y = y @ w"]["calls"] == {"aten::matmul": 100, "MmBackward0": 100}
    assert by_source(report)["y = y @ w"]["flops"] == 300 * PRODUCT and not report["notes"]


def test_call_with_no_safe_pause_stops_the_profiler_and_says_so_and_passes_no_gate(project, capsys):
    project.write("""
        from preheat.report import measurement
        measurement.BATCH_NANOSECONDS, measurement.MAX_OVERDUE_STEPS = 0, 100

        @torch.compiler.disable
        def long(x):
            for _ in range(1000):
                x = x + 1
            return x

        fast, x = torch.compile(lambda x: long(x.sin()).cos(), backend="eager"), data(2)
        fast(x)
        with preheat.report.measure() as report:
            fast(x)
        report.save("report.json")
    """).run()
    report = saved(project)
    assert 0 < by_source(report)["x = x + 1"]["operators"] < 100 and "to bound memory" in report["notes"][0]
    assert cli.main(["report", "--fail-under", "0.01", "--combine", str(project.folder / "report.json")]) == 1
    assert "part of the run was not measured" in capsys.readouterr().err


def test_report_lives_with_profilers_threads_forks_errors_and_other_reports(project):
    project.write("""
        import threading, time
        x = data(8, 16)
        fast = torch.compile(lambda x: x.exp(), backend="eager")

        def refusal():
            try:
                with preheat.report.measure():
                    pass
            except preheat.report.ReportError as error:
                print(error)

        with torch.profiler.profile():
            refusal()
        try:
            with preheat.report.measure() as outer:
                x.sin()
                with preheat.report.measure() as inner:
                    x.cos()
                with torch.profiler.profile() as profile:
                    x.tan()
                time.sleep(0.01)
                fast(x)
                for target, args in ((refusal, ()), (fast, (x,))):
                    thread = threading.Thread(target=target, args=args)
                    thread.start(), thread.join()
                if (child := os.fork()) == 0:
                    with preheat.report.measure() as own:
                        x.neg()
                    os._exit(own.total.operators + 6)
                assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
                raise KeyError
        except KeyError:
            pass
        assert [event.name for event in profile.events()] == ["aten::tan"]
        inner.save("inner.json"), outer.save("outer.json")
    """)
    run = project.run()
    assert "inside torch.profiler" in run.stdout and "on another thread" in run.stdout
    outer = saved(project, "outer.json")
    assert by_source(saved(project, "inner.json")).keys() == {"x.cos()"}
    assert by_source(outer).keys() == {"x.sin()", "x.cos()"} and outer["graph_calls"] == 1
    assert ["other threads" in outer["notes"][0], "torch.profiler" in outer["notes"][1]] == [True, True]
    assert outer["ranks"][0]["runs"] == 1


def test_forked_child_can_exit_as_usual_during_a_report_and_after_it(project):
    project.write("""
        import atexit, ctypes, signal, time
        def child_status():
            if (child := os.fork()) == 0:
                signal.alarm(60)
                atexit.register(ctypes.CDLL(None).puts, b"from C")
                sys.exit(3)
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        with preheat.report.measure():
            time.sleep(0.1)  # for the profiler's own thread to begin waiting
            assert child_status() == 3
        assert child_status() == 3
    """)
    assert project.cli("run", "app.py").stdout.count("from C") == 2


def test_every_graph_that_was_compiled_with_no_report_has_its_figures_in_a_later_one(project):
    project.write("""
        def first(x, w): return x @ w
        def second(x, w): return (x @ w @ w).sin().cos()
        x, w = data(8, 16), data(16, 16)
        with preheat.report.measure() if VERSION else __import__("contextlib").nullcontext() as report:
            for each in (first, second): torch.compile(each)(x, w)
        if VERSION: report.save("report.json")
    """).run()
    assert project.run(VERSION=1, compiler=False).served == {"direct_hits": 2}
    report = saved(project)
    assert (sorted(graph["operators"] for graph in report["graphs"]), report["notes"]) == ([1, 4], [])


def test_command_measures_a_warm_start_without_dynamo_and_gates(project):
    project.write("""
        x, w = data(8, 16), data(16, 16)
        fast = torch.compile(lambda x: x @ w @ w @ w, dynamic=True)
        print(sys.argv[1:], (fast(x) @ w).shape)
        import atexit
        atexit.register(lambda: print("imported", {"torch._dynamo", "sympy"} & set(sys.modules)))
    """).run()
    outputs = ("-o", "out/page.html", "--json", "report.json", "--csv", "report.csv")
    run = project.cli("report", *outputs, "--fail-under", "0.8", "app.py", "--json", compiler=False, check=False)
    assert (
        run.status == 1 and run.stderr == "preheat: graphs captured 75.0% of the FLOPs, and --fail-under asks for 80%\n"
    )
    assert run.served == {"direct_hits": 1} and "['--json']" in run.stdout and "imported set()" in run.stdout
    assert "75.0%" in run.stdout and saved(project)["captured"]["flops"] == 0.75
    assert "75.0%" in (project.folder / "out/page.html").read_text()
    assert (project.folder / "report.csv").read_text().startswith("section,")


@pytest.mark.parametrize(("source", "status"), [("raise SystemExit(3)", 3), ("pass", 1)])
def test_program_without_torch_gives_no_report_and_fails(project, source, status):
    (project.folder / "plain.py").write_text(source)
    run = project.cli("report", "--json", "report.json", "plain.py", check=False)
    assert run.status == status and "did not import torch" in run.stderr
    assert not (project.folder / "report.json").exists()


def test_ranks_under_torchrun_make_one_report(project):
    project.write("""
        x, w = data(8, 16), data(16, 16)
        torch.set_num_threads(1)
        y = torch.compile(lambda x: x @ w)(x)
        if os.environ.get("RANK") == "1":
            y @ w
    """).run()
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-conf=store_type=file", f"--rdzv-endpoint={project.root}/meeting", "--local-addr=127.0.0.1"]
    command = ["-m", "preheat", "report", "-o", "job.html", "--json", "report.json", "app.py"]
    environment = project.environment(TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1)
    run = subprocess.run(torchrun + command, cwd=project.folder, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    report = saved(project)
    assert [(it["job"], it["rank"], it["hits"], it["captured"]["flops"]) for it in report["ranks"]] == [
        ("app", 0, 1, 1),
        ("app", 1, 1, 0.5),
    ]
    assert (report["captured"]["flops"], report["distinct_graphs"], report["graph_calls"]) == (2 / 3, 1, 2)
    assert run.stdout.count("By rank") == 1 and "By rank" in (project.folder / "job.html").read_text()
    assert sorted(file.name for file in project.folder.iterdir()) == ["app.py", "job.html", "report.json"]
