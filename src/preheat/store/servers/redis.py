"""A store in Redis.

Each object is a string, ``<prefix>:v1:<key>``. A set, ``<prefix>:v1:<kind>/<group>``, names the objects of a group, so
that a lookup scans nothing. Blobs are only ever read by name, and have no sets. Everything expires, counted from when
it was last written or read.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from preheat.counters import Cause
from preheat.errors import RemoteFault, StoreError
from preheat.settings import parse_seconds
from preheat.store.base import Item, checked, is_key
from preheat.store.leases.lease import Claim, Lock
from preheat.store.objects import BLOBS

DEFAULT_EXPIRY = "30d"
_PAGE = 1000
_KNOWN_ERRORS = {
    "maxmemory": "it is out of memory",
    "read only": "it is a read-only replica",
    "db index": "there is no such database",
    "cluster": "Redis Cluster is not supported",
    "hash to the same slot": "Redis Cluster is not supported",
}
_NETWORK_ERRORS = re.compile(r"Connection refused|Name or service not known|certificate verify failed|SSL", re.I)

# KEYS: the lease, and the stream of its endings. ARGV: our token, the expiry, the last ending that we have seen.
_CLAIM = """
local last = ARGV[3]
if last == '' then
    local newest = redis.call('XREVRANGE', KEYS[2], '+', '-', 'COUNT', 1)[1]
    last = newest and newest[1] or '0-0'
else
    local seen = last
    for _, ending in ipairs(redis.call('XRANGE', KEYS[2], seen, '+')) do
        if ending[1] ~= seen and ending[2][2] == 'clean' then return {'DONE', last, 0} end
        last = ending[1]
    end
end
if redis.call('SET', KEYS[1], ARGV[1], 'NX', 'PX', ARGV[2]) then return {'TAKEN', last, 0} end
return {'BUSY', last, redis.call('PTTL', KEYS[1])}
"""
_RENEW = "if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('PEXPIRE', KEYS[1], ARGV[2]) end"
_RELEASE = """
if redis.call('GET', KEYS[1]) == ARGV[1] then
    redis.call('DEL', KEYS[1])
    redis.call('XADD', KEYS[2], 'MAXLEN', 64, '*', 'end', ARGV[2])
    redis.call('EXPIRE', KEYS[2], 600)
end
"""


def _fault(error: Exception) -> Exception:
    if isinstance(error, redis.AuthenticationError | redis.exceptions.NoPermissionError):
        return RemoteFault(Cause.CREDENTIALS, "refused the credentials")
    if isinstance(error, redis.TimeoutError):
        return TimeoutError("Redis did not answer in time")
    if isinstance(error, redis.ConnectionError):
        detail = _NETWORK_ERRORS.search(str(error))
        return RemoteFault(Cause.REFUSED, "cannot be reached" + (f": {detail[0]}" if detail else ""))
    if isinstance(error, redis.ResponseError):
        known = (text for sign, text in _KNOWN_ERRORS.items() if sign in f"{error!r} {error}".lower())
        return RemoteFault(Cause.ERROR, f"failed: {next(known, 'it answered with an error')}")
    return RemoteFault(Cause.LYING, "does not answer as Redis would")


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    """Turns any error in the block into a store's. A reply of the wrong shape can raise anything."""
    try:
        yield
    except StoreError:
        raise
    except Exception as error:
        raise _fault(error) from None


