import os
import tempfile
from pathlib import Path

import pytest

import preheat
from preheat import process, settings
from preheat.store.directory import default_folder


@pytest.fixture(autouse=True)
def fresh(tmp_path, monkeypatch):
    for name in settings.FIELDS:
        monkeypatch.delenv(settings.variable(name), raising=False)
    (tmp_path / "sub").mkdir()
    monkeypatch.chdir(tmp_path / "sub")
    with process.new_machine():
        yield


@pytest.mark.parametrize("dress", [lambda text: text, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
def test_code_beats_variables_which_beat_the_project_file(tmp_path, monkeypatch, dress):
    table = '[tool.preheat]\ndir = "cache"\non-miss = "error"\nreadonly = true\nstrict = true\n'
    (tmp_path / "pyproject.toml").write_bytes(dress(table).encode())
    monkeypatch.setenv("PREHEAT_READONLY", "0")
    monkeypatch.setenv("PREHEAT_ON_MISS", " Eager ")
    monkeypatch.setenv("PREHEAT_STRICT", "")
    assert settings.current() == settings.Settings(dir=tmp_path / "cache", on_miss="eager", strict=True)
    preheat.configure(on_miss="compile")
    assert settings.current().on_miss == "compile"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"[tool.preheat]\non_mis = 'eager'", "there is no setting 'on_mis'"),
        (b"[tool.preheat]\ndir = 3", "dir cannot be 3"),
        (b"[tool.preheat]\ndir = ", "pyproject.toml: Invalid value"),
        (b"[tool]\npreheat = 1", "must be a table"),
        ("[tool.preheat]\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_bad_project_file_is_named(tmp_path, content, message):
    (tmp_path / "pyproject.toml").write_bytes(content)
    with pytest.raises(preheat.SettingsError, match=message):
        settings.current()


def test_bad_configure_changes_nothing():
    with pytest.raises(preheat.SettingsError, match="readonly"):
        preheat.configure(on_miss="eager", readonly="perhaps")
    assert settings.current() == settings.Settings()


def test_user_with_no_home_gets_a_temporary_store(tmp_path, monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert default_folder().is_relative_to(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "absent"))
    assert default_folder() == Path(tempfile.gettempdir(), f"preheat-{os.getuid()}")
