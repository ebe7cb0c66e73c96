"""What real servers do beyond the contract: permissions, limits, expiry, clusters and certificates."""

import os
import ssl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import redis
from support.other_servers import port_of, sentinel
from support.servers import HOST, broken_server, entry, load, redis_server, s3_variables, tiers_replaced

import preheat
from preheat.cli import doctor
from preheat.errors import RemoteFault
from preheat.host import stores
from preheat.store import MemoryStore, StoreError, copy, open_store
from preheat.store.address import shown
from preheat.store.cache import Cache

DAY = 86400
# As docs/stores.md lists them.
READING = "+get +sscan +exists"
WRITING = f"{READING} +set +sadd +srem +pttl +pexpire"
LEASING = "+eval +xadd +xread +xrange +xrevrange"


def names(store, group="entries/k"):
    return sorted(record.name for key, record in Cache(store).every(type(entry("")[0])) if key.startswith(group))


@pytest.fixture(scope="module")
def strict_redis():
    """A server with small limits, and a user for each set of commands."""
    users = {
        "reader": READING,
        "writer": WRITING,
        "no-del": f"{WRITING} {LEASING}",
        "full": f"{WRITING} {LEASING} +del",
    }
    options = [word for name, rules in users.items() for word in ("--user", name, "on", ">x", "~*", *rules.split())]
    with redis_server("--proto-max-bulk-len", "1mb", *options) as variables:
        yield variables["PREHEAT_REMOTE"]


def as_user(url, user, prefix):
    return f"{url.replace('//', f'//{user}:x@')}?prefix={prefix}"


def test_user_who_may_not_delete_goes_on_uploading_and_leasing(machines, strict_redis):
    cache = machines.new(remote=as_user(strict_redis, "no-del", "a"))
    cache.retire(cache.publish("k", *entry("old")))
    for name in ("new", "newer"):
        with stores.lease("k", wait=0.01) as turn:
            assert turn.held
            cache.publish("k", *entry(name))
    assert cache.remote.uploads.finish() and preheat.stats().remote_failures == {"credentials": 1}
    assert "does not allow this user the command DEL" in machines.warnings[0]
    assert len(load(machines.new(remote=as_user(strict_redis, "reader", "a")), "k")) == 3 and machines.warnings == []


@pytest.mark.parametrize("megabytes", [2, 20])
def test_value_that_is_too_large_holds_up_no_other(machines, strict_redis, megabytes):
    cache, large = machines.new(remote=f"{strict_redis}?prefix=b{megabytes}"), os.urandom(megabytes * 10**6)
    for name in "abcd":
        cache.publish("large", *entry(name, large))
    cache.publish("k", *entry("small"))
    assert not cache.remote.uploads.finish() and names(cache.remote.store(), "entries") == ["small"]
    assert f"refused a value of {megabytes}.0 MB; see its proto-max-bulk-len" in machines.warnings[0]


class Refusing(MemoryStore):
    def __init__(self):
        super().__init__()
        self.refused, self.asked = lambda key, data: False, 0

    def put(self, key, data):
        self.asked += 1
        if self.refused(key, data):
            raise PermissionError(13, "refused")
        super().put(key, data)


def test_record_is_not_removed_before_its_refused_replacement_has_arrived(machines):
    machines.new()
    with tiers_replaced(MemoryStore(), remote := Refusing()):
        cache = stores.current()
        old = cache.publish("k", *entry("old"))
        remote.refused = lambda key, data: key.startswith("entries") and b"replacement" in data
        cache.publish("k", *entry("replacement"))
        cache.retire(old)
        cache.publish("k", *entry("other"))
        preheat.flush()
        assert names(remote) == ["old", "other"]
        remote.refused = lambda key, data: False
        preheat.flush()
        assert names(remote) == ["other", "replacement"]


def test_store_that_refuses_every_write_is_left_alone(machines):
    machines.new()
    with tiers_replaced(MemoryStore(), remote := Refusing()):
        remote.refused = lambda key, data: True
        for number in range(20):
            stores.current().publish("k", preheat.entry.records.Tuning(files={str(number): b""}), {})
        assert not stores.current().remote.uploads.finish() and remote.asked == 3
        remote.refused = lambda key, data: False
        preheat.flush()
        assert len(remote.list("autotune/k")) == 20


@pytest.mark.parametrize(
    ("user", "readonly", "expected"),
    [
        ("full", False, [("ok", "answers")]),
        ("no-del", False, [("note", "the command DEL; nothing can be deleted")]),
        ("writer", False, [("note", "DEL"), ("note", "the command EVAL; no lease")]),
        ("reader", False, [("problem", "the command SET; nothing can be uploaded")]),
        ("reader", True, [("ok", "nothing is written")]),
    ],
)
def test_doctor_tries_each_permission(machines, strict_redis, user, readonly, expected):
    machines.new(remote=as_user(strict_redis, user, "c"), remote_readonly=readonly)
    found = list(doctor._remote())
    assert [it.state for it in found] == [state for state, _ in expected], found
    assert all(text in it.text for it, (_, text) in zip(found, expected, strict=True)), found


def test_push_mends_an_evicted_set_of_names(redis_url):
    local, remote = MemoryStore(), open_store(f"{redis_url}?prefix=evicted")
    key = Cache(local).publish("k", *entry("one"))
    copy(local, remote)
    assert redis.Redis.from_url(redis_url).delete("evicted:v1:entries/k") and remote.list("entries/k") == []
    assert copy(local, remote).copied == 1 and remote.list("entries/k") == [key]
    assert copy(local, remote).present == 1


