"""The Compose files, as Compose itself reads them. No container is started."""

import json
import signal
from pathlib import Path

import redis
import yaml

import casi
from harness.programs import CASI, DEPLOY, output
from harness.servers import CasiServer, RedisServer
from tests import manual

LOCAL = ["docker-compose", "--file", DEPLOY / "compose.yaml"]
NETWORK = [*LOCAL, "--file", DEPLOY / "compose.network.yaml"]


def services(compose):
    return json.loads(output(*compose, "config", "--format=json"))["services"]


def published(services):
    return {
        name: [port.get("host_ip", "everywhere") for port in service.get("ports", [])]
        for name, service in services.items()
    }


def test_nothing_is_published_beyond_loopback():
    local = ["127.0.0.1"]
    expected = {"casi": local, "prometheus": local, "grafana": local, "redis": []}
    assert published(services(LOCAL)) == expected


def test_only_the_server_can_be_opened():
    assert published(services(NETWORK)) == published(services(LOCAL)) | {"casi": ["everywhere"]}


def test_the_opened_server_serves_a_team_from_the_files_that_the_guide_makes(tmp_path):
    commands = manual.example("guides/operate.md", "teams.json", "sh")
    output("bash", "-ec", f"PATH={CASI.parent}:$PATH\n{commands}", cwd=tmp_path)
    service = services(NETWORK)["casi"]
    (volume,) = service["volumes"]
    on_host = tmp_path / Path(volume["source"]).relative_to(DEPLOY)
    variables = {
        name: value.replace(volume["target"], str(on_host))
        for name, value in service["environment"].items()
        if name != "CASI_REDIS_URL"
    }
    assert variables["CASI_INSECURE"] == "false"
    assert not (on_host / "ca-key.pem").exists()
    assert all(path.stat().st_mode & 0o004 for path in [on_host, *on_host.iterdir()])
    files = {"token_file": tmp_path / "tls/search.token", "tls_ca": tmp_path / "tls/ca.pem"}
    with CasiServer(env=variables) as server, casi.Client(server.address, **files) as client:
        assert client.describe().evaluator == "builtin@1"


def test_prometheus_looks_up_a_name_that_the_server_has():
    (job,) = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())["scrape_configs"]
    aliases = services(LOCAL)["casi"]["networks"]["default"]["aliases"]
    assert job["dns_sd_configs"][0]["names"] == aliases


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
