"""Metrics, and the journals of read-only stores and of fleets. Events are made up, so nothing here imports torch."""

import dataclasses
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request

import prometheus_client
import pytest
from prometheus_client.parser import text_string_to_metric_families
from support.servers import HOST, broken_server, entry, redis_server

import preheat
from preheat import metrics
from preheat.cli import main
from preheat.host import events, reporter
from preheat.store import MemoryStore, copy, fleet, open_store
from preheat.store.verify import verify


def miss(difference="argument x has size 9 (stored: 4)", **details):
    events.report(events.make("app.f", "eager_fallback", "shape", differences=[difference], **details))


def hit():
    events.report(events.make("app.f", "direct_hit", saved=1.5))


def said(capsys, *argv):
    assert main(list(map(str, argv))) == 0
    return json.loads(out) if (out := capsys.readouterr().out) and "--json" in argv else out


def samples(text):
    """Returns the series that are not zero. None may be there twice."""
    found = [it for family in text_string_to_metric_families(text) for it in family.samples]
    series = {" ".join([it.name, *it.labels.values()]): it.value for it in found if it.name.startswith("preheat_")}
    assert len(series) == sum(it.name.startswith("preheat_") for it in found) > 20
    return {name.removeprefix("preheat_"): value for name, value in series.items() if value}


def test_metrics_follow_the_counters(machines):
    machines.new()
    registry = prometheus_client.CollectorRegistry()
    assert metrics.register(registry) is metrics.register(registry)
    assert samples(prometheus_client.generate_latest(registry).decode()) == {}
    hit(), hit(), miss()
    assert samples(prometheus_client.generate_latest(registry).decode()) == {
        "variants_total direct_hit": 2,
        "variants_total eager_fallback": 1,
        "misses_total shape": 1,
        "saved_seconds_total": 3,
    }


def test_every_counter_has_a_metric_and_survives_the_way_to_a_fleet():
    names = [field.name for field in dataclasses.fields(preheat.Stats)]
    assert {name.partition(".")[0] for family in metrics._FAMILIES for name in family.series} == set(names)
    stats = preheat.Stats(**dict.fromkeys(names, 2) | {"misses": {"new": 1}, "remote_failures": {"timeout": 3}})
    assert reporter.as_stats(reporter.flat(stats)) == stats


APPLICATION = """
import os, preheat, prometheus_client as client
from preheat.host import events
from prometheus_client.multiprocess import MultiProcessCollector
preheat.metrics.register()
events.report(events.make("app.f", "compile", "new"))
def app(request, respond):
    respond("200 OK", [])
    if (path := request["PATH_INFO"]) == "/work":
        events.report(events.make("app.f", "direct_hit"))
        return [b"%d" % os.getpid()]
    if path == "/default":
        return [client.generate_latest()]
    MultiProcessCollector(registry := client.CollectorRegistry())
    if path == "/both":
        preheat.metrics.register(registry)
    return [client.generate_latest(registry)]
"""


@pytest.mark.parametrize("preload", [True, False])
def test_metrics_are_sums_over_gunicorns_workers_living_and_ended(project, preload):
    pytest.importorskip("gunicorn")
    (project.folder / "app.py").write_text(APPLICATION)
    (folder := project.root / "metrics").mkdir()
    with socket.create_server((HOST, 0)) as listener:
        options = ["--workers=2", "--max-requests=5", f"--bind=fd://{listener.fileno()}", *["--preload"] * preload]
        server = subprocess.Popen(
            [sys.executable, "-m", "preheat", "run", "gunicorn", *options, "app:app"],
            cwd=project.folder,
            env=project.environment(PROMETHEUS_MULTIPROC_DIR=folder, HOME=project.root),
            pass_fds=[listener.fileno()],
        )
        url = f"http://{HOST}:{listener.getsockname()[1]}"

    def get(path):
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url + path, timeout=60) as answer:
            return answer.read().decode()

    def is_complete(found):
        # What the master did before it forked counts once. Without --preload, each worker did that for itself.
        compiles = found.get("variants_total compile", 0)
        return found.get("variants_total direct_hit") == 12 and (compiles == 1 if preload else compiles >= len(workers))

    try:
        workers = {get("/work") for _ in range(12)}
        give_up = time.monotonic() + 30
        while not is_complete(samples(get("/default"))) and time.monotonic() < give_up:
            time.sleep(0.2)
        assert len(workers) >= 3 and all(is_complete(samples(get(it))) for it in ("/default", "/usual", "/both"))
    finally:
        server.terminate()
        server.wait()


def test_folder_for_metrics_that_does_not_exist_is_named(tmp_path):
    line = [sys.executable, "-c", "import preheat; preheat.metrics.register()"]
    variables = os.environ | {"PROMETHEUS_MULTIPROC_DIR": str(tmp_path / "absent")}
    error = subprocess.run(line, env=variables, capture_output=True, text=True).stderr.splitlines()[-1]
    assert "SettingsError: PROMETHEUS_MULTIPROC_DIR is" in error and "not a folder that can be written" in error


