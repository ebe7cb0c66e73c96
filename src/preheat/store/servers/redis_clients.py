"""Makes redis-py's client for a URL: of one server, of a cluster, or of the master that sentinels name."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import SplitResult, unquote, urlencode

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from preheat.errors import StoreError

_SENTINEL_PORT = 26379
_SENTINEL_SECONDS = 0.5
_SENTINELS_LOGIN = ("sentinel_username", "sentinel_password")
_FORMS = {
    "": "redis://[USER:PASSWORD@]HOST[:PORT][/DB]",
    "cluster": "redis+cluster://[USER:PASSWORD@]HOST[:PORT][,HOST...]",
    "sentinel": "redis+sentinel://[USER:PASSWORD@]HOST[:PORT][,HOST...]/MASTER[/DB]",
}
_PATHS = {"": r"/?(?P<db>\d*)", "cluster": r"/?(?P<db>0?)", "sentinel": r"/(?P<master>[\w.-]+)(/(?P<db>\d*))?"}


def malformed(url: str) -> StoreError:
    form = _FORMS[url.partition(":")[0].lower().partition("+")[2]]
    return StoreError(f"expected {form}[?OPTIONS], with the password percent-encoded")


class Clients:
    """The parts of a URL. Creating it raises ``ValueError`` or ``TypeError`` for a bad one, and uses no network."""

    def __init__(self, parts: SplitResult, options: Mapping[str, str]) -> None:
        scheme, _, self.kind = parts.scheme.partition("+")
        login, at, hosts = parts.netloc.rpartition("@")
        path, places = re.fullmatch(_PATHS[self.kind], parts.path), hosts.split(",")
        servers = [parts._replace(netloc=place) for place in places]
        # A password with a bare slash would have its first part taken for the host, and sent to a name server.
        if not path or parts.fragment or not all(it.hostname for it in servers) or (places[1:] and not self.kind):
            raise ValueError
        default_port = _SENTINEL_PORT if self.kind == "sentinel" else 6379
        self._servers = [(unquote(it.hostname or ""), it.port or default_port) for it in servers]
        self._master = path.groupdict().get("master")
        own = {name: text for name, text in options.items() if self._master and name in _SENTINELS_LOGIN}
        self._for_sentinels = {name.removeprefix("sentinel_"): text for name, text in own.items()}
        query = urlencode({name: text for name, text in options.items() if name not in own})
        library: Any = redis.connection
        self._options = library.parse_url(f"{scheme}://{login}{at}{places[0]}/{path['db'] or ''}?{query}")
        # Only a connection checks the options' names.
        pool = redis.ConnectionPool(**self._options)
        pool.connection_class(**pool.connection_kwargs)

    def make(self, timeout: float, blocking: float = 0.0) -> Any:
        """Returns a client whose reads may block on the server for so many seconds. A cluster's connects at once."""
        # One more try, for a connection that was dropped while it lay idle.
        retry = Retry(NoBackoff(), 1, (redis.ConnectionError,))
        defaults = {"socket_timeout": timeout, "socket_connect_timeout": timeout, "retry": retry, "protocol": 2}
        options: dict[str, Any] = defaults | self._options
        options["socket_timeout"] += blocking
        if not self.kind:
            return redis.Redis(connection_pool=redis.ConnectionPool(**options))
        for name in ("host", "port"):
            options.pop(name, None)
        if options.pop("connection_class", None):
            options["ssl"] = True
        library: Any = redis
        if self.kind == "cluster":
            options.pop("db", None)
            nodes = [library.cluster.ClusterNode(*server) for server in self._servers]
            return library.RedisCluster(startup_nodes=nodes, **options)
        asking = {name: it for name, it in options.items() if name.startswith("ssl") or name == "protocol"}
        # A dead sentinel must leave time to ask the next.
        asking |= dict.fromkeys(("socket_timeout", "socket_connect_timeout"), _SENTINEL_SECONDS)
        asking |= {"retry": Retry(NoBackoff(), 0), **self._for_sentinels}
        return library.Sentinel(self._servers, sentinel_kwargs=asking, **options).master_for(self._master)
