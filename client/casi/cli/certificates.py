"""`casi certificates`: a private authority, and the TLS certificates that it signs."""

from __future__ import annotations

import ipaddress
import os
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from pathlib import Path

import click
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

_AUTHORITY_DAYS = 3650
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_PEM = serialization.Encoding.PEM
_CLOCK_SKEW = timedelta(hours=1)
_HOST_NAME = re.compile(r"(\*\.)?[A-Za-z0-9_-]{1,63}(\.[A-Za-z0-9_-]{1,63})*")
_SIGNS_CERTIFICATES = x509.KeyUsage(
    digital_signature=False,
    content_commitment=False,
    key_encipherment=False,
    data_encipherment=False,
    key_agreement=False,
    key_cert_sign=True,
    crl_sign=True,
    encipher_only=False,
    decipher_only=False,
)


@dataclass(frozen=True)
class KeyPair:
    certificate: x509.Certificate
    key: ec.EllipticCurvePrivateKey


@click.command()
@click.argument("hosts", nargs=-1, required=True, metavar="HOST...")
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    default="tls",
    show_default=True,
    help="The folder to write to.",
)
@click.option(
    "--days",
    type=click.IntRange(1, _AUTHORITY_DAYS),
    default=825,
    show_default=True,
    help="How long the server's and the client's certificates last.",
)
@click.option(
    "--new-authority", is_flag=True, help="Sign with a new authority. ca.pem keeps the old one too."
)
@click.option(
    "--drop-old-authority", is_flag=True, help="Remove all but the newest from ca.pem, and stop."
)
def certificates(
    hosts: Sequence[str], out: Path, days: int, new_authority: bool, drop_old_authority: bool
) -> None:
    """Make TLS certificates for a server that callers reach as HOST, a name or an IP address.

    Run it again on the same folder to renew them. The authority is kept, so callers go on trusting
    the server.
    """
    if new_authority and drop_old_authority:
        raise click.UsageError(
            "drop the old authority later, once nothing that it signed is in use"
        )
    names = [_subject_name(host) for host in dict.fromkeys([*hosts, *_LOOPBACK])]
    serves = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
    calls = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])
    try:
        out.mkdir(mode=0o700, parents=True, exist_ok=True)
        authority = _authority(out)
        if drop_old_authority:
            (out / "ca.pem").write_bytes(authority.certificate.public_bytes(_PEM))
            click.echo(f"Copy {out / 'ca.pem'} to all that had it.")
            return
        if new_authority:
            _write(out, "ca", authority := _new_authority(), (out / "ca.pem").read_bytes())
        server = _issue(
            "casi server", days, [serves, x509.SubjectAlternativeName(names)], authority
        )
        _write(out, "server", server)
        _write(out, "client", _issue("casi client", days, [calls], authority))
    except OSError as error:
        raise click.ClickException(f"{error.filename}: {error.strerror}") from None
    click.echo(
        f"Server:  --tls-cert {out / 'server.pem'} --tls-key {out / 'server-key.pem'}\n"
        f"Callers: --tls-ca {out / 'ca.pem'}\n"
        f"Keep {out / 'ca-key.pem'} to yourself. client.pem and its key are for mutual TLS."
    )


def _subject_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        if not _HOST_NAME.fullmatch(host):
            raise click.UsageError(
                f"a HOST is a name or an IP address, with no port, not {host!r:.80}"
            ) from None
        return x509.DNSName(host)


def _authority(folder: Path) -> KeyPair:
    certificate, key = folder / "ca.pem", folder / "ca-key.pem"
    if not (certificate.exists() or key.exists()):
        _write(folder, "ca", _new_authority())
    try:
        private = serialization.load_pem_private_key(key.read_bytes(), None)
        if isinstance(private, ec.EllipticCurvePrivateKey):
            return KeyPair(x509.load_pem_x509_certificate(certificate.read_bytes()), private)
    except (TypeError, ValueError):
        pass
    raise click.ClickException(f"{folder} holds another authority; choose a new folder with --out")


def _new_authority() -> KeyPair:
    """Verifiers look an authority up by its name, so two in one file must not share it."""
    return _issue(f"casi authority {secrets.token_hex(4)}", _AUTHORITY_DAYS, [_SIGNS_CERTIFICATES])


def _issue(
    name: str, days: int, uses: Sequence[x509.ExtensionType], authority: KeyPair | None = None
) -> KeyPair:
    """With no authority, the result is one, and signs itself."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(timezone.utc)
    signer = authority.key if authority else key
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])
    builder = x509.CertificateBuilder(
        issuer_name=authority.certificate.subject if authority else subject,
        subject_name=subject,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - _CLOCK_SKEW,
        not_valid_after=now + timedelta(days),
    )
    for extension in (
        x509.BasicConstraints(ca=authority is None, path_length=None),
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
        *uses,
    ):
        critical = isinstance(extension, x509.BasicConstraints | x509.KeyUsage)
        builder = builder.add_extension(extension, critical)
    return KeyPair(builder.sign(signer, hashes.SHA256()), key)


def _write(folder: Path, name: str, pair: KeyPair, others: bytes = b"") -> None:
    key = pair.key.private_bytes(
        _PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    with open(folder / f"{name}-key.pem", "wb", opener=_open_for_owner) as file:
        file.write(key)
    (folder / f"{name}.pem").write_bytes(pair.certificate.public_bytes(_PEM) + others)


def _open_for_owner(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
