"""The server's certificates, which are read again for a new connection if they have changed."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any

import grpc
from cryptography import x509

from casi.transport.credentials import read_tls_files, server_credentials
from casi_server import metrics
from casi_server.watched import Watched


def renewing_credentials(
    cert: Path | None, key: Path | None, client_ca: Path | None
) -> grpc.ServerCredentials | None:
    if cert is None or key is None:
        return server_credentials(cert, key, client_ca)  # which is None, or says what is missing
    files = [cert, key, client_ca] if client_ca else [cert, key]
    watched = Watched(files, lambda: read_tls_files(client_ca, key, cert))
    in_use = watched.latest

    def renewed() -> grpc.ServerCertificateConfiguration | None:
        nonlocal in_use
        before, in_use = in_use, watched.refresh()
        if in_use == before:
            return None
        # gRPC frees the old one even if another connection is about to use it, and then crashes.
        time.sleep(0.1)  # under its lock, so those that have passed this point get clear
        return _configuration(*in_use)

    def expiry(index: int) -> float:
        chain = x509.load_pem_x509_certificates(watched.refresh()[index])
        return min(each.not_valid_after_utc.timestamp() for each in chain)

    metrics.certificate_expiry.labels("server").set_function(lambda: expiry(2))
    if client_ca:
        metrics.certificate_expiry.labels("client_ca").set_function(lambda: expiry(0))
    fetch: Any = renewed  # gRPC's stubs leave out the None that means no change
    return grpc.dynamic_ssl_server_credentials(_configuration(*in_use), fetch, bool(client_ca))


def _configuration(ca: bytes, key: bytes, chain: bytes) -> grpc.ServerCertificateConfiguration:
    return grpc.ssl_server_certificate_configuration([(key, chain)], ca or None)
