"""preheat.testing."""

import inspect
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support import clean_environment
from torch._inductor import config, remote_cache

import preheat
from preheat import bundle, settings
from preheat.compat import patches
from preheat.host import stores
from preheat.testing import Counts, Sandbox, assert_no_compiles

# The names that torch gives to the switches of its caches, so that one in a later version is noticed.
# Dotted names are left out: the remote cache of CUTLASS's binaries has no back end in public builds.
SWITCH = re.compile(r"\w*_(local|remote)_(cache|pgo)|fx_graph_cache|enable_\w*autograd_cache|caching_precompile")


def wave(x):
    return x.sin() + 1


def call_wave(compile=preheat.compile):
    x = torch.arange(8.0)
    torch.testing.assert_close(compile(wave)(x), wave(x))
    return "done"


def served(stats):
    return stats.direct_hits, stats.graph_hits, stats.compiles, stats.eager_fallbacks


@pytest.mark.preheat(strict=True)
def test_a_new_machine_shares_the_remote_store_and_nothing_else(preheat_sandbox):
    sandbox = preheat_sandbox
    call_wave()
    preheat.flush()
    assert served(preheat.stats()) == (0, 0, 1, 0)
    assert sandbox.local.counts("kernels").puts == sandbox.remote.counts("kernels").puts == 1
    assert sandbox.local.keys("entries") == sandbox.remote.keys("entries") and sandbox.local.counts("entries").misses
    sandbox.reset()

    with assert_no_compiles():
        there = sandbox.on_new_machine(call_wave, compiler=False)
    assert there.value == "done" and served(there.stats) == (1, 0, 0, 0) and there.stats.remote_hits == 1
    assert sandbox.remote.counts("entries") == Counts(hits=1) and sandbox.local.counts("entries") == Counts()
    assert there.local.counts("entries").puts == 1 and served(preheat.stats()) == (0, 0, 1, 0)

    sandbox.reset()
    restarted = sandbox.on_new_machine(call_wave, compiler=False, local=there.local)
    assert served(restarted.stats) == (1, 0, 0, 0) and sandbox.remote.counts("entries") == Counts()

    for fault, cause in ((sandbox.remote.fail, "error"), (sandbox.remote.corrupt, "lying")):
        with fault() as injected, pytest.warns(preheat.PreheatWarning) as warned:
            cut_off = sandbox.on_new_machine(call_wave, compiler=False, strict=False)
        assert injected.fired and served(cut_off.stats) == (0, 0, 0, 1) and cause in cut_off.stats.remote_failures
        assert any("no C++ compiler" in str(each.message) for each in warned)


@pytest.mark.preheat(strict=True, remote=False)
def test_assert_no_compiles_names_what_was_compiled(preheat_sandbox):
    with pytest.raises(AssertionError, match=r"wave ran eagerly\s+the store had no entry"), assert_no_compiles():
        preheat_sandbox.on_new_machine(call_wave, on_miss="eager")
    with pytest.raises(AssertionError, match="wave was compiled"), assert_no_compiles():
        call_wave()
    with assert_no_compiles():
        call_wave()
    with pytest.raises(AssertionError, match="Dynamo compiled 1 graph outside the store"), assert_no_compiles():
        call_wave(lambda function: torch.compile(function, backend="eager"))

    def retrace():
        for key in preheat_sandbox.local.keys("entries"):
            preheat_sandbox.local.delete(key)
        return preheat_sandbox.on_new_machine(call_wave, local=preheat_sandbox.local, compiler=False).stats

    with pytest.raises(AssertionError, match="wave was traced again"), assert_no_compiles():
        retrace()
    with assert_no_compiles(allow_graph_hits=True):
        assert served(retrace()) == (0, 1, 0, 0)
    with pytest.raises(KeyError), assert_no_compiles():
        raise KeyError
    assert preheat_sandbox.remote.counts() == Counts()


def test_torch_s_remote_caches_are_in_memory_and_its_disk_caches_stay_behind(preheat_sandbox):
    config.fx_graph_remote_cache = True
    torch._functorch.config.enable_autograd_cache = False
    call_wave(torch.compile)
    assert preheat_sandbox.torch_remote.counts("fx_graph") == Counts(puts=1, misses=1)
    preheat_sandbox.on_new_machine(lambda: call_wave(torch.compile))
    assert preheat_sandbox.torch_remote.counts("fx_graph") == Counts(puts=1, hits=1, misses=1)
    assert preheat_sandbox.torch_remote.keys("fx_graph")[0].startswith("pt2:fx-graph")


