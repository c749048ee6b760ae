import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import trustme
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from harness.servers import CasiServer, free_port


def check(**variables):
    command = [sys.executable, "-m", "casi_server.healthcheck"]
    environment = {**os.environ, **variables}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)


def test_it_needs_no_credentials_and_follows_the_server(tmp_path):
    pem = tmp_path / "server.pem"
    trustme.CA().issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    port = str(free_port())
    guards = ["--token", "only-for-this-test", "--tls-cert", pem, "--tls-key", pem]
    with CasiServer(*guards, "--health-port", port):
        closed_proxy = f"http://127.0.0.1:{free_port()}"
        healthy = check(CASI_HEALTH_PORT=port, CASI_HOST="0.0.0.0", http_proxy=closed_proxy)
    assert healthy.returncode == 0, healthy.stderr
    gone = check(CASI_HEALTH_PORT=port)
    assert gone.returncode == 1
    assert f"127.0.0.1:{port} did not answer" in gone.stderr


def test_a_draining_server_is_unhealthy():
    servicer = health.HealthServicer()
    servicer.set("", health_pb2.HealthCheckResponse.NOT_SERVING)
    server = grpc.server(ThreadPoolExecutor(1))
    health_pb2_grpc.add_HealthServicer_to_server(servicer, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    draining = check(CASI_HEALTH_PORT=str(port))
    server.stop(0).wait()
    assert draining.returncode == 1
    assert "NOT_SERVING" in draining.stderr


def test_without_a_health_port_it_says_what_to_set():
    done = check(CASI_HEALTH_PORT="")
    assert done.returncode == 1
    assert "CASI_HEALTH_PORT" in done.stderr
