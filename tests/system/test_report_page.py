"""A report's page in a real browser."""

import json
import os
import shutil
import subprocess

import pytest
from support import PRELUDE
from support.pages import Page

from preheat import report

# The page allows no script, so another one holds it in frames and measures it.
MEASURING = """<!doctype html><body onload="
  const found = [...document.querySelectorAll('iframe')].map(({contentDocument: page}) => ({
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    loaded: page.defaultView.performance.getEntriesByType('resource').length,
    background: page.defaultView.getComputedStyle(page.body).backgroundColor,
    sections: [...page.querySelectorAll('section')].filter(it => it.offsetHeight > 50).map(it => it.id),
    bar: page.querySelector('.bar .graph').offsetWidth / page.querySelector('.bar').offsetWidth,
    text: page.querySelector('#fixes').innerText,
  }));
  document.body.textContent = JSON.stringify(found)">
<iframe src="page.html" style="width: 1200px; color-scheme: light"></iframe>
<iframe src="page.html" style="width: 360px; color-scheme: dark"></iframe>
"""


@pytest.mark.libraries
def test_page_of_a_real_model_opens_in_chromium(project, tmp_path):
    pytest.importorskip("transformers")
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if browser is None:
        pytest.skip("there is no Chromium on PATH")
    source = (os.path.dirname(__file__), "..", "programs", "rerank.txt")
    shutil.copy(os.path.join(*source), project.folder / "rerank.py")
    saving = "report.save('page.html'), report.save('page.json')"
    (project.folder / "app.py").write_text(f"{PRELUDE}with preheat.report.measure() as report: import rerank\n{saving}")
    project.run("app.py", "eager", "32", "1")
    (project.folder / "frames.html").write_text(MEASURING)
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={tmp_path / 'browser'}"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0) + ["--allow-file-access-from-files", "--dump-dom"]
    opened = subprocess.run(
        [browser, *flags, (project.folder / "frames.html").as_uri()], capture_output=True, text=True, timeout=120
    )
    wide, narrow = json.loads(Page(opened.stdout).text)
    measured = report.load(project.folder / "page.json")
    assert 0.2 < measured.captured.flops < 0.9 and not measured.notes
    for view in (wide, narrow):
        assert (view["overflow"], view["loaded"]) == (0, 0)
        assert {"coverage", "fixes", "graphs", "timeline", "misses", "outside"} <= set(view["sections"])
        assert view["bar"] == pytest.approx(measured.captured.flops, abs=0.02)
        for shown in ("self.encoder(input_ids=tokens", "modeling_mixtral.py:", "similarity is under torch.compiler"):
            assert shown in view["text"]
    assert wide["background"] != narrow["background"]
