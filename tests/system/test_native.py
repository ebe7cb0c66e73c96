"""Native code says what it assumes of the machine, and code from a failed vector probe is not stored."""

import os
import shutil
import signal
import types

import msgspec
import pytest
from support import finish

from preheat.entry import target

pytestmark = pytest.mark.skipif(not target.LEVELS["x86-64-v3"] <= target.cpu_features(), reason="needs x86-64-v3")

FLEX = """
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention
    torch.set_num_threads(int(os.environ["THREADS"]))
    if "OLD" in os.environ:  # As the first release did, leave the thread count out of the target.
        from preheat.record.cpu.kernels import KernelCache
        target_of = KernelCache.target_of
        KernelCache.target_of = lambda self, digests, fixed_threads: target_of(self, digests, False)
    def f(q, k, v, mask): return flex_attention(q, k, v, block_mask=mask)
    def causal(b, h, i, j): return i >= j
    mask = create_block_mask(causal, None, None, 128, 128, device="cpu")
    qkv = [data(2, 4, 128, 16, seed=seed) for seed in range(3)]
    with torch.no_grad():
        same(torch.compile(f)(*qkv, mask), F.scaled_dot_product_attention(*qkv, is_causal=True))
"""

# Gives each trace the order that confirms an entry.
CONFIRMING = """
    if "MAY_BUILD" in os.environ:
        from preheat.record.compiler import Compiler
        from preheat.replay.lookup import Candidates
        trace, flags = Compiler.trace, {"is_confirming": True, "may_build": os.environ["MAY_BUILD"] == "True"}
        Compiler.trace = lambda *given: trace(*given[:-1], dataclasses.replace(given[-1], **flags))
        Candidates.matches = lambda *given: iter(())
"""

TRAINING = """
    torch.set_num_threads(int(os.environ.get("THREADS", 2)))
    def f(x, y): return (x.<<sin||cos>>() + y).relu()
    def run(compile):
        x = data(4, 16, 256).requires_grad_()
        (result := compile(f)(x, data(16, 1))).sum().backward()
        return result, x.grad
"""


def forget(project, *kinds):
    for kind in kinds:
        shutil.rmtree(project.store / "v1" / kind)


def test_template_kernel_is_kept_to_its_thread_count(project):
    portable = {"target": "x86-64-v3"}
    project.write(FLEX).run(THREADS=2, **portable)
    assert project.run(THREADS=2, compiler=False).served == {"direct_hits": 1}
    run = project.run(THREADS=3, **portable)
    assert (run.served, run.misses, run.report["kernels_built"]) == ({"compiles": 1}, {"target": 1}, 1)
    assert "a thread count of 2, and the count here is 3" in project.why()
    forget(project, "entries", "graphs")
    project.run(THREADS=2, OLD=1, **portable)
    forget(project, "entries")
    assert project.run(THREADS=3, **portable).served == {"compiles": 1}


FAILING_PROBE = """
    from torch._inductor import cpu_vec_isa
    from preheat.record.cpu import vectors
    vectors._forget_probes()
    check_build = cpu_vec_isa.VecISA.check_build
    cpu_vec_isa.VecISA.check_build = lambda *given: False
    def f(x): return x.exp().sum(-1)
    def g(x): return x.exp().sum(-1)
    same(torch.compile(f)(data(4, 64)), f(data(4, 64)))
    if VERSION:
        cpu_vec_isa.VecISA.check_build = check_build
        same(torch.compile(g)(data(4, 64)), g(data(4, 64)))
"""


def test_nothing_is_stored_after_a_failed_probe_until_another_passes(project):
    run = project.write(FAILING_PROBE).run(target="x86-64-v3")
    assert (run.served, project.files("graphs", "kernels", "blobs")) == ({"compiles": 1}, [])
    assert "failed its test for this CPU's avx2 instructions" in project.why()
    assert project.run(VERSION=1, target="x86-64-v3").served == {"compiles": 2}
    assert [len(project.files(kind)) for kind in ("graphs", "kernels")] == [1, 1]
    assert project.run(VERSION=1, target="x86-64-v3").served == {"graph_hits": 1, "direct_hits": 1}


