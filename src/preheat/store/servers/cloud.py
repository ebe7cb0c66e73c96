"""A store in S3, Google Cloud Storage or Azure Blob Storage: one object per key, under ``<prefix>/v1/``."""

# ruff: noqa: E402

from __future__ import annotations

import contextlib
import datetime
import functools
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar
from urllib.parse import parse_qsl, urlsplit

# obstore's threads are shared by the whole process, and a forked child has none of them. If the program has imported
# obstore itself, that may have been before a fork, so no process is known to have them.
_pid_with_threads = None if "obstore" in sys.modules else os.getpid()

import obstore.exceptions
import obstore.store

from preheat.counters import Cause
from preheat.errors import RemoteFault, StoreError
from preheat.store.base import Item, checked, is_key
from preheat.store.directory import LAYOUT
from preheat.store.servers import aws

T = TypeVar("T")
_PAGE = 1000
_CLIENTS = {"s3": "S3Store", "gs": "GCSStore", "az": "AzureStore"}
_WRONG_REGION = re.compile(r"redirect without LOCATION|AuthorizationHeaderMalformed|PermanentRedirect")
_REFUSED_CREDENTIALS = re.compile(
    r"status code: 40[13]|ExpiredToken|InvalidToken|token request|AuthenticationFailed|AuthorizationFailure"
)
_NO_BUCKET = re.compile(r"NoSuchBucket|ContainerNotFound")
_UNREACHABLE = re.compile(r"Connection refused|Connection reset|dns error|invalid peer certificate|kind: Connect")
_NONSENSE = re.compile(r"invalid (list |XML )?response|Invalid\w*Response|Parse\(|kind: Decode|[Hh]eader|Body", re.I)


def _fault(error: Exception) -> Exception:
    text = str(error)
    refusals = (obstore.exceptions.PermissionDeniedError, obstore.exceptions.UnauthenticatedError)
    if isinstance(error, refusals) or _REFUSED_CREDENTIALS.search(text):
        return RemoteFault(Cause.CREDENTIALS, "refused the credentials")
    if _NO_BUCKET.search(text):
        return RemoteFault(Cause.ERROR, "failed: there is no such bucket")
    if _WRONG_REGION.search(text):
        return RemoteFault(Cause.ERROR, "failed: the bucket is in another region; set AWS_REGION")
    if status := re.search(r"status code: (\d{3})", text):
        return RemoteFault(Cause.ERROR, f"failed with HTTP status {status[1]}")
    if re.search(r"kind: Timeout|timed out", text):
        return TimeoutError("the object store did not answer in time")
    if detail := _UNREACHABLE.search(text):
        return RemoteFault(Cause.REFUSED, f"cannot be reached: {detail[0].replace('kind: Connect', 'no connection')}")
    if _NONSENSE.search(text):
        return RemoteFault(Cause.LYING, "does not answer as an object store would")
    if "error sending request" in text:
        return RemoteFault(Cause.REFUSED, "cannot be reached: the connection was closed")
    return RemoteFault(Cause.ERROR, f"failed: {type(error).__name__}")


