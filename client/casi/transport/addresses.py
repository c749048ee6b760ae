"""Servers' addresses, and the replicas behind a name."""

from __future__ import annotations

import re
import socket
from collections.abc import Collection
from dataclasses import dataclass

from casi.errors import InvalidInputError

_FORM = re.compile(r"(?:\[(?P<ipv6>[\w:.%]+)\]|(?P<host>[\w.-]+)):(?P<port>[0-9]{1,5})")


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Address:
        match = _FORM.fullmatch(text) if isinstance(text, str) else None
        if match is None or not 0 < int(match["port"]) < 2**16:
            raise InvalidInputError(
                f"an address is HOST:PORT, such as localhost:50051, not {text!r:.80}"
            )
        return cls(match["host"] or match["ipv6"], int(match["port"]))

    def resolve(self) -> set[Address]:
        """Every numeric address that the host has now."""
        found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        return {Address(str(where[0]), self.port) for *_, where in found}

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def grpc_target(found: Collection[Address]) -> str:
    """gRPC takes a list of one family, so beside IPv6 addresses the others are written as IPv6."""
    if not any(":" in each.host for each in found):
        return "ipv4:" + ",".join(sorted(map(str, found)))
    mapped = (each if ":" in each.host else f"[::ffff:{each.host}]:{each.port}" for each in found)
    return "ipv6:" + ",".join(sorted(map(str, mapped)))


def count_replicas(found: Collection[Address]) -> int:
    """A replica may have an address of each family, as localhost does."""
    ipv6 = sum(":" in each.host for each in found)
    return max(ipv6, len(found) - ipv6)