def test_probe_that_was_cut_short_on_disk_is_built_again(project):
    project.write("""
        from torch._inductor.cpp_builder import CppBuilder
        from preheat.record.cpu import precompiled_header, vectors
        build = CppBuilder.build
        def cut_short(builder):
            CppBuilder.build = build
            open(builder.get_target_file_path(), "w").close()
        CppBuilder.build = cut_short
        vectors._forget_probes()
        precompiled_header.begin()
        assert vectors.failure() and vectors.probe() and not vectors.failure()
    """).run(TORCHINDUCTOR_CACHE_DIR=project.root / "torch")


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="the header is built ahead only on a second core")
def test_interrupt_ends_the_build_of_the_header_and_leaves_no_part_of_it(project):
    compiler = project.folder / "g++"
    compiler.write_text(
        '#!/bin/sh\ncase "$*" in *c++-header*) ;; *) exec g++ "$@";; esac\n'
        'case "$*" in *" -E "*) exec g++ "$@";; esac\n'
        'for last; do :; done; echo cut > "$last"; echo $$ > compiler.pid; kill -INT $PPID; exec sleep 1000\n'
    )
    compiler.chmod(0o755)
    project.write("""
        import signal, time
        from preheat.record.cpu import precompiled_header
        signal.signal(signal.SIGINT, signal.default_int_handler)
        precompiled_header.begin()
        while True: time.sleep(0.05)  # Another thread may take the signal, which would not end a longer wait.
    """)
    variables = {"CXX": compiler, "TORCHINDUCTOR_CACHE_DIR": project.root / "torch", "TMPDIR": project.root}
    run = finish(project.start("run", "app.py", TORCHINDUCTOR_COMPILE_THREADS=2, **variables))
    assert run.status in (-signal.SIGINT, 128 + signal.SIGINT), run.stderr
    assert list(project.root.rglob("*.h")) and not list(project.root.rglob("*.gch*"))
    with pytest.raises(ProcessLookupError):
        os.kill(int((project.folder / "compiler.pid").read_text()), 0)


@pytest.mark.parametrize(("label", "threads"), [("native", 2), ("x86-64-v3", 3)])
def test_confirming_trace_takes_its_kernels_from_the_store(project, label, threads):
    assert project.write(CONFIRMING + TRAINING).run(target=label).report["kernels_built"] == 2
    serving = {"THREADS": threads, "compiler": False}
    graphs = project.files("graphs")
    assert project.run(MAY_BUILD=False, **serving).served == {"graph_hits": 1}
    assert project.files("graphs") == graphs
    forget(project, "graphs")
    run = project.run(MAY_BUILD=True, **serving)
    assert (run.served, run.report["kernels_built"], len(project.files("graphs"))) == ({"graph_hits": 1}, 0, 1)


def test_confirming_trace_builds_a_missing_kernel_only_if_it_may(project):
    project.write(CONFIRMING + TRAINING).run()
    stored = project.files("entries", "graphs", "kernels")
    project.write(CONFIRMING + TRAINING, version=1)
    for may_build, compiler in ((True, False), (False, True)):
        assert project.run(MAY_BUILD=may_build, compiler=compiler, strict=0).served == {"eager_fallbacks": 1}
    assert project.files("entries", "graphs", "kernels") == stored
    assert project.run(MAY_BUILD=True).served == {"compiles": 1}


@pytest.fixture
def machine(monkeypatch):
    """A CPU that exists only as the answers that preheat gets about it."""
    cpu = types.SimpleNamespace(flags=set(), fp16=False, grants=True, asked=0, bits=0)

    def init_amx():
        cpu.asked += 1
        return cpu.grants

    cpu._init_amx, cpu._is_amx_fp16_supported = init_amx, lambda: cpu.fp16
    cpu.get_capabilities = lambda: {"sve_max_length": cpu.bits}
    monkeypatch.setattr(target, "_torch", lambda: types.SimpleNamespace(cpu=cpu))
    monkeypatch.setattr(target, "cpu_features", lambda: frozenset(cpu.flags))
    monkeypatch.setattr(target, "sve_bits", lambda: cpu.bits)
    return cpu


