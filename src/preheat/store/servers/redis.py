"""A store in Redis.

Each object is a string, ``<prefix>:v1:<key>``. A set, ``<prefix>:v1:<kind>/<group>``, names the objects of a group, so
that a lookup scans nothing. Blobs are only ever read by name, and have no sets. Everything expires, counted from when
it was last written or read, and no client shortens the time that another has given.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import redis

from preheat.counters import Cause
from preheat.errors import RemoteFault, StoreError
from preheat.settings import parse_seconds
from preheat.store.base import Item, checked, is_key
from preheat.store.leases.lease import Claim, Lock
from preheat.store.objects import BLOBS
from preheat.store.servers import redis_clients

DEFAULT_EXPIRY = "30d"
_PAGE = 1000
# An expiry that has this share of its time left is not worth a request to renew it.
_FRESH = 0.99
# No server can be set to refuse values below this size.
_ALWAYS_FITS = 2**20
_IS_A_CLUSTER = "it is a Redis Cluster; begin its URL with redis+cluster://, or rediss+cluster:// for TLS"
_KNOWN_ERRORS = {
    "maxmemory": "it is out of memory",
    "read only": "it is a read-only replica",
    "db index": "there is no such database",
    "clusterdown": "the cluster is down",
    "moved": _IS_A_CLUSTER,
    "cluster": _IS_A_CLUSTER,
    "hash to the same slot": _IS_A_CLUSTER,
    "unknown command": "it lacks a command; a sentinel's URL begins with redis+sentinel://",
}
_DENIED_COMMAND = re.compile(r"run the '([a-z|]+)' command")
_COMMANDS = (
    "get",
    "set",
    "del",
    "exists",
    "sadd",
    "srem",
    "sscan",
    "scan",
    "strlen",
    "pttl",
    "pexpire",
    "eval",
    "xread",
)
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
    redis.call('PEXPIRE', KEYS[1], 0)
    redis.call('XADD', KEYS[2], 'MAXLEN', 64, '*', 'end', ARGV[2])
    redis.call('PEXPIRE', KEYS[2], 600000)
end
"""