class CloudStore:
    """A store in a bucket. The URL's options are obstore's own for that service, and ``profile`` for S3."""

    def __init__(self, url: str, timeout: float, is_relay: bool = False) -> None:
        self._direct_pid = os.getpid() if is_relay else _pid_with_threads
        self._url = url
        self._timeout = timeout
        self._client: Any = None
        self._lock = threading.Lock()
        self._relays: dict[int, Any] = {}
        self._region: str | None = None
        self._endpoint: str | None = None
        found = re.fullmatch(r"(\w+)://([\w.-]+)(/[^?#@]*)?(\?.*)?", url)
        if found is None:
            raise StoreError(f"expected {url.partition(':')[0]}://BUCKET[/PREFIX][?OPTIONS], without credentials")
        self._scheme, self._bucket = found[1].lower(), found[2]
        self._prefix = "/".join([*filter(None, (found[3] or "").split("/")), LAYOUT])
        self._options = dict(parse_qsl(urlsplit(url).query))
        self._aws = aws.AwsSetup(self._options) if self._relay() is None and self._scheme == "s3" else None

    def _relay(self) -> Any:
        """Returns the process that makes this one's requests, or None if obstore is sure to work here."""
        if (pid := os.getpid()) == self._direct_pid:
            return None
        if pid not in self._relays:
            from preheat.store.servers.relay import Relay

            self._relays[pid] = Relay(functools.partial(CloudStore, self._url, self._timeout, is_relay=True))
        return self._relays[pid]

    def _connect(self) -> Any:
        config, provider = (dict(self._options), None) if self._aws is None else self._aws.arguments()
        config |= {"region": self._region} if self._region else {}
        self._endpoint = config.get("endpoint")
        timeout, pause = datetime.timedelta(seconds=self._timeout), datetime.timedelta(milliseconds=50)
        # Plain HTTP is used only for an endpoint that the user has written that way.
        client_options: dict[str, object] = {"timeout": timeout, "connect_timeout": timeout, "allow_http": True}
        if self._aws is not None and (authorities := self._aws.authorities()):
            client_options["root_certificate"] = authorities
        retries = {
            "max_retries": 2,
            "retry_timeout": timeout,
            "backoff": {"init_backoff": pause, "max_backoff": 4 * pause, "base": 2},
        }
        try:
            return getattr(obstore.store, _CLIENTS[self._scheme])(
                self._bucket,
                prefix=self._prefix,
                config=config,
                client_options=client_options,
                retry_config=retries,
                credential_provider=provider,
            )
        except Exception as error:
            if isinstance(error, obstore.exceptions.UnknownConfigurationKeyError):
                raise StoreError("its URL has an option that obstore does not know") from None
            raise StoreError("obstore rejects its options, account name or credentials") from None

    def _ask(self, request: Callable[[Any], T]) -> T:
        with self._lock:
            client = self._client = self._client or self._connect()
        try:
            return request(client)
        except Exception as error:
            if not (self._aws and _WRONG_REGION.search(str(error)) and self._follow_bucket(client)):
                raise _fault(error) from None
        return self._ask(request)

    def _follow_bucket(self, failed: Any) -> bool:
        """Switches to the bucket's own region, once, as the AWS tools do. Returns whether to try the request again."""
        with self._lock:
            if self._region is None:
                authorities = self._aws.authorities() if self._aws else None
                self._region = aws.region_of(self._bucket, self._endpoint, self._timeout, authorities) or ""
                self._client = None if self._region else self._client
            return self._client is not failed

    def get(self, key: str) -> bytes | None:
        def read(client: Any) -> bytes | None:
            with _absence_allowed():
                return bytes(client.get(key).bytes())
            return None

        checked(key)
        return relay.call("get", key) if (relay := self._relay()) else self._ask(read)

    def put(self, key: str, data: bytes) -> None:
        checked(key)
        if relay := self._relay():
            relay.call("put", key, data)
        else:
            self._ask(lambda client: client.put(key, data, use_multipart=False))

    def delete(self, key: str) -> None:
        def remove(client: Any) -> None:
            with _absence_allowed():
                client.delete(key)

        checked(key)
        if relay := self._relay():
            relay.call("delete", key)
        else:
            self._ask(remove)

    def list(self, group: str) -> list[str]:
        checked(f"{group}/x")
        return sorted(item.key for item in self.scan(group))

    def scan(self, kind: str = "") -> Iterator[Item]:
        if relay := self._relay():
            yield from relay.call("scan", kind)
            return

        def begin(client: Any) -> tuple[Any, Any]:
            pages = iter(client.list(kind or None, chunk_size=_PAGE))
            return pages, next(pages, None)

        pages, page = self._ask(begin)
        while page is not None:
            items = (Item(it["path"], it["size"], it["last_modified"].timestamp()) for it in page)
            yield from (item for item in items if is_key(item.key))
            page = self._ask(lambda client: next(pages, None))


@contextlib.contextmanager
def _absence_allowed() -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, obstore.exceptions.NotFoundError) as error:
        if _NO_BUCKET.search(str(error)):
            raise
