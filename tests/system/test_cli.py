import json
import signal

import pytest
from support import finish
from support.profiles import shapes

from preheat import profile

SHOW = """
import json, os, sys
print(json.dumps([__name__, sys.argv, sys.path[0], "torch" in sys.modules, os.environ.get("PREHEAT_ON_MISS")]))
sys.exit(3)
"""


def test_run_keeps_argv_main_and_exit_code(project):
    (project.folder / "show.py").write_text(SHOW)
    run = project.cli("run", "--on-miss", "eager", "show.py", "--dir", "x", "-m", "--", "-h", check=False)
    assert run.status == 3
    assert run.json == ["__main__", ["show.py", "--dir", "x", "-m", "--", "-h"], str(project.folder), False, "eager"]
    as_module = project.cli("run", "-m", "show", "--help", "--", "a", check=False)
    assert as_module.json[:2] == ["__main__", [str(project.folder / "show.py"), "--help", "--", "a"]]


def test_run_lets_the_program_have_its_signals(project):
    (project.folder / "wait.py").write_text("import time\nprint('ready', flush=True)\ntime.sleep(60)")
    process = project.start("run", "wait.py")
    assert process.stdout.readline() == "ready\n"
    process.terminate()
    assert finish(process).status == -signal.SIGTERM


def test_run_keeps_the_user_s_sitecustomize(project):
    (project.root / "site").mkdir()
    (project.root / "site" / "sitecustomize.py").write_text("VALUE = 7")
    (project.folder / "show.py").write_text("import sys\nprint(sys.modules['sitecustomize'].VALUE)")
    assert project.cli("run", "show.py", PYTHONPATH=project.root / "site").stdout == "7\n"


@pytest.mark.parametrize(
    ("argv", "variables", "message"),
    [
        (["run"], {}, "nothing to run"),
        (["run", "absent.py"], {}, "cannot run absent.py: no such file"),
        (["run", "absent", "app:app"], {}, "cannot run absent: no such file, and no such program on PATH"),
        (["run", "--on-miss", "maybe", "app.py"], {}, "--on-miss: on_miss cannot be 'maybe'"),
        (["stats"], {"readonly": "perhaps"}, "PREHEAT_READONLY: readonly cannot be 'perhaps'"),
    ],
)
def test_bad_input_gets_one_line(project, argv, variables, message):
    run = project.cli(*argv, check=False, **variables)
    assert run.status == 2 and message in run.stderr and run.stderr.count("\n") == 1


def test_commands_on_an_empty_store_create_nothing(project):
    assert "no entries" in project.cli("ls").stdout
    assert "No misses" in project.cli("why").stdout
    assert project.cli("stats", "--json").json["direct_hits"] == 0
    assert "0 objects checked" in project.cli("verify").stdout
    assert not project.store.exists()


def test_stats_ls_why_and_doctor_tell_what_happened(project):
    project.write(
        "def f(x): return x + 1\ndef run(compile): return compile(f)(data(4).to((torch.float32, torch.int64)[VERSION]))"
    )
    for version in (0, 0, 1):
        project.run(VERSION=version)
    stats = project.cli("stats", "--json").json
    assert (stats["direct_hits"], stats["compiles"], stats["misses"]) == (1, 2, {"new": 1, "input": 1})
    assert stats["seconds_saved"] > 0 and stats["store_bytes"] == sum(file.stat().st_size for file in project.files())
    assert ["direct", "hits", "1"] in [line.split() for line in project.cli("stats").stdout.splitlines()]
    assert sorted(entry["inputs"][0] for entry in project.cli("ls", "--json").json) == ["x: float32[4]", "x: int64[4]"]
    assert project.cli("ls").stdout.count("app.f") == 2
    assert "argument x has dtype int64 (stored: float32)" in project.cli("why", "-n", "1").stdout
    findings = {each["subject"]: each for each in project.cli("doctor", "--json", compiler=False).json}
    assert findings["compiler"]["state"] == "note" and findings["entries"]["text"] == "2 of 2 can run here"
    project.store.chmod(0o777)
    refused = project.cli("doctor", check=False)
    assert refused.status == 1 and "trust_dir" in refused.stdout
    assert json.loads(project.cli("stats", "--trust-dir", "--reset", "--json").stdout)["compiles"] == 0


def test_profile_commands_import_merge_export_and_reset(project):
    for name, sizes in (("a", (2, 3)), ("b", (2, 5))):
        profile.write(shapes({sizes: 4}, run=name, rank="ab".index(name)), project.folder / f"{name}.json")
    (project.folder / "bad.json").write_text("{")
    refused = project.cli("profile", "import", "a.json", "bad.json", check=False)
    assert refused.status == 1 and "bad.json: line 1" in refused.stderr and not project.files()
    project.cli("profile", "import", "a.json", "b.json", "a.json")
    project.cli("profile", "export", "all.json")
    merged = project.cli("profile", "merge", "b.json", "a.json").stdout
    assert merged == (project.folder / "all.json").read_text() and json.loads(merged)["job"] == "app"
    shown = project.cli("profile", "show").stdout
    assert "app.f: 8 calls on 2 ranks" in shown and "[2, ?]" in shown and shown.count("50%") == 2
    assert [it["inputs"] for it in project.cli("profile", "plan", "--rank", "1", "--json").json] == ["x=[2, 5]"]
    assert project.cli("profile", "export", "--dynamic-sources").stdout == "L['x']:1\n"
    assert project.cli("profile", "diff", "a.json", "--json").json[0]["uncovered"] == 0.5
    project.cli("profile", "reset")
    assert "no profiles" in project.cli("profile", "show", check=False).stderr