def test_a_sandbox_can_start_with_all_of_torch_s_caches_off(monkeypatch):
    def switched_on():
        modules = (config, torch._functorch.config, torch._dynamo.config)
        named = ((module, name) for module in modules for name in module._config if SWITCH.fullmatch(name))
        return {name for module, name in named if getattr(module, name) is not False}

    def compile_twice():
        call_wave(), call_wave(torch.compile)
        return switched_on()

    # As TORCHINDUCTOR_FX_GRAPH_CACHE=1 does when torch is imported.
    monkeypatch.setattr(config._config["fx_graph_cache"], "env_value_force", True)
    before = switched_on()
    with Sandbox(torch_caches=False, strict=True) as sandbox, ThreadPoolExecutor(1) as pool:
        assert compile_twice() == pool.submit(switched_on).result() == set()
        assert not list(Path(os.environ["TORCHINDUCTOR_CACHE_DIR"]).glob("fxgraph/*/*"))
        assert sandbox.torch_local.counts() == sandbox.torch_remote.counts() == Counts()
        assert served(sandbox.on_new_machine(call_wave, compiler=False).stats) == (1, 0, 0, 0)
        config.fx_graph_remote_cache = True
        assert sandbox.on_new_machine(switched_on).value == {"fx_graph_remote_cache"}
    assert switched_on() == before >= {"fx_graph_cache", "enable_autograd_cache", "automatic_dynamic_local_pgo"}


@pytest.mark.parametrize(
    ("cache", "tier", "kind"),
    [
        ("LocalAutotuneCache", "torch_local", "autotune"),
        ("RemoteAutotuneCache", "torch_remote", "autotune"),
        ("RemoteBundledAutotuneCache", "torch_remote", "bundled_autotune"),
        ("RemoteAOTAutogradCache", "torch_remote", "aot_autograd"),
        ("RemoteDynamoPGOCache", "torch_remote", "dynamo_pgo"),
    ],
)
def test_clients_of_one_of_torch_s_caches_share_it(preheat_sandbox, cache, tier, kind):
    client = patches.CACHE_BACK_ENDS[cache].owner
    # The local one takes no id in torch 2.11.
    writer, reader = (client(*["id"] * bool(inspect.signature(client).parameters)) for _ in range(2))
    assert reader.get("key") is None
    writer.put("key", {"warps": 4})
    assert reader.get("key") == {"warps": 4}
    assert getattr(preheat_sandbox, tier).counts(kind) == preheat_sandbox.counts() == Counts(1, 1, 1)


def test_a_sandbox_ignores_the_settings_outside_and_restores_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pyproject.toml").write_text(f'[tool.preheat]\non_miss = "error"\nremote = "{tmp_path}/remote"')
    monkeypatch.setenv("PREHEAT_DIR", str(tmp_path / "real"))
    monkeypatch.setenv("PREHEAT_READONLY", "1")

    def state():
        switches = config.fx_graph_cache, remote_cache.RemoteFxGraphCache.backend_override_cls
        return (
            dict(os.environ),
            settings.layers(),
            dict(settings.layers()["flag or code"]),
            preheat.stats(),
            switches,
            bundle.kinds(),
        )

    with Sandbox():
        pass
    before = state()
    with pytest.raises(KeyError), Sandbox(tag="mine") as sandbox:
        now = settings.current()
        assert (now.on_miss, now.readonly, now.remote, now.tag) == ("compile", False, None, "mine")
        preheat.configure(verbose=True)
        config.fx_graph_cache = not config.fx_graph_cache
        bundle.register_kind("notes", restore=print)
        bundle.record("notes", "a", b"b")
        assert stores.current().local is sandbox.local
        raise KeyError
    with pytest.raises(preheat.SettingsError, match="no setting 'colour'"), Sandbox(colour="red"):
        pass
    assert state() == before and os.listdir(tmp_path) == ["pyproject.toml"]
    assert len(sandbox.remote.keys("artifacts")) == 1


def test_the_plugin_imports_torch_only_for_its_fixture_and_reports_on_failure(tmp_path):
    (tmp_path / "test_user.py").write_text(
        "import sys\n"
        "def test_light(): assert not {'torch', 'msgspec'} & set(sys.modules)\n"
        "def test_fails(preheat_sandbox):\n"
        "    preheat_sandbox.local.put('entries/a/b', b'')\n"
        "    assert False\n"
    )
    command = [sys.executable, "-m", "pytest", "-p", "preheat.testing.plugin", f"--basetemp={tmp_path}/base"]
    environment = clean_environment() | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    output = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout
    assert "1 failed, 1 passed" in output and "  entries: puts: 1, hits: 0, misses: 0\n    entries/a/b" in output
