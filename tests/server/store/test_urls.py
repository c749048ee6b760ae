"""Passwords, TLS, clusters and sentinels, on real servers."""

import asyncio
import signal
import traceback
from contextlib import AsyncExitStack
from urllib.parse import quote

import pytest
import redis
import trustme
from redis.crc import key_slot
from structlog.testing import capture_logs

from casi.errors import InvalidInputError, UnavailableError
from casi.results import Budget
from casi_server.store.budgets import RECORDS
from harness.servers import RedisServer, free_port, wait_until
from tests.server.store import topologies
from tests.server.store.harness import (
    eventually,
    get,
    keys,
    metric,
    page,
    paused,
    put,
    replica,
    some_ids,
    spend,
    until_redis_is,
)

PASSWORD = "s3cret/@:#?%, word"
QUOTED = quote(PASSWORD, safe="")
IDS, ROWS, PAGES = some_ids(4), [[0], [1], [2], [3]], [page(str(number)) for number in range(16)]


async def fill(storage):
    for each in PAGES:
        async with storage.cache.claiming(keys(IDS, each)):
            await put(storage.cache, IDS, ROWS, each)
    await storage.budgets.set_total("{a}run", 10)
    await spend(storage, "{a}run", 3)


async def assert_filled(storage):
    for each in PAGES:
        assert await get(storage.cache, IDS, each) == ROWS
    assert await storage.budgets.budget("{a}run") == Budget("{a}run", 10, 3)


async def assert_shared(url):
    """A second replica can have the first one's values from Redis alone."""
    async with replica(url) as first, replica(url) as second:
        await fill(first)
        await assert_filled(second)
        assert "s3cret" not in first.description


async def assert_refused(url, match):
    with capture_logs() as logs, pytest.raises(InvalidInputError, match=match) as refusal:
        async with replica(url):
            pass
    assert "s3cret" not in "".join(traceback.format_exception(refusal.value)) + str(logs)


async def is_served(storage):
    try:
        return bool(await storage.budgets.budget("{a}run"))
    except UnavailableError:
        return False


async def assert_survives(url, primary, follower, how):
    async with replica(url, timeout=0.5) as storage:
        await fill(storage)
        await asyncio.to_thread(topologies.wait_for_copy, primary, follower)
        primary.process.send_signal(how)
        await eventually(lambda: topologies.is_primary(follower), 60)
        await eventually(lambda: is_served(storage), 60)
        await assert_filled(storage)
        await spend(storage, "{a}run", 1)
        assert follower.client.hget(RECORDS, "{a}run").endswith(b" 4 0")


@pytest.fixture
def tls(tmp_path):
    """Redis's flags for a port that wants a client's certificate, and the query that has one."""
    ca, own, authority = trustme.CA(), tmp_path / "own.pem", tmp_path / "ca.pem"
    ca.cert_pem.write_to_path(authority)
    ca.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(own)
    flags = ["--tls-cert-file", own, "--tls-key-file", own, "--tls-ca-cert-file", authority]
    return flags, f"ssl_ca_certs={authority}&ssl_certfile={own}&ssl_keyfile={own}"


async def test_a_password_and_a_database():
    with RedisServer("--requirepass", PASSWORD) as server:
        await assert_shared(f"redis://:{QUOTED}@127.0.0.1:{server.port}/3")
        assert redis.Redis("127.0.0.1", server.port, 3, PASSWORD).exists(RECORDS)
        await assert_refused(f"redis://:s3cret-not@127.0.0.1:{server.port}", "refused")
        await assert_refused(server.url, "refused")


async def test_a_user_kept_to_our_keys_and_to_safe_commands(redis_server):
    rules = ["on", f">{PASSWORD}", "~casi:*", "+@all", "-@dangerous"]
    redis_server.client.execute_command("ACL SETUSER", "casi", *rules)
    url = f"redis://casi:{QUOTED}@127.0.0.1:{redis_server.port}"
    await assert_shared(url)
    redis_server.client.execute_command("ACL SETUSER", "casi", "-@scripting")
    await assert_refused(url, "refused.*eval")


