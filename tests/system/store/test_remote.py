"""The remote tier, without torch: what travels, when, and what its failures cost."""

import ctypes
import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path
from urllib.parse import unquote, urlencode

import pytest
import redis
from support.servers import (
    HOST,
    before_flush,
    broken_server,
    entry,
    fake_server,
    free_port,
    load,
    redis_server,
    s3_variables,
    tiers_replaced,
)

import preheat
from preheat.cli import main
from preheat.entry.records import Entry, Quarantine, Tuning
from preheat.errors import Gone, RemoteFault
from preheat.host import stores
from preheat.store import DirectoryStore, MemoryStore, deadline, open_store
from preheat.store.cache import Cache
from preheat.store.objects import blob_key
from preheat.store.remote import Remote
from preheat.store.rest import FIRST_REST_SECONDS
from preheat.store.verify import verify

KINDS = ["directory", "redis", "s3"]
ONE = [b"program of one"]


class Watched(MemoryStore):
    """Notes each request, and runs ``before`` ahead of it."""

    def __init__(self):
        super().__init__()
        self.requests = []
        self.before = lambda method, key: None
        for method in ("get", "put", "delete", "list", "scan"):
            setattr(self, method, self._watched(method, getattr(self, method)))

    def _watched(self, method, request):
        def watched(key="", *rest):
            self.requests.append((method, key))
            self.before(method, key)
            return request(key, *rest)

        return watched


def refuse(method, key):
    raise ConnectionRefusedError(111, "refused")


def filled(*names):
    remote = Watched()
    for name in names:
        Cache(remote).publish("k", *entry(name))
    remote.requests.clear()
    return remote


@pytest.mark.parametrize("kind", KINDS)
def test_entry_reaches_another_machine_and_is_kept_there(machines, empty_remote, kind):
    machines.use(empty_remote(kind))
    machines.new().publish("k", *entry("one"))
    preheat.flush()
    assert preheat.stats().remote_uploads == 1
    cache = machines.new()
    assert load(cache, "k") == ONE and load(cache, "other") == []
    assert (preheat.stats().remote_hits, preheat.stats().remote_failures, machines.warnings) == (1, {}, [])
    assert load(machines.new(dir=cache.local.folder), "k") == ONE
    assert not stores.used_remote() and preheat.stats().remote_hits == 0


def test_only_the_entry_that_is_used_is_downloaded_and_kept(machines):
    machines.new()
    local, remote = MemoryStore(), filled(*map(str, range(20)))
    with tiers_replaced(local, remote):
        cache = stores.current()
        assert cache.find(Entry, "k").records == {} and remote.requests == []
        assert cache.fetch(Entry, "k") and not cache.fetch(Entry, "k")
        (key, chosen), (_, other), *_ = cache.find(Entry, "k").records.items()
        cache.blob(other.body)
        assert list(local.scan()) == []
        cache.used(key)
    assert {name for _, name in remote.requests if name.startswith("blobs")} == {
        blob_key(blob) for blob in (*chosen.blobs, other.body)
    }
    assert "scan" not in dict(remote.requests)
    assert list(Cache(local).find(Entry, "k").records) == [key] and verify(local).damaged == {}


def test_quarantine_and_tuning_come_with_their_program(machines):
    machines.new()
    local, remote, program = MemoryStore(), filled("one"), entry("one")[0].program
    Cache(remote).publish(program, Quarantine(name="one", finding="wrong"), {})
    Cache(remote).publish(program, Tuning(files={"a": b"b"}), {})
    with tiers_replaced(local, remote):
        stores.current().fetch(Entry, "k")
        assert stores.current().store.list(f"quarantine/{program}")
    assert [len(Cache(local).find(kind, program).records) for kind in (Quarantine, Tuning)] == [1, 1]