def shortfall(needs):
    return " ".join(target.shortfalls(needs, needs.torch))


def test_amx_code_asks_for_permission_and_names_the_hidden_feature(machine):
    from preheat.record.cpu import assumptions, kernels

    machine.flags, machine.fp16 = {"avx2", "amx_tile"}, True
    needs = kernels.current_target([b""])
    assert (needs.cpu, target.requirements(needs)) == (("amx_fp16", "amx_tile", "avx2"), ["amx-permission"])
    machine.asked = 0
    assert (shortfall(needs), machine.asked) == ("", 1)
    machine.fp16 = False
    assert "lacks amx_fp16" in shortfall(needs)
    old = msgspec.structs.replace(needs, cpu=("amx_tile", "avx2"))
    assert assumptions.are_unrecorded(old, [b"\x7fELF\xc4\xe2\x6b\x5c\xc1"])
    assert not assumptions.are_unrecorded(old, [b"\x7fELF\xc4\xe2\x6a\x5c\xc1"])
    machine.grants = False
    assert "does not let this process use AMX" in shortfall(old)
    assert shortfall(kernels.current_target([b""])) == ""


def test_sve_code_is_kept_to_its_vector_length(machine):
    from preheat.record.cpu import kernels

    machine.flags, machine.bits = {"asimd", "sve"}, 256
    needs = kernels.current_target([b""])
    old = msgspec.structs.replace(needs, sve_bits=0)
    assert (target.requirements(needs), shortfall(needs), shortfall(old)) == (["sve-length"], "", "")
    machine.flags, machine.bits = {"asimd", "sve", "sve2"}, 128
    assert "SVE vectors of 256 bits, and here they have 128" in shortfall(needs)
    assert "another kind of CPU" in shortfall(old)


@pytest.mark.table
def test_cpp_wrapper_trains_from_stored_code_until_it_is_edited(project):
    source = """
        @torch.library.custom_op("own::twice", mutates_args=())
        def twice(x: torch.Tensor) -> torch.Tensor: return x * 2
        twice.register_fake(lambda x: torch.empty_like(x))
        def f(x, w): return (twice(x) @ w + torch.tensor([1.0, 2, 3, 4, 5, 6, 7, 8, 9])).<<sin||cos>>(), x.size(0) * 2
        def run(compile):
            fast, w = compile(f, dynamic=True, options={"cpp_wrapper": True}), data(4, 9).requires_grad_()
            results = [fast(data(size, 4), w) for size in (3, 5)]
            results[1][0].sum().backward()
            return results, w.grad
    """
    assert project.write(source).run().served == {"compiles": 1}
    warm = project.run(compiler=False, dynamo=False)
    assert (warm.served, warm.report["traced"]) == ({"direct_hits": 1}, 0), project.why()
    assert project.cli("ls", "--json").json[0]["requires"] == ["cpp-wrapper"]
    assert project.write(source, version=1).run(on_miss="eager").served == {"eager_fallbacks": 2}


def test_kernel_is_asked_of_the_compiler_once_and_before_the_rest_of_its_graph_is_generated(project):
    project.write("""
        from torch._inductor.codecache import CppCodeCache
        from torch._inductor.codegen.cpp import CppScheduling
        from preheat.record.cpu import precompiled_header
        precompiled_header.begin = lambda: None
        torch._inductor.config.compile_threads = 2
        steps, load, define = [], CppCodeCache.load_async.__func__, CppScheduling.define_kernel
        CppCodeCache.load_async = classmethod(lambda *a, **k: (steps.append("build"), load(*a, **k))[1])
        CppScheduling.define_kernel = lambda *a, **k: (steps.append("source"), define(*a, **k))[1]
        def f(x): return (x.sin() @ x).cos()
        same(torch.compile(f)(data(4, 4)), f(data(4, 4)))
        print(*steps)
    """)
    run = project.run()
    assert (run.report["kernels_built"], run.stdout.splitlines()[0]) == (2, "source build source build")
    assert project.run(compiler=False).served == {"direct_hits": 1}
