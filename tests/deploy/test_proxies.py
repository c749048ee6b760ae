"""The client behind real proxies: on the shipped configurations, and on nginx's defaults."""

import os
import shutil
import signal

import pytest

import casi
from harness import workload
from harness.programs import CASI, attempt, output
from harness.proxies import PROXIES, HAProxy, Nginx, disturbed_run
from harness.sabotage import served, undisturbed_run
from harness.servers import CasiServer
from tests.client.scripted import group

BARE = {
    Nginx: """
        events {}
        http {
            access_log off;
            upstream casi { server replica-1:50051; server replica-2:50051; }
            server { listen 50051 http2; location / { grpc_pass casi; } }
        }
    """,
    HAProxy: """
        listen casi
            mode http
            bind :50051 proto h2
            server one replica-1:50051 proto h2 check
            server two replica-2:50051 proto h2 check\n""",
}

EVERY_NGINX = sorted({shutil.which("nginx", path=each) for each in os.get_exec_path()} - {None})


@pytest.mark.parametrize("program", EVERY_NGINX)
def test_the_nginx_sample_serves_without_a_warning(program, tmp_path):
    output(CASI, "certificates", "casi.example", "--out", tmp_path)
    tls = ["--tls-cert", tmp_path / "server.pem", "--tls-key", tmp_path / "server-key.pem"]
    with (
        CasiServer(*tls) as server,
        Nginx([server.port] * 3, tmp_path, program=program) as proxy,
        casi.Client(proxy.address, tls_ca=tmp_path / "ca.pem", timeout=60) as client,
    ):
        assert client.assign(workload.group(0)).rollouts
        pid = f"pid {tmp_path}/pid;"
        checked = attempt(program, "-t", "-e", "stderr", "-c", proxy.config, "-g", pid)
    assert (checked.returncode, "[warn]" in checked.stderr) == (0, False), checked.stderr


@pytest.mark.parametrize("name", PROXIES)
def test_nothing_is_lost_or_changed_and_a_new_replica_gets_its_share(name):
    run = disturbed_run(PROXIES[name], 500, age=2)
    assert run.results == undisturbed_run(len(run.results), [])
    assert run.share > 0.1


@pytest.mark.parametrize("kind", BARE)
def test_a_proxy_with_its_defaults_loses_nothing_when_a_replica_is_killed(kind):
    groups = [workload.group(seed, workload.STANDARD) for seed in range(400)]
    with (
        CasiServer() as dying,
        CasiServer() as heir,
        kind([dying.port, heir.port], config=BARE[kind]) as proxy,
        casi.Client(proxy.address, timeout=60) as client,
        casi.Client(heir.address) as direct,
    ):
        results = []
        for result in client.stream(groups):
            results.append(workload.numbers(result))
            if dying.process.poll() is None and served(dying) > 20:
                dying.stop(signal.SIGKILL)
        assert dying.process.poll() is not None
        assert results == list(map(workload.numbers, direct.stream(groups)))


def test_a_group_too_large_for_nginx_is_told_the_remedy_and_the_remedy_works(server):
    sent = [group(0), group("large", 60 * 2**20), group(1)]
    with (
        Nginx([server.port] * 2, config=BARE[Nginx]) as proxy,
        casi.Client(proxy.address, timeout=60) as client,
    ):
        first, refused, last = client.stream(sent, return_exceptions=True)
    assert (first.id, last.id) == ("0", "1")
    remedy = str(refused).split("`")[1]
    with (
        Nginx(
            [server.port] * 2,
            config=BARE[Nginx].replace("access_log off;", f"access_log off; {remedy}"),
        ) as proxy,
        casi.Client(proxy.address, timeout=60) as client,
    ):
        assert client.assign(sent[1]).id == "large"
