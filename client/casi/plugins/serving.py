"""Serves a Python plug-in through evaluator.proto."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

from casi.errors import CasiError
from casi.plugins.host import Host
from casi.plugins.loading import load
from casi.plugins.processes import close_in_forks, handling, start_module
from casi.transport.credentials import File, check_token, is_exposed, server_credentials

_GATEWAY = "casi.plugins.gateway"


def serve(
    plugin: object,
    *,
    settings: Mapping[str, Any] | None = None,
    host: str = "127.0.0.1",
    port: int = 50061,
    concurrency: int = 1,
    token: str | None = None,
    tls_cert: File | None = None,
    tls_key: File | None = None,
    tls_client_ca: File | None = None,
    insecure: bool = False,
) -> None:
    """Serves an evaluator or scorer for `casi-server --evaluator grpc://HOST:PORT`, until SIGTERM.

    `plugin` is a class or function that takes `settings` as keyword arguments, a name such as
    "module:name", an instance, or a function of a batch. It runs on the calling thread, and on
    `concurrency - 1` more.
    """
    if concurrency < 1:
        raise CasiError(f"concurrency must be at least 1, not {concurrency}")
    if is_exposed(host, tls_cert=tls_cert, token=token, client_ca=tls_client_ca) and not insecure:
        raise CasiError(
            f"listening on {host} needs TLS (tls_cert and tls_key) with a token or tls_client_ca. "
            "To go without, pass insecure=True"
        )
    if token is not None:
        check_token(token)
    tls = [file and os.fspath(file) for file in (tls_cert, tls_key, tls_client_ca)]
    server_credentials(*tls)  # a bad file is found before a model is loaded
    host = f"[{host}]" if ":" in host else host
    link, far_end = socket.socketpair()
    with far_end:
        descriptor = far_end.fileno()
        gateway = start_module(_GATEWAY, [str(descriptor)], os.environ, pass_fds=[descriptor])

    def stop(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)  # a second one ends a plug-in that hangs
        gateway.terminate()

    with gateway, link:  # it ends when the link closes
        close_in_forks(link)  # loading may fork too
        plugin_host = Host(load(plugin, settings or {}), link)
        port = _listen(gateway, f"{host}:{port}", concurrency=concurrency, token=token, tls=tls)
        with handling([signal.SIGINT, signal.SIGTERM], stop):
            print(f"listening on grpc://{host}:{port}", file=sys.stderr, flush=True)
            plugin_host.run(concurrency)
    if gateway.returncode not in (0, -signal.SIGTERM):
        raise CasiError(f"the process that listened ended with status {gateway.returncode}")


def _listen(gateway: subprocess.Popen[str], address: str, **orders: object) -> int:
    assert gateway.stdout is not None
    with contextlib.suppress(BrokenPipeError):
        print(json.dumps({"address": address, **orders}), file=gateway.stdin, flush=True)
    if not (port := gateway.stdout.readline()):
        raise CasiError(f"cannot listen on {address}")
    return int(port)