def test_no_client_shortens_an_expiry_and_a_read_only_one_leaves_it(redis_url):
    server, url = redis.Redis.from_url(redis_url), f"{redis_url}?prefix=year"

    def days():
        return [round(server.ttl(name) / DAY) for name in ("year:v1:entries/k/a", "year:v1:entries/k")]

    open_store(f"{url}&expire=365d").put("entries/k/a", b"1")
    assert open_store(url).get("entries/k/a") and days() == [365, 365]
    open_store(url).put("entries/k/a", b"1")
    assert days() == [365, 365]
    assert open_store(f"{url}&expire=400d", readonly=True).get("entries/k/a") and days() == [365, 365]
    assert open_store(f"{url}&expire=400d").get("entries/k/a") and days() == [400, 400]


@pytest.mark.parametrize("kind", ["redis", "cluster", "sentinel", "valkey"])
def test_waiter_outlasts_the_urls_socket_timeout_and_finds_the_entry(machines, empty_remote, kind):
    url = empty_remote(kind)["PREHEAT_REMOTE"]
    store = open_store(f"{url}&socket_timeout=0.3")
    holder, waiter = store.lock("k", 10), store.lock("k", 10)
    assert [holder.claim().name, waiter.claim().name] == ["TAKEN", "BUSY"]
    waiter.pause(0.4)
    with ThreadPoolExecutor(1) as pool:
        woken = pool.submit(waiter.pause, 10)
        holder.release(clean=True)
        woken.result(5)
    assert [waiter.claim().name, store.lock("k", 10).claim().name] == ["DONE", "TAKEN"]
    machines.new(remote=url).publish("k", *entry("one"))
    assert load(machines.new(remote=url), "k") == [b"program of one"] and machines.warnings == []


def test_wrong_kind_of_url_says_which_to_use(redis_url, cluster_url, sentinel_url):
    for url, message in {
        cluster_url.replace("+cluster", ""): r"begin its URL with redis\+cluster://",
        redis_url.replace("redis:", "redis+cluster:"): "it is not a cluster",
        sentinel_url.replace("+sentinel", "").removesuffix("/main"): r"begins with redis\+sentinel://",
        sentinel_url.replace("/main", "/other"): "no sentinel that answers knows a master",
        sentinel_url.removesuffix("/main"): "/MASTER",
        f"{cluster_url}/3": r"expected redis\+cluster://",
    }.items():
        with pytest.raises(StoreError, match=message):
            for group in "abcdef":
                open_store(url).list(f"entries/{group}")


def test_dead_first_server_is_passed_over(cluster_url):
    with broken_server("redis", "refusing") as variables:
        dead = f"{HOST}:{port_of(variables)}"
        assert open_store(cluster_url.replace("//", f"//{dead},")).get("entries/a/b") is None
        for url in (f"redis+cluster://:hunter2@{dead},{dead}", f"redis+sentinel://:hunter2@{dead},{dead}/main"):
            with pytest.raises(RemoteFault, match="cannot be reached") as caught:
                open_store(url).get("entries/a/b")
            assert caught.value.cause == "refused" and shown(url) == url.replace(":hunter2@", "")


def test_client_follows_the_sentinel_to_a_new_master(tmp_path):
    with broken_server("redis", "refusing") as dead, redis_server("--requirepass", "data") as second:
        first = redis_server("--requirepass", "data")
        with sentinel(tmp_path, port_of(first.__enter__()), "requirepass watch") as port:
            try:
                places = f"{HOST}:{port_of(dead)},{HOST}:{port}"
                store = open_store(f"redis+sentinel://:data@{places}/main/2?sentinel_password=watch")
                store.put("entries/a/b", b"first")
            finally:
                first.__exit__(None, None, None)
            watcher = redis.Redis(HOST, port, password="watch")
            watcher.sentinel_remove("main")
            watcher.sentinel_monitor("main", HOST, port_of(second), 1)
            store.put("entries/a/b", b"second")
        assert redis.Redis(HOST, port_of(second), 2, "data").get("preheat:v1:entries/a/b") == b"second"


def test_s3_trusts_the_authority_in_aws_ca_bundle(machines, tmp_path):
    def openssl(words):
        line = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
        subprocess.run([*line, *words.split()], check=True, capture_output=True)

    class Absent(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(404)

    openssl("-subj /CN=authority -keyout ca.key -out ca.pem")
    leaf = f"-addext subjectAltName=IP:{HOST} -addext basicConstraints=CA:FALSE"
    openssl(f"-subj /CN=server -CA ca.pem -CAkey ca.key {leaf} -keyout server.key -out server.pem")
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain("server.pem", "server.key")
    with ThreadingHTTPServer((HOST, 0), Absent) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        machines.use(s3_variables(0) | {"AWS_ENDPOINT_URL_S3": f"https://{HOST}:{server.server_port}"})
        try:
            for bundle, message in (("", "cannot be reached"), ("absent", "cannot read"), ("ca.key", "no certificate")):
                machines.use({"AWS_CA_BUNDLE": bundle})
                with pytest.raises(StoreError, match=message):
                    open_store("s3://cache").get("entries/a/b")
            machines.use({"AWS_CA_BUNDLE": "ca.pem"})
            assert open_store("s3://cache").get("entries/a/b") is None
        finally:
            server.shutdown()


def test_child_of_a_program_that_used_obstore_itself_reaches_the_store(machines, empty_remote):
    machines.use(empty_remote("s3"))
    program = """
import os, signal, obstore.store
obstore.store.MemoryStore().put("a", b"")
if os.fork() == 0:
    signal.alarm(30)
    from preheat.store import open_store
    open_store(os.environ["PREHEAT_REMOTE"]).put("entries/a/b", b"child")
else:
    os.wait()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    assert open_store(os.environ["PREHEAT_REMOTE"]).get("entries/a/b") == b"child"
