"""A seeded sample of the hunt for stale hits. `make hunt` runs it long."""

import io
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest
import torch
from hunt.run import hunt

SEED = 1
COUNT = 80
LEAST_COUNT = 20
# A release that is known to replay wrong answers.
UNSOUND_COMMIT = "9d841ec"


@pytest.fixture(autouse=True)
def shared_torch_cache(monkeypatch, torch_cache):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(torch_cache))


@pytest.fixture
def unsound_source(tmp_path):
    if shutil.which("git") is None:
        pytest.skip("there is no git on PATH")
    command = ["git", "archive", UNSOUND_COMMIT, "src"]
    archive = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout does not have commit {UNSOUND_COMMIT}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(tmp_path, filter="data")
    return tmp_path / "src"


def test_generated_programs_hit_and_never_get_a_wrong_answer(pytestconfig):
    count = max(LEAST_COUNT, round(COUNT * pytestconfig.getoption("sample")))
    report = hunt(SEED, range(count))
    assert not report.wrong, f"\n{report.findings()}\n{report.summary()}"
    # Declining everything, or changing nothing that matters, would give no wrong answer either.
    assert len(report.direct_hits) >= 0.5 * count, report.summary()
    assert len(report.altered) >= count, report.summary()


@pytest.mark.skipif(torch.__version__ < "2.13", reason="that release is plain torch.compile before torch 2.13")
def test_hunt_finds_stale_hits_in_an_unsound_release(unsound_source):
    report = hunt(SEED, range(LEAST_COUNT), source=unsound_source)
    assert any(outcome["version"] and outcome["direct_hits"] for outcome in report.wrong), report.summary()
