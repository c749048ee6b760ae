"""TLS, mutual TLS and bearer tokens, for both ends of a gRPC connection."""

from __future__ import annotations

import hmac
import ipaddress
import os
import re
import ssl
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc

from casi.errors import InvalidInputError

File = str | os.PathLike[str]
ChannelOptions = Sequence[tuple[str, Any]]


@dataclass(frozen=True, kw_only=True)
class Credentials:
    """How a caller checks a server and proves itself. The files are PEM.

    Any of the TLS files turns TLS on. `tls` alone trusts the public authorities. Files are read
    when they are needed, so replacing one takes no restart. Without TLS, a token is sent only to
    this machine, unless `insecure` is set.
    """

    token: str | None = field(default=None, repr=False)
    token_file: File | None = None
    tls: bool = False
    tls_ca: File | None = None
    tls_cert: File | None = None
    tls_key: File | None = None
    insecure: bool = False

    def __post_init__(self) -> None:
        if self.token is not None and self.token_file is not None:
            raise InvalidInputError("give a token or a token file, not both")
        _ = self.metadata, self.tls_files

    @property
    def uses_tls(self) -> bool:
        return self.tls or self.tls_ca is not None or self.tls_cert is not None

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        """Pass this with every call. gRPC's own call credentials would not work without TLS."""
        token = self.token if self.token_file is None else _read_token(self.token_file)
        return () if token is None else (("authorization", f"Bearer {check_token(token)}"),)

    @property
    def tls_files(self) -> list[bytes]:
        return read_tls_files(self.tls_ca, self.tls_key, self.tls_cert)

    def check_destination(self, address: str) -> None:
        """Refuses a HOST:PORT that the token would cross a network to reach, unencrypted."""
        host = address.rpartition(":")[0]
        if self.metadata and not (self.uses_tls or self.insecure or is_loopback(host)):
            raise InvalidInputError(
                f"the token would travel to {address} unencrypted. Use TLS, or accept that with "
                "insecure=True (the casi command: --insecure; casi-server: --evaluator-insecure)"
            )

    def channel(self, address: str, options: ChannelOptions = (), dial: str = "") -> grpc.Channel:
        """With `dial`, gRPC connects there, and not to where it would resolve `address`."""
        options = [*options, ("grpc.default_authority", address)] if dial else options
        if self.uses_tls:
            return grpc.secure_channel(dial or address, self._for_channel(), options)
        self.check_destination(address)
        return grpc.insecure_channel(dial or address, options)

    def aio_channel(self, address: str, options: ChannelOptions = ()) -> grpc.aio.Channel:
        if self.uses_tls:
            return grpc.aio.secure_channel(address, self._for_channel(), options)
        self.check_destination(address)
        return grpc.aio.insecure_channel(address, options)

    def _for_channel(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(*(pem or None for pem in self.tls_files))


def server_credentials(
    cert: File | None, key: File | None, client_ca: File | None = None
) -> grpc.ServerCredentials | None:
    """None if no file is given. With `client_ca`, callers need a certificate that it signed."""
    authorities, private_key, chain = read_tls_files(client_ca, key, cert)
    if cert is None:
        if client_ca is not None:
            raise InvalidInputError("mutual TLS also needs the server's own certificate and key")
        return None
    return grpc.ssl_server_credentials([(private_key, chain)], authorities or None, bool(client_ca))


def check_token(token: str) -> str:
    """Refuses a token that a header cannot carry, without repeating it."""
    if not (isinstance(token, str) and re.fullmatch(r"[!-~]{1,4096}", token)):
        raise InvalidInputError("a token is 1 to 4,096 printable ASCII characters, with no spaces")
    return token


def carries_token(metadata: Iterable[Any] | None, token: str) -> bool:
    """Whether a call's metadata holds this bearer token, compared in constant time."""
    expected = f"Bearer {token}".encode()
    return any(
        name == "authorization" and hmac.compare_digest(value.encode(errors="replace"), expected)
        for name, value in metadata or ()
    )


def is_exposed(host: str, *, tls_cert: File | None, token: object, client_ca: File | None) -> bool:
    """Whether other machines could call a server on `host`, or read what is sent to it."""
    return not (is_loopback(host) or (tls_cert and (token or client_ca)))


def is_loopback(host: str) -> bool:
    """Whether traffic to `host` stays on this machine."""
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def read_tls_files(ca: File | None, key: File | None, cert: File | None) -> list[bytes]:
    """Each one's bytes, or none. OpenSSL checks them, since gRPC would only fail to connect."""
    if (cert is None) != (key is None):
        raise InvalidInputError("a TLS certificate and its key must be given together")
    if cert is not None:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_cert_chain(cert, key, password="")
        except OSError as error:
            raise InvalidInputError(
                f"cannot load the TLS certificate {cert} with the unencrypted key {key}: {error}"
            ) from None
    if ca is not None:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(ca)
        except OSError as error:
            raise InvalidInputError(f"cannot load the TLS authority {ca}: {error}") from None
    return [_read(file) if file else b"" for file in (ca, key, cert)]


def _read_token(file: File) -> str:
    text = _read(file).decode("utf-8-sig", "replace").strip()
    try:
        return check_token(text)
    except InvalidInputError as error:
        raise InvalidInputError(f"{file} must hold one token: {error}") from None


def _read(file: File) -> bytes:
    try:
        return Path(file).read_bytes()
    except OSError as error:
        raise InvalidInputError(f"cannot read {file}: {error.strerror}") from None
