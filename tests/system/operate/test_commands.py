"""What `run`, `build` and `report` can start. Only the last test imports torch."""

import os
import shutil
import signal
import site
import subprocess
import sys
import types
import venv
from pathlib import Path

import pytest

import preheat
from preheat.errors import SettingsError
from preheat.host import jobs
from preheat.launch import command

PROBE = "import sys\nprint('preheat.runtime.install' in sys.modules, *sys.argv[1:])\n"
PYTHON = sys.executable


def write(file, content, mode=0o755):
    file = Path(file)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content.encode())
    file.chmod(mode)
    return file


@pytest.mark.parametrize(
    ("name", "content", "mode", "line"),
    [
        ("app.py", "#!/bin/sh\n", 0o755, [PYTHON, "app.py"]),
        ("serve", "import sys\n", 0o644, [PYTHON, "serve"]),
        ("serve", "import sys\n", 0o755, [PYTHON, "serve"]),
        ("serve", "#!/usr/bin/python3\n", 0o755, [PYTHON, "serve"]),
        ("serve", "#!/usr/bin/env -S python3 -u\r\n", 0o755, [PYTHON, "serve"]),
        ("serve", "#!/bin/sh\n", 0o755, ["./serve"]),
        ("my serve", "#!/bin/sh -e\n", 0o644, ["/bin/sh", "-e", "my serve"]),
        ("serve.sh", "true\n", 0o644, [shutil.which("bash"), "serve.sh"]),
        ("serve", "exec python app.py\n", 0o755, [shutil.which("bash"), "serve"]),
        ("serve", "\x7fELF\0", 0o755, ["./serve"]),
    ],
)
def test_file_is_run_by_what_it_holds(tmp_path, monkeypatch, name, content, mode, line):
    monkeypatch.chdir(tmp_path)
    write(name, content, mode)
    assert command.resolved([name, "-x"]) == [*line, "-x"]


@pytest.mark.parametrize(
    ("content", "mode", "reason"),
    [
        ("#!/bin/sh\r\ntrue\r\n", 0o755, "its lines end as on Windows"),
        ("#!/absent/zsh\n", 0o755, "its interpreter /absent/zsh does not exist"),
        ("\x7fELF\0", 0o644, "permission denied"),
    ],
)
def test_file_that_cannot_run_is_refused_with_the_cause(tmp_path, content, mode, reason):
    with pytest.raises(SettingsError, match=reason):
        command.resolved([str(write(tmp_path / "serve", content, mode))])


def test_folder_does_not_hide_a_program_unless_python_can_run_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sh").mkdir()
    assert command.resolved(["sh"]) == [shutil.which("sh")]
    write("sh/__main__.py", "")
    assert command.resolved(["sh"]) == [PYTHON, "sh"]


@pytest.mark.parametrize(
    ("options", "found"),
    [("-uI a.py", "-I"), ("-X dev -E a.py", "-E"), ("-W Ignore a.py -I", ""), ("-m pip -E", ""), ("-Wignore::E", "")],
)
def test_option_that_keeps_preheat_out_is_noticed(options, found):
    assert command.isolating_option([PYTHON, *options.split()]) == found


@pytest.mark.parametrize(
    ("arguments", "job"),
    [
        ("--bind unix:app.sock shop.main:app", "main"),
        ("--preload shop.main:create()", "main"),
        ("-c settings.py shop.main:app", "main"),
        ("-p no:cacheprovider tests/test_model.py::test_one", "test_model"),
        ("-p no:cacheprovider", "model"),
    ],
)
def test_job_under_a_launcher_is_named_after_the_application(monkeypatch, arguments, job):
    monkeypatch.setitem(sys.modules, "__main__", types.SimpleNamespace(__file__="/venv/bin/launcher"))
    monkeypatch.setitem(sys.modules, "shop.main", types.ModuleType("shop.main"))
    monkeypatch.setattr(sys, "argv", ["launcher", *arguments.split()])
    assert jobs._guess_name("/app/model.py") == job


def test_program_on_path_is_served(project):
    tool = write(project.root / "tools" / "tool", f"#!{PYTHON}\n{PROBE}")
    assert project.cli("run", "tool", "--dir", "a b", PATH=tool.parent).stdout == "True --dir a b\n"


def test_shell_script_keeps_its_exit_code_and_signals_and_its_pythons_are_served(project):
    write(project.folder / "probe.py", PROBE)
    write(project.folder / "start.sh", f'#!/bin/sh\n"{PYTHON}" probe.py "$1"\nexit 3\n')
    run = project.cli("run", "start.sh", "one", check=False)
    assert (run.status, run.stdout, run.stderr) == (3, "True one\n", "")
    assert project.cli("run", "sh", "-c", "kill -PIPE $$", check=False).status == -signal.SIGPIPE


@pytest.mark.parametrize("words", [["run"], ["run", "--require-hits"]])
def test_binary_that_the_kernel_refuses_gets_one_line(project, words):
    write(project.folder / "serve", "\x7fELF\0")
    run = project.cli(*words, "./serve", check=False)
    assert run.status and run.stderr == "preheat: cannot run ./serve: it is not a program for this machine\n"


@pytest.fixture
def other_python(project):
    """Gives a virtual environment's Python and its site-packages, which holds only an empty torch."""
    venv.create(folder := project.root / "other", symlinks=True)
    [packages] = folder.glob("lib/*/site-packages")
    write(packages / "torch.py", "")
    return folder / "bin" / "python", packages


def test_python_without_preheat_runs_and_says_so_if_it_uses_torch(project, other_python):
    python, _ = other_python
    tool = write(python.with_name("tool"), f"#!{python}\nimport torch\n{PROBE}")
    bare = ["sh", "-c", 'PYTHONPATH=$_PREHEAT_START exec "$@"', "sh"]
    assert command.resolved([str(tool)]) == [str(tool)]
    run = project.cli("run", *bare, tool)
    assert run.stdout == "False\n"
    assert run.stderr == f"preheat: {python} runs without preheat, since preheat is not installed for it\n"
    assert project.cli("run", *bare, python, "-c", "pass").stderr == ""


def test_script_that_replaces_pythonpath_is_still_served(project, other_python):
    python, packages = other_python
    source = Path(preheat.__file__).parent
    write(packages / "installed.pth", "\n".join([str(source.parent), *site.getsitepackages()]))
    shutil.copy(source / "launch" / "preheat.pth", packages)
    write(project.folder / "probe.py", PROBE)
    write(project.folder / "parent.py", f"{PROBE}import os\nos.system(sys.executable + ' probe.py child')")
    run = project.cli("run", "sh", "-c", f"PYTHONPATH=src {python} -u parent.py")
    assert run.stdout == "True\nTrue child\n"
    alone = subprocess.run([python, "probe.py"], cwd=project.folder, env={"PATH": os.defpath}, capture_output=True)
    assert alone.stdout == b"False\n"


def test_report_measures_the_python_below_a_shell_script(project):
    write(project.folder / "app.py", "import torch\ntorch.ones(2, 2) @ torch.ones(2, 2)\n")
    write(project.folder / "start.sh", f'"{PYTHON}" app.py\necho done\n')
    project.cli("report", "--json", "out.json", "start.sh")
    assert preheat.report.load(project.folder / "out.json").total.flops == 16
