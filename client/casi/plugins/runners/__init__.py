"""The places where a user's evaluator or scorer runs."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any

from casi.errors import InvalidInputError
from casi.plugins.loading import Kind
from casi.plugins.runners.base import Runner
from casi.plugins.runners.identity import Identity
from casi.plugins.runners.live import open_live
from casi.plugins.runners.remote import open_remote
from casi.plugins.runners.worker import open_worker
from casi.transport.credentials import Credentials

_REMOTE_PREFIX = "grpc://"
_HTTP_PREFIXES = ("judge:http:", "judge:https:", "rerank:http:", "rerank:https:")
_HTTP_CONCURRENCY = 8  # these only wait, and a batch may be a single request


def open_runner(
    kind: Kind,
    spec: str,
    settings: Mapping[str, Any],
    *,
    repeats: int,
    concurrency: int | None,
    timeout: float,
    credentials: Credentials,
) -> AbstractAsyncContextManager[Runner]:
    """Starts or reaches what `spec` names. Raises a `CasiError` if it cannot."""
    identity = Identity(kind, repeats)
    if spec.startswith(_REMOTE_PREFIX):
        if settings:
            raise InvalidInputError(f"a remote {kind} takes its settings where it is started")
        address = spec.removeprefix(_REMOTE_PREFIX)
        return open_remote(address, credentials, identity, concurrency or 2, timeout)
    if live := re.fullmatch(r"live:(\d+)", spec):
        return open_live(int(live[1]), identity, concurrency or 1, timeout)
    concurrency = concurrency or (_HTTP_CONCURRENCY if spec.startswith(_HTTP_PREFIXES) else 1)
    orders = {"kind": kind, "spec": spec, "settings": settings, "concurrency": concurrency}
    return open_worker(orders, identity, timeout)
