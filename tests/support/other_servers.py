"""Redis as a cluster and behind a sentinel, and other makers' servers where they are installed. All are on loopback."""

import base64
import contextlib
import email.utils
import hmac
import json
import shutil
import time
import urllib.request

import pytest
import redis

from support.servers import HOST, free_port, redis_server, s3_variables, serving


def program(name):
    return shutil.which(name) or pytest.skip(f"there is no {name} on PATH")


def until(is_so):
    give_up = time.monotonic() + 60
    while not is_so():
        assert time.monotonic() < give_up
        time.sleep(0.05)


def port_of(variables):
    return int(variables["PREHEAT_REMOTE"].rpartition(":")[2])


@pytest.fixture(scope="session")
def cluster_url():
    with contextlib.ExitStack() as stack:
        buses = [free_port(), free_port()]
        options = ("--cluster-enabled", "yes", "--cluster-port")
        ports = [port_of(stack.enter_context(redis_server(*options, bus))) for bus in buses]
        nodes = [redis.Redis(HOST, port) for port in ports]
        for node, slots in zip(nodes, [(0, 8191), (8192, 16383)], strict=True):
            node.execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
        nodes[0].execute_command("CLUSTER", "MEET", HOST, ports[1], buses[1])
        until(lambda: all(node.cluster("info")["cluster_state"] == "ok" for node in nodes))
        yield f"redis+cluster://{HOST}:{ports[0]}"


@contextlib.contextmanager
def sentinel(folder, master_port, *lines):
    port = free_port()
    settings = [f"bind {HOST}", f"port {port}", f"dir {folder}", f"sentinel monitor main {HOST} {master_port} 1"]
    (file := folder / "sentinel.conf").write_text("\n".join([*settings, *lines]))
    with serving([program("redis-server"), file, "--sentinel"], port):
        yield port


@pytest.fixture(scope="session")
def sentinel_url(redis_url, tmp_path_factory):
    with sentinel(tmp_path_factory.mktemp("sentinel"), redis_url.rpartition(":")[2]) as port:
        yield f"redis+sentinel://{HOST}:{port}/main"


@pytest.fixture(scope="session")
def valkey_url(tmp_path_factory):
    port, folder = free_port(), tmp_path_factory.mktemp("valkey")
    with serving([program("valkey-server"), "--bind", HOST, "--port", port, "--save", "", "--dir", folder], port):
        yield f"redis://{HOST}:{port}"


@pytest.fixture(scope="session")
def seaweedfs(tmp_path_factory):
    import botocore.session

    folder, options = tmp_path_factory.mktemp("seaweedfs"), []
    ports = {
        f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    variables = s3_variables(ports["s3.port"])
    keys = {"accessKey": variables["AWS_ACCESS_KEY_ID"], "secretKey": variables["AWS_SECRET_ACCESS_KEY"]}
    users = {"identities": [{"name": "test", "credentials": [keys], "actions": ["Admin"]}]}
    (folder / "s3.json").write_text(json.dumps(users))
    options += [f"-{name}={port}" for name, port in ports.items()]
    options += [f"-ip={HOST}", f"-dir={folder}", f"-s3.config={folder}/s3.json", "-s3.port.iceberg=0"]
    options += ["-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.preStopSeconds=0"]
    with serving([program("weed"), "server", "-s3", *options], ports["s3.port"], cwd=folder):
        endpoint = variables["AWS_ENDPOINT_URL_S3"]
        login = {"aws_access_key_id": keys["accessKey"], "aws_secret_access_key": keys["secretKey"]}
        client = botocore.session.Session().create_client("s3", "us-east-1", endpoint_url=endpoint, **login)
        client.create_bucket(Bucket="cache")
        yield variables


@pytest.fixture(scope="session")
def azurite():
    port, key = free_port(), base64.b64encode(b"dummy").decode()
    options = ["--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck", "--silent"]
    command = ["env", f"AZURITE_ACCOUNTS=dummy:{key}", program("azurite-blob"), "--blobHost", HOST, "--blobPort", port]
    with serving([*command, *options], port):
        headers = {"x-ms-date": email.utils.formatdate(usegmt=True), "x-ms-version": "2021-08-06"}
        signed = ["PUT", *[""] * 11, *map(":".join, headers.items()), "/dummy/dummy/cache", "restype:container"]
        signature = base64.b64encode(hmac.digest(b"dummy", "\n".join(signed).encode(), "sha256")).decode()
        endpoint, headers["Authorization"] = f"http://{HOST}:{port}/dummy", f"SharedKey dummy:{signature}"
        request = urllib.request.Request(f"{endpoint}/cache?restype=container", headers=headers, method="PUT")
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).close()
        account = {"AZURE_STORAGE_ACCOUNT_NAME": "dummy", "AZURE_STORAGE_ACCOUNT_KEY": key}
        yield (
            s3_variables(port) | account | {"AZURE_STORAGE_ENDPOINT": endpoint, "PREHEAT_REMOTE": "az://cache/preheat"}
        )