async def test_a_unix_socket(tmp_path_factory):
    path = tmp_path_factory.mktemp("s") / "redis"
    with RedisServer("--unixsocket", path):
        await assert_shared(f"unix://{path}")


async def test_mutual_tls(tls):
    flags, query = tls
    port = free_port()
    with RedisServer("--tls-port", port, *flags):
        await assert_shared(f"rediss://127.0.0.1:{port}?{query}")
        with capture_logs() as logs:
            async with replica(f"rediss://127.0.0.1:{port}"):
                assert metric("casi_redis_up", store="redis") == 0
        assert "certificate verify failed" in str(logs)


async def test_a_hung_redis_does_not_hold_up_closing(tls):
    flags, query = tls
    port = free_port()

    async def open_and_close(server):
        async with replica(f"rediss://127.0.0.1:{port}?{query}", timeout=0.3) as storage:
            server.process.send_signal(signal.SIGSTOP)
            assert await get(storage.cache, IDS[:1]) == [None]

    with RedisServer("--tls-port", port, *flags) as server:
        await asyncio.wait_for(open_and_close(server), 20)  # asyncio's own limit is 30 s


@pytest.mark.parametrize("url", ["redis://{}", "redis+cluster://{}", "redis+sentinel://{}/main"])
async def test_an_outage_is_reported_without_passwords(url):
    url = url.format(f"user:s3cret@127.0.0.1:{free_port()}")
    url += "?sentinel_password=s3cret" * ("sentinel" in url)
    with capture_logs() as logs:
        async with replica(url) as storage:
            with pytest.raises(UnavailableError) as failure:
                await storage.budgets.budget("run")
    assert "redis is down" in str(logs)
    assert "s3cret" not in f"{logs} {failure.value} {storage.description}"


@pytest.mark.parametrize("primaries", [1, 3])
async def test_a_plain_url_works_on_any_node_of_a_cluster(primaries):
    with topologies.cluster(primaries) as nodes:
        for node in nodes:
            await assert_shared(f"{node.url}/0")
            assert sum(each.client.dbsize() for each in nodes) > len(PAGES)
            for each in nodes:
                each.client.flushall()
        await assert_refused(f"{nodes[0].url}/2", "is a cluster.*no database")


async def test_a_plain_url_works_on_a_cluster_that_is_reached_later():
    with topologies.cluster(primaries=2) as nodes:
        async with AsyncExitStack() as stack:
            with paused(nodes[0]):
                late = await stack.enter_async_context(replica(nodes[0].url, timeout=0.2))
                assert metric("casi_redis_up", store="redis") == 0
            await until_redis_is(up=1)
            await eventually(lambda: is_served(late))
            await fill(late)
        async with replica(topologies.cluster_url(nodes)) as other:
            await assert_filled(other)


async def test_a_database_of_a_cluster_that_is_reached_later_is_reported_with_the_remedy():
    async def names_remedy():
        with pytest.raises(UnavailableError) as failure:
            await late.budgets.budget("run")
        return "no database" in str(failure.value)

    with topologies.cluster(primaries=1) as (node,):
        async with AsyncExitStack() as stack:
            with paused(node):
                late = await stack.enter_async_context(replica(f"{node.url}/2", timeout=0.2))
            await eventually(names_remedy)


async def test_a_cluster_with_tls_and_a_password(tls):
    flags, query = tls
    port = free_port()
    with topologies.ClusterNode("--tls-port", port, "--tls-cluster", "yes", *flags) as node:
        node.client.config_set("cluster-announce-ip", "127.0.0.1")
        node.command("ADDSLOTS", *range(16384))
        wait_until(lambda: topologies.cluster_state(node) == "ok")
        node.client.config_set("requirepass", PASSWORD)
        await assert_shared(f"rediss+cluster://:{QUOTED}@127.0.0.1:{port}?{query}")
        node.client.flushall()
        await assert_shared(f"rediss://:{QUOTED}@127.0.0.1:{port}?{query}")
        await assert_refused(f"rediss+cluster://:s3cret-not@127.0.0.1:{port}?{query}", "refused")