def _fault(error: Exception) -> Exception:
    if isinstance(error, redis.exceptions.RedisClusterException):
        if "Cluster mode is not enabled" in str(error):
            return RemoteFault(Cause.ERROR, "failed: it is not a cluster; leave +cluster out of its URL")
        cause = error.__cause__
        return _fault(cause) if isinstance(cause, Exception) else RemoteFault(Cause.REFUSED, "cannot be reached")
    if isinstance(error, redis.sentinel.MasterNotFoundError):
        return RemoteFault(Cause.REFUSED, "cannot be reached: no sentinel that answers knows a master of that name")
    if isinstance(error, redis.exceptions.NoPermissionError):
        # Only a name of our own is repeated, since no message quotes a server.
        found = _DENIED_COMMAND.search(str(error))
        what = f"the command {found[1].upper()}" if found and found[1] in _COMMANDS else "a command or a key"
        return RemoteFault(Cause.CREDENTIALS, f"does not allow this user {what}")
    if isinstance(error, redis.AuthenticationError):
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
        # By the seconds for which their reads may block.
        self._made: dict[float, Any] = {}
        self._making = threading.Lock()
        try:
            parts = urlsplit(url)
            options = dict(parse_qsl(parts.query))
            expiry, prefix = options.pop("expire", DEFAULT_EXPIRY), options.pop("prefix", "preheat")
            self._clients = redis_clients.Clients(parts, options)
        except (ValueError, TypeError, redis.RedisError):
            raise redis_clients.malformed(url) from None
        try:
            self._expiry_ms = max(1, round(1000 * parse_seconds(expiry)))
        except ValueError as error:
            raise StoreError(f"the option expire: {error}") from None
        if not re.fullmatch(r"[\w.:-]+", prefix):
            raise StoreError("the option prefix takes letters, digits and _ . : -")
        self._prefix = f"{prefix}:v1:"

    def _client(self, blocking: float = 0.0) -> Any:
        if blocking not in self._made:
            with self._making:
                if blocking not in self._made:
                    self._made[blocking] = self._clients.make(self._timeout, blocking)
        return self._made[blocking]

    def _pipeline(self) -> Any:
        # No transaction, which a cluster and some proxies lack.
        return self._client().pipeline(transaction=False)

    def _names(self, key: str) -> list[str]:
        """Returns the name of an object, and that of its group's set if it has one."""
        return list(filter(None, (self._prefix + checked(key), self._index(key))))

    def _set_expiries(self, milliseconds: dict[str, int]) -> None:
        if milliseconds:
            commands = self._pipeline()
            for name, left in milliseconds.items():
                commands.pexpire(name, left)
            # A replica, or a user who may only read, refuses this.
            commands.execute(raise_on_error=False)

    def _index(self, key: str) -> str | None:
        return None if key.startswith(f"{BLOBS}/") else self._prefix + key.rpartition("/")[0]

    def get(self, key: str) -> bytes | None:
        names = self._names(key)
        with _translated():
            commands = self._pipeline()
            commands.get(names[0])
            for name in () if self._readonly else names:
                commands.pttl(name)
            data, *times = commands.execute(raise_on_error=False)
            if not isinstance(data, bytes | None):
                raise data if isinstance(data, Exception) else TypeError()
            ageing = (it for it, left in zip(names, times, strict=False) if self._is_ageing(left))
            self._set_expiries(dict.fromkeys(ageing, self._expiry_ms))
            return data

    def _is_ageing(self, left: object) -> bool:
        # A user who may not ask gets an error in place of the time. Below 0, the key is gone or never expires.
        return not isinstance(left, int) or 0 <= left < _FRESH * self._expiry_ms

    def put(self, key: str, data: bytes) -> None:
        names = self._names(key)
        with _translated(), self._too_large_noticed(len(data)):
            commands = self._pipeline()
            for name in names:
                commands.pttl(name)
            # The object before its name.
            commands.set(names[0], data, px=self._expiry_ms)
            for index in names[1:]:
                commands.sadd(index, key)
                commands.pexpire(index, self._expiry_ms)
            answers = commands.execute(raise_on_error=False)
            if error := next((it for it in answers[len(names) :] if isinstance(it, Exception)), None):
                raise error
            before = zip(names, answers, strict=False)
            self._set_expiries({it: left for it, left in before if isinstance(left, int) and left > self._expiry_ms})

    @contextlib.contextmanager
    def _too_large_noticed(self, size: int) -> Iterator[None]:
        """Tells a value that is too large from an outage. Redis answers both by closing the connection."""
        try:
            yield
        except (redis.ConnectionError, redis.ResponseError) as error:
            if size < _ALWAYS_FITS or not (isinstance(error, redis.ConnectionError) or "bulk length" in str(error)):
                raise
            self._client().get(f"{self._prefix}absent")
            limits = "proto-max-bulk-len and client-query-buffer-limit"
            raise RemoteFault(Cause.ERROR, f"refused a value of {size / 10**6:.1f} MB; see its {limits}") from None

    def delete(self, key: str) -> None:
        name = self._prefix + checked(key)
        with _translated():
            commands = self._pipeline()
            commands.delete(name)
            commands.execute()
            # Only then its name: a record that a user may not delete must stay in sight.
            if index := self._index(key):
                self._client().srem(index, key)

    def list(self, group: str) -> list[str]:
        if (index := self._index(checked(f"{group}/x"))) is None:
            return sorted(item.key for item in self._matching(f"{group}/*"))
        with _translated():
            keys = sorted({key.decode() for key in self._client().sscan_iter(index, count=_PAGE)})
            commands = self._pipeline()
            for key in keys:
                commands.exists(self._prefix + key)
            present = dict(zip(keys, commands.execute(), strict=True))
            if (expired := [key for key in keys if not present[key]]) and not self._readonly:
                with contextlib.suppress(redis.ResponseError):
                    self._client().srem(index, *expired)
            return [key for key in keys if present[key]]

    def scan(self, kind: str = "") -> Iterator[Item]:
        return self._matching(f"{kind or '*'}/*/*")

    def _matching(self, pattern: str) -> Iterator[Item]:
        # SCAN may give a key twice.
        seen: set[str] = set()
        with _translated():
            names = self._client().scan_iter(self._prefix + pattern, count=_PAGE)
            while page := [name.decode(errors="replace") for name in itertools.islice(names, _PAGE)]:
                keys = sorted(set(filter(is_key, (name.removeprefix(self._prefix) for name in page))) - seen)
                seen.update(keys)
                commands = self._pipeline()
                for key in keys:
                    commands.strlen(self._prefix + key)
                    commands.pttl(self._prefix + key)
                answers = commands.execute()
                for key, size, left in zip(keys, answers[::2], answers[1::2], strict=True):
                    # -2 is for a key that has just gone.
                    if left != -2:
                        yield Item(key, size, time.time() - max(0, self._expiry_ms - left) / 1000)

    def lock(self, name: str, expiry: float) -> Lock:
        # The braces put a lease and its stream on one node. Elsewhere the name stays as every release has it.
        name = f"{{{name}}}" if self._clients.kind == "cluster" else name
        return _RedisLock(lambda: self._client(blocking=expiry), f"{self._prefix}lease:{name}", expiry)


class _RedisLock:
    """A key that expires unless its holder renews it. Waiters block on a stream, so that one ending wakes them all."""

    def __init__(self, client: Callable[[], Any], name: str, expiry: float) -> None:
        self._client = client
        self._name, self._endings = name, f"{name}:endings"
        self._expiry_ms = max(1, round(1000 * expiry))
        self._token = os.urandom(16).hex()
        self._last_ending = b""
        self._expires_in = 0.0

    def _run(self, script: str, *arguments: object) -> Any:
        return self._client().eval(script, 2, self._name, self._endings, self._token, *arguments)

    def claim(self) -> Claim:
        with _translated():
            word, self._last_ending, left = self._run(_CLAIM, self._expiry_ms, self._last_ending)
            self._expires_in = (self._expiry_ms if left < 0 else left) / 1000
            return Claim[word.decode()]

    def pause(self, seconds: float) -> None:
        with _translated():
            # Never 0, which would block for ever.
            block = 1 + int(1000 * min(seconds, self._expires_in))
            self._client().xread({self._endings: self._last_ending}, count=1, block=block)

    def renew(self) -> None:
        with _translated():
            self._run(_RENEW, self._expiry_ms)

    def release(self, clean: bool) -> None:
        with _translated():
            self._run(_RELEASE, "clean" if clean else "failed")
