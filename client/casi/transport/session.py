"""One client's settings, its memory of the server, and its connections in this process."""

from __future__ import annotations

import math
import os
import threading
import weakref
from dataclasses import dataclass, field
from typing import Any

from casi.errors import CasiError, ServerChangedError
from casi.options import DECLARATIONS
from casi.results import ServerInfo
from casi.transport.addresses import Address
from casi.transport.channels import CLOSED, Channels
from casi.transport.credentials import Credentials

_lock = threading.RLock()  # a signal's handler may use the client
_grpc_process: int | None = None  # the one that started gRPC's threads, which a fork leaves behind


@dataclass(eq=False)
class Session:
    addresses: tuple[Address, ...]
    credentials: Credentials
    run: str
    timeout: float
    connect_timeout: float
    window: int
    accept_changes: bool
    first_seen: dict[str | None, ServerInfo] = field(default_factory=dict)
    """By the evaluator's name. None stands for the one that serves groups which name none."""
    evaluator_calls: int = 0
    _why_closed: str | None = None
    _channels: Channels | None = field(default=None, repr=False)

    def channels(self) -> Channels:
        """Connects on first use."""
        global _grpc_process
        if _grpc_process not in (None, os.getpid()):
            raise CasiError(
                "this process was forked after its parent used a casi client, and gRPC does not "
                "survive that. Start workers with the 'spawn' or 'forkserver' method (a client can "
                "be pickled), or fork them before the parent's first call"
            )
        _grpc_process = os.getpid()
        with _lock:
            if self._why_closed is not None:
                raise CasiError(self._why_closed)
            if self._channels is None:
                # Addresses that have worked are not mistyped, so an outage is waited out.
                patience = math.inf if self.first_seen else self.connect_timeout
                self._channels = Channels(self.addresses, self.credentials, patience)
                weakref.finalize(self, self._channels.close)
            return self._channels

    def count_calls(self, calls: int) -> None:
        with _lock:
            self.evaluator_calls += calls

    def check(self, name: str | None, server: ServerInfo) -> None:
        """Raises if this name now stands for another game than when this client first used it."""
        first = self.first_seen.setdefault(name, server)
        if server == first or self.accept_changes:
            return
        before, after = _facts(first), _facts(server)
        if changes := [
            f"{fact} was {before[fact]} and is now {after[fact]}"
            for fact in before
            if before[fact] != after[fact]
        ]:
            raise ServerChangedError(
                f"the server has changed: {', '.join(changes)}. To go on regardless, make the "
                "client with accept_changes=True"
            )

    def close(self, why: str = CLOSED) -> None:
        self._why_closed = self._why_closed or why
        if _grpc_process == os.getpid():  # in a forked child, the lock may be held for ever
            with _lock:
                channels = self._channels
            if channels is not None:
                channels.close(self._why_closed)

    def __getstate__(self) -> dict[str, Any]:
        return {
            **vars(self),
            "_channels": None,
            "_why_closed": None,
            "first_seen": {**self.first_seen},
        }


def _facts(server: ServerInfo) -> dict[str, Any]:
    """An option that a server does not state has its usual default."""
    usual = {name: option.default for name, option in DECLARATIONS.items()}
    return {"the evaluator": server.evaluator, **usual, **server.defaults.given()}