@pytest.mark.parametrize("trouble", ["readonly", "a file", "open to all"])
def test_remote_serves_from_memory_when_the_local_store_cannot_be_written(machines, empty_remote, tmp_path, trouble):
    machines.use(empty_remote("directory"))
    machines.new().publish("k", *entry("one"))
    local = tmp_path / "local"
    local.write_text("") if trouble == "a file" else local.mkdir()
    local.chmod(0o777 if trouble == "open to all" else 0o700)
    assert load(machines.new(dir=local, readonly=trouble == "readonly"), "k") == ONE
    assert preheat.stats().remote_hits == 1 and not (local / "v1").exists()


def test_uploads_are_off_the_calling_thread_in_order_and_finished_by_flush(machines):
    machines.new()
    remote, let_through, flushes = Watched(), threading.Event(), []
    remote.before = lambda method, key: let_through.wait(30)
    before_flush(flushes.append)
    with tiers_replaced(MemoryStore(), remote):
        cache = stores.current()
        old = cache.publish("k", *entry("old"))
        new = cache.publish("k", *entry("new"))
        cache.publish("k", *entry("private"), share=False)
        cache.retire(old)
        assert preheat.stats().remote_uploads == 0
        let_through.set()
        preheat.flush()
        assert [it for it in remote.requests if it[1].startswith("entries")] == [
            ("put", old),
            ("put", new),
            ("delete", old),
        ]
        assert remote.list("entries/k") == [new] and verify(remote).damaged == {}
        assert len(cache.find(Entry, "k").records) == 2 and flushes == [True]


@pytest.mark.parametrize("where", ["publish()", "multiprocessing.get_context('fork').Process(target=publish).start()"])
def test_exit_saves_and_uploads_what_is_pending(machines, empty_remote, tmp_path, where):
    machines.use(empty_remote("redis"))
    program = f"""
import multiprocessing
from preheat.entry.records import Tuning
from preheat.host import stores
from preheat.process import State
class Pending(State):
    def save(self, explicit): stores.current().publish("k", Tuning(files={{str(explicit): b""}}), {{}})
def publish():
    stores.current()
    Pending.get()
{where}
"""
    variables = {"PREHEAT_DIR": str(tmp_path / "first"), "PREHEAT_TIMEOUT": "30"}
    subprocess.run([sys.executable, "-c", program], env=os.environ | variables, check=True)
    cache = machines.new()
    assert cache.fetch(Tuning, "k") and list(cache.find(Tuning, "k").records.values()) == [Tuning(files={"False": b""})]


@pytest.mark.parametrize("setting", ["readonly", "remote_readonly"])
def test_read_only_remote_is_never_written(machines, setting):
    machines.new(**{setting: True})
    remote = filled("one")
    remote.put("entries/k/damaged", b"")
    remote.requests.clear()
    with tiers_replaced(MemoryStore(), remote):
        assert load(stores.current(), "k") == ONE
        stores.current().retire(stores.current().publish("k", *entry("two")))
        preheat.flush()
    assert {method for method, _ in remote.requests} == {"list", "get"}


@pytest.mark.parametrize("kind", ["redis", "s3"])
@pytest.mark.parametrize(("fault", "cause"), [("refusing", "refused"), ("stalling", "timeout"), ("lying", "lying")])
def test_broken_server_is_asked_once_and_has_its_own_counter(machines, kind, fault, cause):
    with broken_server(kind, fault) as variables:
        machines.use(variables)
        cache = machines.new(timeout=0.3 if fault == "stalling" else 30)
        for lookup in "abcde":
            assert load(cache, lookup) == []
            with stores.lease(lookup) as turn:
                assert turn.held
                cache.publish(lookup, *entry("one"))
        assert load(cache, "a") == ONE
        assert (preheat.stats().remote_failures, len(machines.warnings)) == ({cause: 1}, 1), machines.warnings


def test_time_in_which_this_process_could_not_run_is_not_the_servers():
    def hog_then_answer():
        time.sleep(0.01)
        ctypes.PyDLL(None).usleep(900_000)
        time.sleep(0.01)
        return "answer"

    assert deadline.within(hog_then_answer, 0.6) == "answer"


