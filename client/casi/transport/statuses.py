"""What a failed RPC means to the caller."""

from __future__ import annotations

import re

import grpc

from casi.errors import CasiError, InvalidInputError, UnavailableError

_Code = grpc.StatusCode
# A stopping server cancels the calls that outlast its grace.
_PASSING = {_Code.UNAVAILABLE, _Code.CANCELLED, _Code.DEADLINE_EXCEEDED}
# gRPC gives these the status of a passing fault, and only its wording tells them apart.
_TLS_FAULT = re.compile(r"CERTIFICATE|_ALERT_|WRONG_VERSION_NUMBER|[Vv]erification|peer certif")
# All that a caller sees of a missing client certificate, but also of a proxy with no server yet.
_HANG_UP = re.compile(r"last error.*(Socket closed|Connection reset|Broken pipe)")
# A proxy that loses its server in the middle of a call can only reset the call.
_RESET = re.compile(r"RST_STREAM|Stream removed")
_PREAMBLE = re.compile(r"^.*last error: (\w+: )?(ipv[46]:\S+: )?")


class CredentialsError(CasiError):
    """One end does not accept the other. While credentials are being replaced, that may pass."""


def is_too_large_for_proxy(failure: grpc.RpcError) -> bool:
    return "header with status: 413" in (failure.details() or "")


def explain(failure: grpc.RpcError, servers: str) -> CasiError:
    """An `UnavailableError` only if trying again can help."""
    code, details = failure.code(), _PREAMBLE.sub("", failure.details() or "")
    if code == _Code.UNAUTHENTICATED:
        return CredentialsError(f"the token is missing or wrong ({details})")
    if code in _PASSING and _TLS_FAULT.search(details):
        return CredentialsError(f"TLS failed; check the TLS settings at both ends ({details})")
    if code in _PASSING or (code in (_Code.INTERNAL, _Code.UNKNOWN) and _RESET.search(details)):
        if _HANG_UP.search(failure.details() or ""):
            details += "; the server may need TLS, or a client certificate"
        return UnavailableError(f"cannot reach {servers} ({details})")
    if code == _Code.UNIMPLEMENTED:
        return CasiError(f"this is not a casi server ({details})")
    if code == _Code.INVALID_ARGUMENT:
        return InvalidInputError(details)
    return CasiError(details if code == _Code.FAILED_PRECONDITION else f"{code.name}: {details}")