def test_read_only_store_keeps_its_journal_aside(machines, capsys, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (built := machines.new()).publish("k", *entry("one"))
    hit()
    before = {file: file.read_bytes() for file in built.local.root.rglob("*") if file.is_file()}
    machines.new(dir=built.local.folder, readonly=True)
    miss(), hit()
    assert {file: file.read_bytes() for file in built.local.root.rglob("*") if file.is_file()} == before
    assert "argument x has size 9" in said(capsys, "why")
    assert said(capsys, "stats", "--json")["direct_hits"] == 2
    assert said(capsys, "stats", "--json", "--reset")["misses"] == {}
    machines.new(readonly=True)
    miss()
    assert said(capsys, "why", "--dir", built.local.folder, "--json") == []


def test_journal_aside_follows_no_link_that_another_user_could_have_made(machines, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (target := tmp_path / "target").mkdir()
    (tmp_path / f"preheat-{os.geteuid()}-journals").symlink_to(target)
    machines.new(readonly=True)
    miss()
    assert list(target.iterdir()) == []


@pytest.mark.parametrize("kind", ["directory", "redis", "s3"])
def test_why_and_stats_cover_a_fleet(machines, empty_remote, capsys, monkeypatch, kind):
    machines.use(variables := empty_remote(kind))
    place, real = variables["PREHEAT_REMOTE"], os.uname()
    for host in ("web-1", "web-2", "web-2"):
        monkeypatch.setattr(os, "uname", lambda host=host: os.uname_result((real[0], host, *real[2:])))
        machines.new(journal=place, remote_readonly=True, job="shop")
        miss(seconds=len(machines.warnings) + machines.count)
        preheat.flush()
        hit()
        preheat.flush()
    miss("global SCALE is 3 (stored: 2)")
    preheat.flush()
    assert machines.warnings == [] and len(list(open_store(place).scan())) == 3
    machines.new()
    total = said(capsys, "stats", "--fleet", "--json")
    assert (total["processes"], total["direct_hits"], total["misses"]) == (3, 3, {"shape": 4})
    assert {host: it["eager_fallbacks"] for host, it in total["hosts"].items()} == {"web-1": 1, "web-2": 3}
    assert said(capsys, "stats", "--fleet", "--since", "90d").startswith("3 processes on 2 machines reported to")
    text = said(capsys, "why", "--journal", place)
    assert text.count("size 9") == 1 and "on web-2 and 1 other machine: app.f ran eagerly" in text
    assert [it["host"] for it in said(capsys, "why", "--fleet", "--json", "-n", 9)] == ["web-1", *["web-2"] * 3]
    assert "No process has reported" in said(capsys, "why", "--fleet", "--job", "other")
    assert copy(open_store(place), MemoryStore()).copied == 0 and verify(open_store(place)).damaged == {}


def test_fleet_counts_a_process_once_and_only_if_it_is_recent():
    store, now = MemoryStore(), time.time()
    for run, age, hits in (("a", 90000, 1), ("a", 100, 2), ("a", 50, 3), ("b", 200000, 5)):
        activity = fleet.Activity(run=run, host="h", job="j", time=now - age, counts={"direct_hits": hits}, events=[])
        store.put(*fleet.stored_form(activity))
    store.put(f"{fleet.stored_form(activity)[0][:-4]}0000", b"damage")
    hits = {span: [it.counts["direct_hits"] for it in fleet.read(store, span)] for span in (10, 100000, 300000, 10**9)}
    assert hits == {10: [], 100000: [3], 300000: [5, 3], 10**9: [5, 3]}


def test_process_reports_by_itself_and_its_fork_only_for_itself(tmp_path):
    program = """
import os, signal, sys, time
from preheat.host import events, fleet
fleet.Sender.first_pause = 0.01
events.report(events.make("app.f", "compile", "new"))
if os.fork() == 0:
    events.report(events.make("app.f", "direct_hit"))
    sys.exit()
os.wait()
while not fleet.Sender.get()._key: time.sleep(0.01)
os.kill(os.getpid(), signal.SIGKILL)
"""
    variables = {"PREHEAT_DIR": str(tmp_path / "store"), "PREHEAT_JOURNAL": str(tmp_path / "journal")}
    subprocess.run([sys.executable, "-c", program], env=os.environ | variables | {"PREHEAT_TIMEOUT": "30"}, timeout=60)
    found = sorted(fleet.read(open_store(tmp_path / "journal"), 600), key=lambda it: len(it.events))
    assert [it.counts for it in found] == [{"direct_hits": 1}, {"compiles": 1, "misses.new": 1}]


def test_dead_journal_costs_one_warning_and_is_no_failure_of_the_remote(machines):
    with broken_server("redis", "refusing") as variables:
        machines.new(journal=variables["PREHEAT_REMOTE"].replace("//", "//:hunter2@"))
        for _ in range(3):
            miss()
            preheat.flush()
    [warning] = machines.warnings
    assert "the journal's store" in warning and "hunter2" not in warning and preheat.stats().remote_failures == {}


def test_user_who_may_only_add_to_the_journal_is_counted_once(machines, capsys):
    writer = ("--user", "pod", "on", ">x", "~preheat:v1:journals/*", "+set", "+sadd", "+pexpire", "+@connection")
    with redis_server(*writer) as variables:
        machines.new(journal=variables["PREHEAT_REMOTE"].replace("//", "//pod:x@"))
        for _ in range(3):
            hit()
            preheat.flush()
        assert machines.warnings == []
        assert said(capsys, "stats", "--json", "--journal", variables["PREHEAT_REMOTE"])["direct_hits"] == 3
