"""The server's certificates, which are read again for a new connection if they have changed."""

from __future__ import annotations

from pathlib import Path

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

    def configuration() -> grpc.ServerCertificateConfiguration:
        authorities, private_key, chain = watched.refresh()
        return grpc.ssl_server_certificate_configuration(
            [(private_key, chain)], authorities or None
        )

    def expiry(index: int) -> float:
        chain = x509.load_pem_x509_certificates(watched.refresh()[index])
        return min(each.not_valid_after_utc.timestamp() for each in chain)

    metrics.certificate_expiry.labels("server").set_function(lambda: expiry(2))
    if client_ca:
        metrics.certificate_expiry.labels("client_ca").set_function(lambda: expiry(0))
    return grpc.dynamic_ssl_server_credentials(configuration(), configuration, bool(client_ca))
