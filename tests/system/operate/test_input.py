"""Mistyped settings, secrets in the wrong place, and files of any size. Nothing here imports torch."""

import base64
import hashlib
import io
import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest
import zstandard
from support.servers import entry

import preheat
from preheat import settings
from preheat.cli import doctor, main
from preheat.entry.digest import of_content
from preheat.errors import Damaged
from preheat.runtime.ahead.results import Prepared
from preheat.store.objects import blob_key, check_blob, open_blob, pack_blob

CAP = 200 * 10**6


def command(capsys, *argv):
    status = main(list(map(str, argv)))
    printed = capsys.readouterr()
    return status, printed.out + printed.err


@pytest.mark.parametrize("name", ["dir", "remote", "signing_key"])
@pytest.mark.parametrize("dress", ["{}\r", "{} ", " {}\t", "{}\r\n", "{}\xa0"])
def test_blanks_around_a_path_are_not_part_of_it(machines, tmp_path, name, dress):
    machines.use({settings.variable(name): dress.format(tmp_path / "my place")})
    assert str(getattr(settings.current(), name)) == str(tmp_path / "my place")


@pytest.mark.parametrize("value", ['"/store"', "'/store'\r"])
def test_quotes_around_a_path_are_refused(machines, value):
    machines.use({"PREHEAT_DIR": value})
    with pytest.raises(preheat.SettingsError, match=r"PREHEAT_DIR: .* leave out the quotes"):
        settings.current()


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("PREHEAT_ONMISS", "PREHEAT_ON_MISS?"),
        ("PREHEAT_READ_ONLY", "PREHEAT_READONLY?"),
        ("PREHEAT_CACHE_DIR", "PREHEAT_DIR?"),
        ("preheat_remote", "PREHEAT_REMOTE?"),
        ("PREHEAT_REDIS_URL", "lists the settings"),
    ],
)
def test_misspelt_variable_gets_one_warning_without_its_value(machines, capsys, name, hint):
    machines.use({name: "hunter2"})
    machines.new()
    preheat.configure(readonly=True)
    preheat.host.stores.current()
    [warning] = machines.warnings
    assert f"{name} is set, but is no setting" in warning and warning.endswith(hint) and "hunter2" not in warning
    assert warning in command(capsys, "ls")[1]


def test_variables_of_a_kubernetes_service_are_no_mistake(machines):
    names = ["SERVICE_HOST", "SERVICE_PORT_HTTP", "PORT", "REDIS_PORT_6379_TCP_ADDR"]
    machines.use({f"PREHEAT_{name}": "1" for name in names})
    machines.new()
    assert machines.warnings == []


@pytest.mark.parametrize("setting", ["SIGNING_KEY", "TRUSTED_KEYS"])
@pytest.mark.parametrize("form", ["pem", "base64", "wrapped", "body", "seed", "hex", "quoted"])
def test_private_key_in_place_of_its_file_is_never_shown(machines, capsys, setting, form):
    main(["keygen"])
    pem = Path("preheat.key").read_bytes()
    body = pem.splitlines()[1]
    seed = base64.b64decode(body)[-32:]
    forms = {"pem": pem, "base64": base64.b64encode(pem), "wrapped": base64.encodebytes(pem), "body": body}
    forms |= {"seed": base64.urlsafe_b64encode(seed), "hex": seed.hex().encode(), "quoted": b'"%s"' % body}
    machines.use({f"PREHEAT_{setting}": (value := forms[form].decode())})
    status, said = command(capsys, "export", "x.bundle")
    assert status and "key" in said
    # Status 2 is for a value that the settings refuse, so that nothing else meets it.
    if status != 2:
        machines.new()
        name = setting.lower()
        said += repr([machines.warnings, list(doctor._keys()), doctor._shown(name, getattr(settings.current(), name))])
    assert not any(value[start : start + 16] in said for start in range(len(value) - 16))


def test_missing_key_file_is_named(machines, capsys):
    path = "/home/runner/work/Project/Project/deploy/secrets/preheat.key"
    assert f"cannot read the signing key {path}" in command(capsys, "export", "x", "--signing-key", path)[1]


