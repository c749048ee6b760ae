"""The image's health check: `python -m casi_server.healthcheck` exits 0 if the server is serving.

It asks the port in CASI_HEALTH_PORT, which is plain text whatever guards the main port, so it
needs no token or certificate.
"""

from __future__ import annotations

import os
import sys

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

_TIMEOUT_SECONDS = 3
_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def main() -> None:
    port = os.environ.get("CASI_HEALTH_PORT")
    if not port:
        sys.exit("Set CASI_HEALTH_PORT to the server's health port.")
    host = os.environ.get("CASI_HOST", "127.0.0.1").strip("[]")
    host = _LOOPBACK_OF.get(host, host)
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    try:
        status = _status(address)
    except grpc.RpcError as error:
        sys.exit(f"{address} did not answer: {error.details()}")
    if status != "SERVING":
        sys.exit(f"{address} is {status}")


def _status(address: str) -> str:
    # Docker copies the host's http_proxy into containers, and gRPC would use it even for loopback.
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        stub = health_pb2_grpc.HealthStub(channel)
        response = stub.Check(health_pb2.HealthCheckRequest(), timeout=_TIMEOUT_SECONDS)
    return str(health_pb2.HealthCheckResponse.ServingStatus.Name(response.status))


if __name__ == "__main__":
    main()
