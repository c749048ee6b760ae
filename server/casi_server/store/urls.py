"""Turns a URL into a client for one Redis, a cluster, or the primary that sentinels name."""

from __future__ import annotations

from contextlib import AsyncExitStack
from typing import Any
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

from redis.asyncio import ConnectionPool, Redis, RedisCluster, Sentinel
from redis.asyncio.cluster import ClusterNode
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisClusterException, RedisError

from casi.errors import InvalidInputError

_FORMS = (
    "redis://[[USER]:PASSWORD@]HOST[:PORT][/DB], unix://PATH, redis+cluster://HOST:PORT,... or "
    "redis+sentinel://HOST:PORT,.../NAME[/DB], with rediss for TLS, redis-py's connection options "
    "as the query, and special characters in a password percent-encoded"
)


def open_client(url: str, timeout: float, stack: AsyncExitStack) -> Redis | RedisCluster:
    """A client that has not connected yet, and that `stack` will close."""
    try:
        client = _client(urlsplit(url), timeout, stack)
    except (ValueError, TypeError, RedisError, RedisClusterException):
        # The cause may quote the password.
        raise InvalidInputError(f"--redis-url is not valid. Its forms are {_FORMS}") from None
    stack.push_async_callback(client.aclose)
    return client


def as_cluster(url: str) -> str:
    """The URL of the cluster that a plain URL has turned out to lead to."""
    parts = urlsplit(url)
    if parts.scheme not in ("redis", "rediss") or parse_url(url).get("db"):
        raise InvalidInputError(
            f"Redis at {without_secrets(url)} is a cluster, which is reached by host and has only "
            "database 0: give --redis-url as redis://HOST:PORT, with no database"
        )
    return parts._replace(scheme=f"{parts.scheme}+cluster").geturl()


def without_secrets(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}://{_hosts(parts)}{parts.path}"


def _client(url: SplitResult, timeout: float, stack: AsyncExitStack) -> Redis | RedisCluster:
    if url.fragment or "@" in url.path:
        raise ValueError("part of a password was taken for something else")
    transport, _, topology = url.scheme.partition("+")
    if topology == "cluster":
        return _cluster(url, _options(url, transport), timeout)
    if topology == "sentinel":
        return _primary(url, _options(url, transport), timeout, stack)
    if url.scheme != "unix" and url.path.strip("/"):
        int(url.path.strip("/"))  # redis-py would use database 0 in silence
    pool = ConnectionPool(**_parse(url.scheme, url.netloc, url.path, url.query))
    pool.connection_class(**pool.connection_kwargs)  # refuses unknown options
    return Redis.from_pool(pool)


def _cluster(url: SplitResult, options: dict[str, Any], timeout: float) -> RedisCluster:
    if url.path.strip("/") not in ("", "0"):
        raise ValueError("a cluster has one database")
    nodes = [ClusterNode(host, port) for host, port in _addresses(url, 6379)]
    return RedisCluster(startup_nodes=nodes, **options | _moving_on(timeout))


def _primary(
    url: SplitResult, options: dict[str, Any], timeout: float, stack: AsyncExitStack
) -> Redis:
    name, _, database = url.path.strip("/").partition("/")
    if not name:
        raise ValueError("the primary has no name")
    login = {field: options.pop(f"sentinel_{field}", None) for field in ("username", "password")}
    options.setdefault("db", int(database or 0))
    sentinels = Sentinel(
        _addresses(url, 26379),
        sentinel_kwargs=options | login | _moving_on(timeout) | {"db": 0, "retry": _retry(0)},
        **options,
    )
    for sentinel in sentinels.sentinels:
        stack.push_async_callback(sentinel.aclose)
    primary: Redis = sentinels.master_for(unquote(name))
    return primary


def _parse(scheme: str, netloc: str, path: str, query: str) -> dict[str, Any]:
    if query and "decode_responses" in dict(parse_qsl(query, strict_parsing=True)):
        raise ValueError("entries are not text")
    # `RedisConnection` keeps the time itself. The retry is for a connection that died while it was
    # idle, and is safe because every command that we send is idempotent.
    defaults = {"socket_timeout": None, "socket_connect_timeout": None, "retry": _retry(1)}
    return defaults | dict(parse_url(f"{scheme}://{netloc}{path}?{query}"))


def _options(url: SplitResult, transport: str) -> dict[str, Any]:
    """What a URL with several hosts says of them all."""
    if transport not in ("redis", "rediss"):
        raise ValueError("unknown scheme")
    options = _parse("redis", url.netloc.removesuffix(_hosts(url)), "", url.query)
    return options | {"ssl": transport == "rediss"}


def _moving_on(timeout: float) -> dict[str, Any]:
    """Discovery must give up on a node that hangs, to ask the next."""
    return {"socket_timeout": timeout, "socket_connect_timeout": timeout}


def _retry(times: int) -> Retry:
    return Retry(NoBackoff(), times)


def _hosts(url: SplitResult) -> str:
    return url.netloc.rpartition("@")[2]


def _addresses(url: SplitResult, default_port: int) -> list[tuple[str, int]]:
    nodes = [urlsplit(f"//{address}") for address in _hosts(url).split(",")]
    return [(node.hostname or "localhost", node.port or default_port) for node in nodes]