async def test_sentinels_with_tls_and_passwords_of_their_own(tls):
    flags, query = tls
    port, sentinel_port = free_port(), free_port()
    settings = [
        f"tls-port {sentinel_port}",
        *(f"{flag[2:]} {path}" for flag, path in zip(flags[::2], flags[1::2], strict=True)),
        "tls-replication yes",
        "requirepass s3cret-too",
        f"sentinel monitor main 127.0.0.1 {port} 1",
        f'sentinel auth-pass main "{PASSWORD}"',
    ]
    with (
        RedisServer("--tls-port", port, *flags, "--requirepass", PASSWORD) as primary,
        topologies.Sentinel(*settings),
    ):
        hosts = f"127.0.0.1:{free_port()},127.0.0.1:{sentinel_port}"  # the first is away
        url = f"rediss+sentinel://:{QUOTED}@{hosts}/main/2?{query}&sentinel_password=s3cret-too"
        await assert_shared(url)
        assert redis.Redis("127.0.0.1", primary.port, 2, PASSWORD).exists(RECORDS)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=lambda how: how.name)
async def test_failover_by_sentinel(how):
    with topologies.primary_with_sentinel() as (primary, follower, sentinel):
        url = f"redis+sentinel://127.0.0.1:{sentinel.port}/main"
        await assert_survives(url, primary, follower, how)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=lambda how: how.name)
async def test_failover_in_a_cluster_of_the_only_node_that_the_url_names(how):
    with topologies.cluster(spares=1) as (*primaries, follower):
        primary = primaries[key_slot(RECORDS.encode()) * 3 // 16384]
        follower.command("REPLICATE", primary.command("MYID"))
        topologies.wait_for_copy(primary, follower)
        wait_until(lambda: all(b"slave" in bytes(node.command("NODES")) for node in primaries))
        await assert_survives(topologies.cluster_url([primary]), primary, follower, how)


@pytest.mark.parametrize("scheme", ["redis+cluster", "redis"])
async def test_a_cluster_spreads_the_cache_and_may_move_it(scheme):
    with topologies.cluster(primaries=2) as (source, target):
        async with replica(f"{scheme}://127.0.0.1:{source.port}") as storage:
            await fill(storage)
            assert min(source.client.dbsize(), target.client.dbsize()) > 2
            names = source.client.keys()
            for slot in {key_slot(name) for name in names}:
                target.command("SETSLOT", slot, "IMPORTING", source.command("MYID"))
                source.command("SETSLOT", slot, "MIGRATING", target.command("MYID"))
                moving = [name for name in names if key_slot(name) == slot]
                source.client.migrate("127.0.0.1", target.port, moving, 0, 5000)
                for node in (target, source):
                    node.command("SETSLOT", slot, "NODE", target.command("MYID"))
            assert source.client.dbsize() == 0
            await assert_filled(storage)


@pytest.mark.parametrize(
    "url",
    [
        "",
        "127.0.0.1:1",
        "http://:s3cret@127.0.0.1:1",
        "redis://:s3cret@127.0.0.1:port",
        "redis://:s3cret@127.0.0.1:1/first",
        "redis://:s3cret@127.0.0.1:1?colour=red",
        "redis://:s3cret@127.0.0.1:1?decode_responses=1",
        "redis://:s3cret/more@127.0.0.1:1",
        "redis://127.0.0.1:1/s3cret@127.0.0.1:1",
        "redis://127.0.0.1:1#s3cret@127.0.0.1:1",
        "redis://127.0.0.1:1?s3cret@127.0.0.1:1",
        "redis://:s3cret@[::1",
        "redis+ring://:s3cret@127.0.0.1:1",
        "redis+cluster://:s3cret@127.0.0.1:1/2",
        "redis+cluster://:s3cret@127.0.0.1:1?colour=red",
        "redis+sentinel://:s3cret@127.0.0.1:1",
        "redis+sentinel://:s3cret@127.0.0.1:1/main?colour=red",
    ],
)
async def test_a_malformed_url_is_refused_without_quoting_it(url):
    await assert_refused(url, "--redis-url is not valid")
