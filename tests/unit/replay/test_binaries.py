import os
import tempfile
from pathlib import Path

from preheat.replay.devices.binaries import load_as_file


def test_machine_code_loads_with_no_temporary_folder_in_a_python_that_lacks_memfd_create(monkeypatch, tmp_path):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    assert load_as_file(b"code", "kernel.cubin", lambda path: Path(path).read_bytes()) == b"code"
