"""The gRPC server: ports, credentials, health, reflection and shutdown."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from casi import limits
from casi.errors import CasiError
from casi_server import metrics
from casi_server.rpc.admission import Admission
from casi_server.rpc.servicer import SERVICE_NAME, Servicer
from casi_server.rpc.tls import renewing_credentials
from casi_server.rpc.tokens import TokenCheck
from casi_server.service import Service
from casi_server.settings import Settings
from casi_server.teams import Teams

_OPTIONS = [
    ("grpc.so_reuseport", 0),  # or two servers would share a port, and split its connections
    ("grpc.max_receive_message_length", limits.MAX_MESSAGE_BYTES),
    # Left to size its own windows, gRPC buffers tens of megabytes for each stream that must wait.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 2**21),
    ("grpc.http2.min_ping_interval_without_data_ms", 2000),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.keepalive_time_ms", 60_000),  # frees what a caller that vanished was holding
]


@asynccontextmanager
async def listen(service: Service, teams: Teams, settings: Settings) -> AsyncIterator[int]:
    """Serves on the port that it yields. Leaving finishes what was accepted, within the grace."""
    most = settings.max_groups_in_flight, settings.max_bytes_in_flight
    admissions = {name: Admission(*most) for name in service.evaluators}
    metrics.groups_in_flight.set_function(lambda: sum(a.groups for a in admissions.values()))
    metrics.bytes_in_flight.set_function(lambda: sum(a.size for a in admissions.values()))
    tokens = TokenCheck(teams)
    servicer = Servicer(service, admissions, tokens)
    status = health.aio.HealthServicer()
    await status.set(SERVICE_NAME, health_pb2.HealthCheckResponse.SERVING)

    server = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler(SERVICE_NAME, servicer.handlers())],
        interceptors=[tokens],
        options=[*_OPTIONS, ("grpc.max_connection_age_ms", 1000 * settings.max_connection_age)],
    )
    health_pb2_grpc.add_HealthServicer_to_server(status, server)
    reflection.enable_server_reflection(
        [SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )
    credentials = renewing_credentials(settings.tls_cert, settings.tls_key, settings.tls_client_ca)
    port = _bind(server, settings.host, settings.port, credentials)
    async with _probes(status, settings):
        await server.start()
        try:
            yield port
        finally:
            await status.enter_graceful_shutdown()
            servicer.stop()
            await server.stop(settings.grace)


@asynccontextmanager
async def _probes(status: Any, settings: Settings) -> AsyncIterator[None]:
    """Kubernetes' gRPC probes cannot speak TLS, so health can have a plain port of its own."""
    if settings.health_port is None:
        yield
        return
    server = grpc.aio.server(options=[("grpc.so_reuseport", 0)])
    health_pb2_grpc.add_HealthServicer_to_server(status, server)
    _bind(server, settings.host, settings.health_port, None)
    await server.start()
    try:
        yield
    finally:
        await server.stop(None)


def _bind(
    server: grpc.aio.Server, host: str, port: int, credentials: grpc.ServerCredentials | None
) -> int:
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    try:
        if credentials:
            return server.add_secure_port(address, credentials)
        return server.add_insecure_port(address)
    except RuntimeError:
        raise CasiError(f"cannot listen on {address}: is another server using the port?") from None
