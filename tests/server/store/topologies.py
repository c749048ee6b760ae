"""Clusters and sentinels of real Redis servers on loopback."""

import subprocess
from contextlib import ExitStack, contextmanager

import redis

from harness.servers import RedisServer, free_port, wait_until

_SLOTS = 16384
_REPLICATE_AT_ONCE = ("--repl-diskless-sync-delay", 0)


def cluster_url(nodes):
    return "redis+cluster://" + ",".join(f"127.0.0.1:{node.port}" for node in nodes)


def cluster_state(node):
    return node.client.execute_command("CLUSTER INFO")["cluster_state"]


def is_primary(node):
    try:
        return node.client.info("replication")["role"] == "master"
    except redis.ConnectionError:  # a sentinel closes the connections of the node that it promotes
        return False


def wait_for_copy(primary, follower):
    """Until the follower has every write made so far."""
    offset = primary.client.info("replication")["master_repl_offset"]

    def has_caught_up():
        status = follower.client.info("replication")
        return status.get("master_link_status") == "up" and status["slave_repl_offset"] >= offset

    wait_until(has_caught_up)


class ClusterNode(RedisServer):
    def __init__(self, *flags):
        self.bus_port = free_port()
        super().__init__(
            *("--cluster-enabled", "yes", "--cluster-port", self.bus_port),
            *("--cluster-node-timeout", 1000, "--cluster-replica-validity-factor", 0),
            *_REPLICATE_AT_ONCE,
            *flags,
        )

    def command(self, *words):
        return self.client.execute_command("CLUSTER", *words)


@contextmanager
def cluster(primaries=3, spares=0):
    """The primaries share the slots, in order. The spares have joined, and serve nothing yet."""
    with ExitStack() as stack:
        nodes = [stack.enter_context(ClusterNode()) for _ in range(primaries + spares)]
        for i, node in enumerate(nodes):
            node.command("SET-CONFIG-EPOCH", i + 1)
        for i, node in enumerate(nodes[:primaries]):
            node.command("ADDSLOTS", *range(i * _SLOTS // primaries, (i + 1) * _SLOTS // primaries))
        for i, node in enumerate(nodes):
            for other in nodes[:i]:
                node.command("MEET", "127.0.0.1", other.port, other.bus_port)
        wait_until(lambda: all(cluster_state(node) == "ok" for node in nodes))
        yield nodes


class Sentinel(RedisServer):
    def __init__(self, *settings):
        super().__init__()
        self._settings = "\n".join([f"port {self.port}", "bind 127.0.0.1", *settings, ""])

    def spawn(self, **streams):
        (self.folder / "sentinel.conf").write_text(self._settings)
        command = ["redis-server", "sentinel.conf", "--sentinel"]
        return subprocess.Popen(command, cwd=self.folder, **streams)

    def is_ready(self):
        return "+monitor" in self.log


def watching(primary):
    """A sentinel's settings, for a primary that it calls "main"."""
    return (
        f"sentinel monitor main 127.0.0.1 {primary.port} 1",
        "sentinel down-after-milliseconds main 500",
        "sentinel failover-timeout main 3000",
    )


@contextmanager
def primary_with_sentinel():
    with (
        RedisServer(*_REPLICATE_AT_ONCE) as primary,
        RedisServer("--replicaof", "127.0.0.1", primary.port) as follower,
    ):
        wait_for_copy(primary, follower)
        with Sentinel(*watching(primary)) as sentinel:
            wait_until(
                lambda: any(
                    seen.get("master-link-status") == "ok"
                    for seen in sentinel.client.sentinel_slaves("main")
                )
            )
            yield primary, follower, sentinel