@pytest.mark.parametrize("words", ["ls", "ls --json", "why", "why --json", "stats", "verify", "gc"])
def test_store_that_does_not_exist_is_noticed(machines, capsys, tmp_path, words):
    machines.use({"PREHEAT_DIR": str(tmp_path / "stoer")})
    assert f"no store at {tmp_path / 'stoer'} (set by PREHEAT_DIR)" in command(capsys, *words.split())[1]
    assert not (tmp_path / "stoer").exists()
    (cache := machines.new()).publish("k", *entry("one"))
    assert "no store" not in command(capsys, *words.split())[1]
    assert f"did you mean {cache.local.folder}?" in command(capsys, *words.split(), "--dir", cache.local.root)[1]


@pytest.mark.parametrize(
    ("chosen", "state"),
    [
        ({}, "note"),
        ({"readonly": True}, "problem"),
        ({"on_miss": "eager"}, "problem"),
        ({"on_miss": "eager", "remote": "shared"}, "note"),
    ],
)
def test_doctor_fails_on_an_absent_store_that_nothing_would_fill(machines, chosen, state):
    machines.new(**chosen)
    [finding] = doctor._store(has_torch=False)
    assert finding.state == state and "there is no store at" in finding.text


def test_piped_build_prints_a_line_as_each_variant_is_done(capsys):
    from preheat.runtime.ahead.build import BuildAhead

    with BuildAhead("").progress("app.Encoder.forward", 2) as advance:
        assert capsys.readouterr().err == "Building Encoder.forward: 2 variants\n"
        advance(Prepared("app.Encoder.forward", "x=[2, 8]", True, 0.5, "compiled"))
        assert capsys.readouterr().err == "Building Encoder.forward: 1/2 after 0 s: static x=[2, 8]: compiled\n"


def test_blob_that_is_read_in_pieces_is_judged_as_a_whole_one_is():
    def verdict(check, stored):
        try:
            check(stored, of_content(content))
        except Damaged:
            return False
        return True

    for content in (b"", b"x", os.urandom(1014), os.urandom(5000), bytes(10**6)):
        good = pack_blob(content)
        bad = [b"", good[:-1], good + b"x", good + good, good[:-1] + b"?", pack_blob(content + b"x")]
        assert verdict(open_blob, good) and verdict(check_blob, io.BytesIO(good))
        for stored in bad:
            assert verdict(check_blob, io.BytesIO(stored)) <= verdict(open_blob, stored)
            assert not verdict(check_blob, io.BytesIO(stored)) or stored == good


def capped(*argv, cap=CAP):
    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))

    line = [sys.executable, "-m", "preheat", *map(str, argv)]
    return subprocess.run(line, capture_output=True, text=True, preexec_fn=limit)


def test_verify_needs_little_memory_for_objects_of_any_size(machines):
    store, piece, digest = machines.new().local, bytes(10**6), hashlib.sha256()
    packer, frame = zstandard.ZstdCompressor().compressobj(CAP), b""
    for _ in range(CAP // len(piece)):
        digest.update(piece)
        frame += packer.compress(piece)
    store.put(blob_key(digest.hexdigest()), frame + packer.flush())
    for key in (blob_key("ab" * 32), "entries/k/huge", "signatures/k/huge"):
        store.put(key, b"")
        os.truncate(store.root / key, CAP)
    refused = capped("ls", "--dir", store.folder)
    assert refused.returncode == 1 and refused.stderr.endswith("more than this process's limit of 200.0 MB\n")
    assert capped("verify", "--dir", store.folder).stdout.endswith("4 objects checked, 3 damaged\n")
    assert [item.key for item in store.scan()] == [blob_key(digest.hexdigest())]


def test_huge_report_is_refused_with_the_limit(machines):
    Path("huge.json").touch()
    os.truncate("huge.json", 50 * 10**9)
    run = capped("report", "--combine", "huge.json", cap=10**9)
    assert (run.returncode, run.stderr) == (1, "preheat: huge.json is over the limit of 256 MB for a report\n")