def test_strict_raises_an_upload_failure_on_the_thread_that_flushes(machines):
    machines.new(strict=True)
    remote = Watched()
    remote.before = refuse
    with tiers_replaced(MemoryStore(), remote), pytest.raises(preheat.PreheatWarning, match="cannot be reached"):
        stores.current().publish("k", *entry("one"))
        preheat.flush()


@pytest.mark.parametrize(
    ("part", "damage", "cause"),
    [("record", b"lie", "lying"), ("program", b"lie", "lying"), ("program", None, "incomplete")],
)
def test_damage_in_the_remote_costs_one_warning_then_heals(machines, part, damage, cause):
    machines.new()
    local, remote = MemoryStore(), filled("one")
    Cache(remote).publish("good", *entry("good"))
    key = remote.list("entries/k")[0] if part == "record" else blob_key(entry("one")[0].program)
    remote.put(key, damage) if damage else remote.delete(key)
    with tiers_replaced(local, remote):
        assert load(stores.current(), "k") == [] and list(local.scan()) == []
        assert load(stores.current(), "good") == [b"program of good"]
        stores.current().publish("k", *entry("one"))
    assert (preheat.stats().remote_failures, len(machines.warnings)) == ({cause: 1}, 1)
    assert verify(remote).damaged == {} and load(Cache(remote), "k") == ONE


def test_store_that_keeps_lying_is_given_up(machines):
    machines.new(remote_readonly=True)
    remote = Watched()
    for number in range(20):
        remote.put(f"entries/{number}/x", b"lie")
    with tiers_replaced(MemoryStore(), remote):
        assert not any(stores.current().fetch(Entry, str(number)) for number in range(20))
    assert (preheat.stats().remote_failures, len(machines.warnings)) == ({"lying": 3}, 1)


def test_outage_in_the_middle_of_an_entry_leaves_nothing_behind(machines):
    machines.new()
    local, remote = MemoryStore(), filled("one")
    remote.before = lambda method, key: key.startswith("quarantine") and refuse(method, key)
    with tiers_replaced(local, remote):
        cache = stores.current()
        cache.fetch(Entry, "k")
        [(key, record)] = cache.find(Entry, "k").records.items()
        cache.used(key)
        with pytest.raises(Gone):
            cache.blob(record.program)
        assert cache.find(Entry, "k").records == {}
    assert list(local.scan()) == [] and len(machines.warnings) == 1


def test_rest_ends_doubles_and_is_followed_by_what_was_pending(machines):
    machines.new()
    store, now = Watched(), [0.0]
    cache = Cache(MemoryStore(), remote=Remote(lambda: store, 30, clock=lambda: now[0]))
    store.before = refuse
    asked = []
    for now[0] in (it * FIRST_REST_SECONDS for it in (0, 0.9, 1.1, 3, 3.2)):
        cache.fetch(Entry, "k")
        asked.append(len(store.requests))
    assert asked == [1, 1, 2, 2, 3]
    cache.publish("k", *entry("one"))
    store.before, now[0] = lambda method, key: None, 1e6
    assert cache.remote.uploads.finish() and load(Cache(store), "k") == ONE


def test_redis_expires_what_is_not_read_and_forgets_its_name(redis_url):
    server, store = redis.Redis.from_url(redis_url), open_store(f"{redis_url}?prefix=expiry&expire=2h")
    store.put("entries/k/a", b"1")
    store.put("entries/k/b", b"2")
    assert [7000 < server.ttl(key) <= 7200 for key in server.keys("expiry:*")] == [True] * 3
    server.expire("expiry:v1:entries/k/a", 100)
    server.expire("expiry:v1:entries/k/b", 0)
    assert store.get("entries/k/a") == b"1" and server.ttl("expiry:v1:entries/k/a") > 7000
    assert store.list("entries/k") == ["entries/k/a"] and server.scard("expiry:v1:entries/k") == 1


def test_redis_user_who_may_only_read_still_gets_hits(machines):
    reader = ("--user", "reader", "on", ">hunter2", "~*", "+@read", "+@connection")
    with redis_server(*reader) as variables:
        machines.new(remote=variables["PREHEAT_REMOTE"]).publish("k", *entry("one"))
        cache = machines.new(remote=variables["PREHEAT_REMOTE"].replace("//", "//reader:hunter2@"))
        with stores.lease("new") as turn:
            assert turn.held
            cache.publish("new", *entry("new"))
        preheat.flush()
        assert load(cache, "k") == ONE and set(preheat.stats().remote_failures) == {"credentials"}


