"""The Compose files, as Compose itself reads them. No container is started."""

import json
import os
import signal
from pathlib import Path

import redis

from casi.transport.credentials import server_credentials
from harness.programs import CASI, DEPLOY, attempt, output
from harness.servers import RedisServer

LOCAL = ["docker-compose", "--file", DEPLOY / "compose.yaml"]
NETWORK = [*LOCAL, "--file", DEPLOY / "compose.network.yaml"]


def configuration(compose, token=""):
    environment = {**os.environ, "CASI_TOKEN": token}
    return json.loads(output(*compose, "config", "--format=json", env=environment))


def services(compose, token=""):
    return configuration(compose, token)["services"]


def published(services):
    return {
        name: [port.get("host_ip", "everywhere") for port in service.get("ports", [])]
        for name, service in services.items()
    }


def test_nothing_is_published_beyond_loopback():
    local = ["127.0.0.1"]
    expected = {"casi": local, "prometheus": local, "grafana": local, "redis": []}
    assert published(services(LOCAL)) == expected


def test_only_the_server_can_be_opened_and_only_with_a_token():
    refused = attempt(*NETWORK, "config", env={**os.environ, "CASI_TOKEN": ""})
    assert refused.returncode != 0
    assert "CASI_TOKEN" in refused.stderr
    opened = services(NETWORK, token="chosen")
    assert published(opened) == published(services(LOCAL)) | {"casi": ["everywhere"]}
    assert opened["casi"]["environment"]["CASI_TOKEN"] == "chosen"


def test_the_opened_server_gets_tls_from_the_files_that_one_command_makes(tmp_path):
    output(CASI, "certificates", "casi.example", "--out", tmp_path / "tls")
    config = configuration(NETWORK, token="chosen")
    variables = config["services"]["casi"]["environment"]
    sources = {each["source"] for each in config["services"]["casi"]["secrets"]}
    on_host = {
        f"/run/secrets/{name}": tmp_path / Path(config["secrets"][name]["file"]).relative_to(DEPLOY)
        for name in sources
    }
    assert variables["CASI_INSECURE"] == "false"
    assert server_credentials(
        on_host[variables["CASI_TLS_CERT"]], on_host[variables["CASI_TLS_KEY"]]
    )


def test_every_mounted_file_exists():
    # Docker would mount an empty folder in place of a missing file.
    volumes = [item for service in services(LOCAL).values() for item in service.get("volumes", [])]
    sources = [Path(volume["source"]) for volume in volumes if volume["type"] == "bind"]
    assert sources
    assert [source for source in sources if not source.is_file()] == []


def test_redis_evicts_only_what_expires_and_keeps_the_rest_over_a_crash():
    with RedisServer("--include", DEPLOY / "redis/redis.conf", "--maxmemory", "8mb") as server:
        server.client.set("budget", 7)
        for index in range(200):
            server.client.set(f"entry {index}", bytes(50_000), ex=3600)
        assert server.client.info("stats")["evicted_keys"] > 0
        server.stop(signal.SIGKILL)
        server.start()
        assert redis.Redis.from_url(server.url).get("budget") == b"7"
