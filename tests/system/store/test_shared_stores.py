"""Real compiled code through remote stores, signatures, a read-only image and a forking server."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

import pytest
from support.servers import HOST, broken_server, fake_server, free_port, serving

import preheat
from preheat.entry import target
from preheat.entry.records import Entry
from preheat.store import DirectoryStore, Signer, copy, open_store
from preheat.store.cache import Cache

PROGRAM = """
def f(x): return x + 1
def run(compile): return compile(f)(data(4))
"""
NOBODY = 54321


@pytest.mark.parametrize("kind", ["directory", "redis", "s3"])
def test_new_machine_with_no_compiler_gets_direct_hits_from_the_remote(project, empty_remote, kind):
    remote = empty_remote(kind) | {"timeout": 30}
    built = project.write(PROGRAM).run(**remote)
    assert built.served == {"compiles": 1} and built.report["remote_failures"] == {}
    run = project.run(compiler=False, dir=project.root / "new", **remote)
    assert (run.served, run.report["remote_hits"], run.report["traced"]) == ({"direct_hits": 1}, 1, 0)


def test_local_hit_touches_no_network_from_start_to_exit(project):
    project.write(PROGRAM).run()
    requests = []
    with fake_server(requests.append) as port:
        run = project.cli("run", "app.py", compiler=False, remote=f"redis://{HOST}:{port}")
    assert (run.served, requests, run.stderr) == ({"direct_hits": 1}, [], "")


def test_stalled_server_costs_a_start_one_timeout_and_one_warning(project):
    with broken_server("redis", "stalling") as variables:
        run = project.write(PROGRAM).run(strict=0, timeout=0.3, **variables)
    assert (run.served, run.report["remote_failures"], len(run.warnings)) == ({"compiles": 1}, {"timeout": 1}, 1)
    assert run.misses == {"remote": 1} and "did not answer within 0.3 s" in project.why()


def test_unsigned_code_is_a_miss_of_its_own_and_none_of_it_is_loaded(project):
    signer = Signer.generate()
    signer.save(project.root / "key")
    project.write(PROGRAM).run()
    run = project.run(trusted_keys=signer.public_key, signing_key=project.root / "key", strict=0)
    assert (run.served, run.misses, run.report["kernels_built"]) == ({"compiles": 1}, {"untrusted": 1}, 1)
    assert len(run.warnings) == 1 and "not signed by a trusted key" in project.why()
    assert project.run(trusted_keys=signer.public_key, compiler=False).served == {"direct_hits": 1}


@pytest.mark.skipif(not target.LEVELS["x86-64-v3"] <= target.cpu_features(), reason="needs an x86-64-v3 CPU")
def test_store_in_an_image_serves_any_user_and_thread_count(project):
    """As root, the program becomes another user, who may not be able to read this checkout."""
    project.write(f"""
        if VERSION and os.geteuid() == 0:
            import importlib, pkgutil
            for name in ("runtime", "record", "store", "bundle", "profile", "host"):
                package = importlib.import_module(f"preheat.{{name}}")
                for module in pkgutil.walk_packages(package.__path__, f"{{package.__name__}}."):
                    importlib.import_module(module.name)
            os.setgroups([]), os.setgid({NOBODY}), os.setuid({NOBODY})
        torch.set_num_threads(2 - VERSION)
        def f(x): return (x * 2).sum(1)
        def run(compile): return compile(f)(torch.ones(600, 600))
    """)
    project.run(target="x86-64-v3")
    with tempfile.TemporaryDirectory() as top:
        image, above = Path(shutil.copytree(project.store, Path(top, "image"))), Path(top, "above")
        above.mkdir(0o700)
        Path(top).chmod(0o755)
        if os.geteuid() == 0:
            os.chown(above, NOBODY, NOBODY)
        subprocess.run(["chmod", "-R", "a+rX,a-w", image], check=True)
        before = list(DirectoryStore(image).scan())
        for tiers in ({"dir": image}, {"dir": above, "remote": image}):
            run = project.run(compiler=False, VERSION=1, TORCHINDUCTOR_CACHE_DIR=above / "torch", **tiers)
            assert run.served == {"direct_hits": 1}
        assert run.report["remote_hits"] == 1 and list(DirectoryStore(image).scan()) == before
        assert any(entry.program for _, entry in Cache(DirectoryStore(above, trusted=True)).every(Entry))


def test_gunicorn_workers_get_remote_hits_after_their_parent_did(project, machines, empty_remote):
    variables = empty_remote("s3") | {"timeout": 60}
    project.write("""
        import served
        served.second(data(4))
        --- served.py
        first, second = preheat.compile(lambda x: x + 1), preheat.compile(lambda x: x + 2)
        first(data(4))
        def application(environ, start_response):
            same(second(data(4)), data(4) + 2)
            start_response("200 OK", [])
            return [json.dumps(vars(preheat.stats()) | {"parent": os.getppid()}).encode()]
    """).run()
    machines.use({name: text for name, text in variables.items() if name.isupper()})
    copy(DirectoryStore(project.store), open_store(variables["PREHEAT_REMOTE"]))
    port = free_port()
    command = [sys.executable, "-m", "gunicorn", "--preload", "--workers", 2, "--timeout", 120]
    environment = project.environment(compiler=False, dir=project.root / "new", HOME=project.root, **variables)
    with serving(
        [*command, "--bind", f"{HOST}:{port}", "served:application"], port, env=environment, cwd=project.folder
    ) as server:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        stats = json.load(direct.open(f"http://{HOST}:{port}", timeout=120))
    assert (stats["direct_hits"], stats["remote_hits"], stats["misses"], stats["parent"]) == (2, 2, {}, server.pid)
    assert server.returncode == 0


def test_doctor_checks_the_remote_and_the_keys_and_shows_no_password(project, redis_url):
    Signer.generate().save(project.root / "key")
    options = {"signing_key": project.root / "key", "trusted_keys": "absent.pub", "timeout": 30, "check": False}
    run = project.cli("doctor", "--json", remote=redis_url.replace("//", "//nobody:hunter2@"), **options)
    found = {each["subject"]: each for each in run.json}
    assert [found[subject]["state"] for subject in ("remote", "signing", "trust")] == ["problem", "ok", "problem"]
    assert "refused the credentials" in found["remote"]["text"] and "hunter2" not in run.stdout + run.stderr
    assert run.status == 1 and preheat.__version__ in found["preheat"]["text"]


def test_of_many_configurations_of_one_class_the_likeliest_is_tried_first(project):
    project.write("""
        from preheat.replay.guards import bind
        class Model(nn.Module):
            def forward(self, x): return x + 1 if self.mode != "other" else x
        tried, real = [], bind.bind
        bind.bind = lambda *arguments: tried.append(1) or real(*arguments)
        for number in range(6):
            torch.compiler.reset()
            model = Model()
            model.mode = str(number)
            same(torch.compile(model)(data(4)), data(4) + 1)
        assert not VERSION or len(tried) == 6, tried
    """).run()
    assert project.run(compiler=False, VERSION=1).served == {"direct_hits": 6}