def test_rediss_checks_the_certificate(machines, tmp_path):
    key, certificate, port = tmp_path / "key.pem", tmp_path / "certificate.pem", free_port()
    request = f"req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:{HOST}"
    subprocess.run(["openssl", *request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    with redis_server(
        "--tls-port", port, "--tls-cert-file", certificate, "--tls-key-file", key, "--tls-auth-clients", "no"
    ):
        url = f"rediss://{HOST}:{port}"
        machines.new(remote=f"{url}?ssl_ca_certs={certificate}").publish("k", *entry("one"))
        assert load(machines.new(remote=f"{url}?ssl_ca_certs={certificate}"), "k") == ONE
        assert load(machines.new(remote=url), "k") == [] and "SSL" in machines.warnings[0]


def http(status, body="", headers=""):
    return f"HTTP/1.1 {status} -\r\n{headers}Content-Length: {len(body)}\r\n\r\n{body}".encode()


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("redis://user:hunter2@{host}", "credentials"),
        ("redis://{host}?password=hunter2@hunter2", "credentials"),
        ("redis://:hunter2/hunter2@{host}", "error"),
        ("redis://:hunter2#hunter2@{host}", "error"),
        ("redis://{host}?pasword=hunter2", "error"),
        ("rediz://:hunter2@{host}", "error"),
        (":hunter2@{host}", "error"),
        ("s3://cache/x?access_key_id=a&secret_access_key=hunter2", "credentials"),
        ("s3://a:hunter2@cache/x", "error"),
        ("s3://cache/x?secret=hunter2", "error"),
    ],
)
def test_credentials_reach_no_message(machines, capsys, caplog, address, cause):
    def answer(request):
        return b"-WRONGPASS hunter2\r\n" if request.startswith(b"*") else http(403, "<Error>hunter2</Error>")

    caplog.set_level("DEBUG", "preheat")
    with fake_server(answer) as port:
        machines.use(s3_variables(port) | {"PREHEAT_REMOTE": address.format(host=f"{HOST}:{port}")})
        cache = machines.new()
        assert load(cache, "k") == [] and preheat.stats().remote_failures == {cause: 1}
        cache.publish("k", *entry("one"))
        assert [main(["push"]), main(["pull"])] == [1, 1]
    printed = capsys.readouterr()
    assert len(machines.warnings) == 1 and len(printed.err.splitlines()) == 2
    assert "hunter2" not in repr([machines.warnings, printed, caplog.text])