class RedisStore:
    """A store in Redis. The URL takes ``expire`` and ``prefix`` beside the client's own options."""

    def __init__(self, url: str, timeout: float, readonly: bool = False) -> None:
        self._timeout = timeout
        self._readonly = readonly
        self._blocking_clients: dict[float, Any] = {}
        try:
            parts = urlsplit(url)
            options = dict(parse_qsl(parts.query))
            expiry, prefix = options.pop("expire", DEFAULT_EXPIRY), options.pop("prefix", "preheat")
            # A password with a bare slash would have its first part taken for the host, and sent to a name server.
            if not parts.hostname or parts.fragment or not re.fullmatch(r"/?\d*", parts.path):
                raise ValueError
            self._url = parts._replace(query=urlencode(options)).geturl()
            self._client = self._connect(timeout)
            self._client.connection_pool.connection_class(**self._client.connection_pool.connection_kwargs)
        except (ValueError, TypeError, redis.RedisError):
            raise StoreError(
                "expected redis://[USER:PASSWORD@]HOST[:PORT][/DB][?OPTIONS], with the password percent-encoded"
            ) from None
        try:
            self._expiry_ms = max(1, round(1000 * parse_seconds(expiry)))
        except ValueError as error:
            raise StoreError(f"the option expire: {error}") from None
        if not re.fullmatch(r"[\w.:-]+", prefix):
            raise StoreError("the option prefix takes letters, digits and _ . : -")
        self._prefix = f"{prefix}:v1:"

    def _connect(self, timeout: float) -> Any:
        # One more try, for a connection that was dropped while it lay idle.
        retry = Retry(NoBackoff(), 1, (redis.ConnectionError,))
        return redis.Redis.from_url(
            self._url, socket_timeout=timeout, socket_connect_timeout=timeout, retry=retry, protocol=2
        )

    def _index(self, key: str) -> str | None:
        return None if key.startswith(f"{BLOBS}/") else self._prefix + key.rpartition("/")[0]

    def get(self, key: str) -> bytes | None:
        name = self._prefix + checked(key)
        with _translated():
            commands = self._client.pipeline(transaction=False).get(name)
            for each in () if self._readonly else filter(None, (name, self._index(key))):
                commands.pexpire(each, self._expiry_ms)
            # A replica, or a user who may only read, refuses the rest.
            data = commands.execute(raise_on_error=False)[0]
            if not isinstance(data, bytes | None):
                raise data if isinstance(data, Exception) else TypeError()
            return data

    def put(self, key: str, data: bytes) -> None:
        name = self._prefix + checked(key)
        with _translated():
            # The object before its name, and no transaction, which some proxies lack.
            commands = self._client.pipeline(transaction=False).set(name, data, px=self._expiry_ms)
            if index := self._index(key):
                commands.sadd(index, key).pexpire(index, self._expiry_ms)
            commands.execute()

    def delete(self, key: str) -> None:
        name = self._prefix + checked(key)
        with _translated():
            commands = self._client.pipeline(transaction=False).delete(name)
            if index := self._index(key):
                commands.srem(index, key)
            commands.execute()

    def list(self, group: str) -> list[str]:
        if (index := self._index(checked(f"{group}/x"))) is None:
            return sorted(item.key for item in self._matching(f"{group}/*"))
        with _translated():
            keys = sorted({key.decode() for key in self._client.sscan_iter(index, count=_PAGE)})
            commands = self._client.pipeline(transaction=False)
            for key in keys:
                commands.exists(self._prefix + key)
            present = dict(zip(keys, commands.execute(), strict=True))
            if (expired := [key for key in keys if not present[key]]) and not self._readonly:
                with contextlib.suppress(redis.ResponseError):
                    self._client.srem(index, *expired)
            return [key for key in keys if present[key]]

    def scan(self, kind: str = "") -> Iterator[Item]:
        return self._matching(f"{kind or '*'}/*/*")

    def _matching(self, pattern: str) -> Iterator[Item]:
        # SCAN may give a key twice.
        seen: set[str] = set()
        with _translated():
            names = self._client.scan_iter(self._prefix + pattern, count=_PAGE)
            while page := [name.decode(errors="replace") for name in itertools.islice(names, _PAGE)]:
                keys = sorted(set(filter(is_key, (name.removeprefix(self._prefix) for name in page))) - seen)
                seen.update(keys)
                commands = self._client.pipeline(transaction=False)
                for key in keys:
                    commands.strlen(self._prefix + key).pttl(self._prefix + key)
                answers = commands.execute()
                for key, size, left in zip(keys, answers[::2], answers[1::2], strict=True):
                    # -2 is for a key that has just gone.
                    if left != -2:
                        yield Item(key, size, time.time() - max(0, self._expiry_ms - left) / 1000)

    def lock(self, name: str, expiry: float) -> Lock:
        if expiry not in self._blocking_clients:
            self._blocking_clients[expiry] = self._connect(self._timeout + expiry)
        return _RedisLock(self._blocking_clients[expiry], f"{self._prefix}lease:{name}", expiry)


class _RedisLock:
    """A key that expires unless its holder renews it. Waiters block on a stream, so that one ending wakes them all."""

    def __init__(self, client: Any, name: str, expiry: float) -> None:
        self._client = client
        self._name, self._endings = name, f"{name}:endings"
        self._expiry_ms = max(1, round(1000 * expiry))
        self._token = os.urandom(16).hex()
        self._last_ending = b""
        self._expires_in = 0.0

    def _run(self, script: str, *arguments: object) -> Any:
        return self._client.eval(script, 2, self._name, self._endings, self._token, *arguments)

    def claim(self) -> Claim:
        with _translated():
            word, self._last_ending, left = self._run(_CLAIM, self._expiry_ms, self._last_ending)
            self._expires_in = (self._expiry_ms if left < 0 else left) / 1000
            return Claim[word.decode()]

    def pause(self, seconds: float) -> None:
        with _translated():
            # Never 0, which would block for ever.
            block = 1 + int(1000 * min(seconds, self._expires_in))
            self._client.xread({self._endings: self._last_ending}, count=1, block=block)

    def renew(self) -> None:
        with _translated():
            self._run(_RENEW, self._expiry_ms)

    def release(self, clean: bool) -> None:
        with _translated():
            self._run(_RELEASE, "clean" if clean else "failed")