@pytest.mark.parametrize(
    ("variables", "options", "signed_with"),
    [
        ({}, "", "DEFAULTKEY/*/us-west-1"),
        ({"AWS_PROFILE": "team"}, "", "TEAMKEY/*/eu-north-1"),
        ({"AWS_PROFILE": "team", "AWS_REGION": "sa-east-1"}, "", "TEAMKEY/*/sa-east-1"),
        ({"AWS_PROFILE": "team", "AWS_DEFAULT_REGION": "sa-east-1"}, "", "TEAMKEY/*/sa-east-1"),
        ({"AWS_ACCESS_KEY_ID": "ENVKEY", "AWS_SECRET_ACCESS_KEY": "x"}, "", "ENVKEY/*/us-west-1"),
        ({"AWS_ACCESS_KEY_ID": "ENVKEY", "AWS_SECRET_ACCESS_KEY": "x"}, "?profile=team", "TEAMKEY/*/eu-north-1"),
        ({"AWS_REGION": "sa-east-1"}, "?region=ca-central-1", "DEFAULTKEY/*/ca-central-1"),
    ],
)
def test_aws_profiles_and_regions_are_those_of_the_aws_tools(machines, tmp_path, variables, options, signed_with):
    requests = []
    with fake_server(lambda request: requests.append(request.decode()) or http(404)) as port:
        endpoint = f"endpoint_url = http://{HOST}:{port}"
        Path("config").write_text(
            f"[default]\nregion = us-west-1\n{endpoint}\n[profile team]\nregion = eu-north-1\nservices = own\n"
            f"[services own]\ns3 =\n  {endpoint}\n"
        )
        keys = "[{0}]\naws_access_key_id = {1}KEY\naws_secret_access_key = x\n"
        Path("credentials").write_text(keys.format("default", "DEFAULT") + keys.format("team", "TEAM"))
        files = {
            "AWS_CONFIG_FILE": str(tmp_path / "config"),
            "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "credentials"),
        }
        unset = dict.fromkeys(["AWS_ENDPOINT_URL_S3", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION"], "")
        machines.use(s3_variables(port) | unset | files | variables)
        assert open_store(f"s3://cache{options}").get("entries/a/b") is None
    key, _, region = requests[0].partition("Credential=")[2].split("/")[:3]
    assert f"{key}/*/{region}" == signed_with


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_google_and_azure_urls_ask_for_the_object_under_their_prefix(machines, scheme):
    requests = []
    with fake_server(lambda request: requests.append(request.decode()) or http(404)) as port:
        endpoint = f"http://{HOST}:{port}"
        account = {"gcs_base_url": endpoint, "disable_oauth": True}
        account |= dict.fromkeys(["client_email", "private_key", "private_key_id"], "")
        options = {
            "gs": {"service_account_key": json.dumps(account)},
            "az": {"account_name": "dummy", "account_key": "ZHVtbXk=", "endpoint": endpoint},
        }
        machines.use(s3_variables(port))
        assert open_store(f"{scheme}://cache/team?{urlencode(options[scheme])}").get("entries/a/b") is None
    assert unquote(requests[0]).startswith("GET /cache/team/v1/entries/a/b ")


def test_bucket_in_another_region_is_followed(machines):
    def answer(request):
        return http(404) if b"/eu-north-1/s3" in request else http(301, headers="x-amz-bucket-region: eu-north-1\r\n")

    with fake_server(answer) as port:
        machines.use(s3_variables(port))
        assert open_store("s3://cache").get("entries/a/b") is None


def test_missing_aws_profile_or_bucket_is_named(machines, s3):
    machines.use(s3)
    with pytest.raises(RemoteFault, match="no such bucket"):
        open_store("s3://absent").list("entries/a")
    assert load(machines.new(remote="s3://cache?profile=absent"), "k") == []
    assert "no AWS profile 'absent'" in machines.warnings[0] and preheat.stats().remote_failures == {"credentials": 1}


def test_shared_folder_is_refused_only_if_everyone_can_write_and_passes_its_permissions_on(machines, tmp_path):
    shared = tmp_path / "shared"
    shared.mkdir()
    shared.chmod(0o2770)
    machines.new(remote=str(shared)).publish("k", *entry("one"))
    assert load(machines.new(remote=f"file://{shared}"), "k") == ONE
    assert {path.stat().st_mode & 0o7777 for path in shared.rglob("*") if path.is_dir()} == {0o2770}
    shared.chmod(0o777)
    assert load(machines.new(remote=str(shared)), "k") == [] and "trust_dir" in machines.warnings[0]
    assert load(machines.new(remote=str(shared), trust_dir=True), "k") == ONE


def command(capsys, *argv, status=0):
    assert main([*map(str, argv), "--json"]) == status
    return {name: count for name, count in json.loads(capsys.readouterr().out).items() if count and "bytes" not in name}


@pytest.mark.parametrize("kind", KINDS)
def test_push_and_pull_copy_what_is_lacking(machines, empty_remote, capsys, kind):
    first = machines.new()
    for name in ("one", "two", "broken"):
        first.publish(name, *entry(name))
    first.store.put(blob_key(entry("broken")[0].program), b"damage")
    machines.use(variables := empty_remote(kind))
    assert command(capsys, "push", status=1) == {"copied": 2, "damaged": 1}
    open_store(variables["PREHEAT_REMOTE"]).delete(blob_key(entry("one")[0].program))
    assert command(capsys, "push", status=1) == {"copied": 1, "present": 1, "damaged": 1}
    second = machines.new()
    assert [command(capsys, "pull"), command(capsys, "pull")] == [{"copied": 2}, {"present": 2}]
    second.store.put(second.store.list("entries/one")[0], b"damage")
    assert command(capsys, "pull") == {"copied": 1, "present": 1}
    assert load(Cache(DirectoryStore(second.local.folder)), "one") == ONE and verify(second.local).damaged == {}


def test_push_to_a_stalled_server_ends_with_one_line(machines, capsys):
    with broken_server("redis", "stalling") as variables:
        machines.new().publish("k", *entry("one"))
        assert main(["push", "--remote", variables["PREHEAT_REMOTE"], "--timeout", "0.2"]) == 1
    assert capsys.readouterr().err.endswith("did not answer within 0.2 s (the setting `timeout`)\n")


@pytest.mark.parametrize("kind", ["redis", "s3"])
def test_forked_child_and_its_parent_both_go_on_using_the_remote(machines, empty_remote, kind):
    machines.use(empty_remote(kind))
    builder = machines.new()
    for name in "abc":
        builder.publish(name, *entry(name))
    cache = machines.new()
    assert load(cache, "a") == [b"program of a"]
    if (child := os.fork()) == 0:
        try:
            cache.publish("child", *entry("child"))
            preheat.flush()
            os._exit(int(load(cache, "b") != [b"program of b"] or bool(machines.warnings)))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert load(cache, "c") == [b"program of c"] and load(machines.new(), "child") == [b"program of child"]


@pytest.mark.parametrize(
    "address",
    ["s3:/b?key=SECRET&endpoint=http://h", "redis://user:SECRET", "redis://:SECRET127.0.0.1:1", "s3://b&key=SECRET"],
)
def test_mistyped_address_shows_no_secret(address):
    from preheat.store.address import shown

    assert "SECRET" not in shown(address) and shown("redis://u:SECRET@h:1/0?a=b") == "redis://h:1/0"


def test_open_folder_that_appears_later_is_refused(tmp_path):
    from preheat.store import DirectoryStore, StoreError

    store = DirectoryStore(tmp_path / "late")
    DirectoryStore(tmp_path / "late").put("entries/a/b", b"code")
    (tmp_path / "late").chmod(0o777)
    with pytest.raises(StoreError, match="other users can write"):
        store.get("entries/a/b")


def test_copy_that_is_cut_short_has_delivered_the_marks_of_quarantine():
    from preheat.entry.records import Quarantine
    from preheat.store import MemoryStore, copy
    from preheat.store.cache import Cache

    source, destination = Cache(MemoryStore()), MemoryStore()
    for number in range(50):
        source.publish("k", *entry(str(number)))
    mark = source.publish("program", Quarantine(name="0", finding="wrong"), {})
    with pytest.raises(ZeroDivisionError):
        copy(source.store, destination, progress=lambda done, total: 1 / 0)
    assert [item.key for item in destination.scan()] == [mark]


def test_push_signs_and_pull_takes_only_what_is_trusted(machines, empty_remote, capsys):
    assert main(["keygen", "ours"]) == 0
    builder = machines.new()
    builder.publish("k", *entry("one"))
    machines.use(variables := empty_remote("redis"))
    machines.new(dir=builder.local.folder)
    assert main(["push", "--signing-key", "ours"]) == 0
    machines.new().publish("k", *entry("unsigned"))
    cache = machines.new()
    capsys.readouterr()
    assert main(["pull", "--trusted-keys", "ours.pub", "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["untrusted"] == 1 and len(cache.find(Entry, "k").records) == 1
    assert len(open_store(variables["PREHEAT_REMOTE"]).list("entries/k")) == 2
    # The builder's own copy has no signature, and gets it from the remote.
    assert load(machines.new(dir=builder.local.folder, trusted_keys="ours.pub"), "k") == ONE
    assert preheat.stats().remote_hits == 1
