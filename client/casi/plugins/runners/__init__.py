"""The caller's side of a plug-in: in a worker, live in the user's process, or remote."""

from __future__ import annotations

import contextlib
import re
from collections.abc import AsyncIterator, Mapping
from typing import Any

from casi.errors import InvalidInputError
from casi.plugins.loading import Kind
from casi.plugins.runners.base import Runner, RunnerSettings
from casi.plugins.runners.link import LiveRunner
from casi.plugins.runners.remote import RemoteRunner
from casi.plugins.runners.worker import WorkerRunner
from casi.transport.credentials import Credentials

_HTTP_PREFIXES = ("judge:http:", "judge:https:", "rerank:http:", "rerank:https:")
_HTTP_CONCURRENCY = 8  # these only wait, and a batch may be a single request


@contextlib.asynccontextmanager
async def open_runner(
    kind: Kind | None,
    spec: str,
    settings: Mapping[str, Any],
    *,
    repeats: int,
    concurrency: int | None,
    timeout: float,
    credentials: Credentials,
) -> AsyncIterator[Runner]:
    """Starts or reaches what `spec` names, or raises a `CasiError`. With no `kind`, either does."""
    usual = 2 if spec.startswith("grpc://") else 1
    usual = _HTTP_CONCURRENCY if spec.startswith(_HTTP_PREFIXES) else usual
    own = RunnerSettings(kind, repeats, concurrency or usual, timeout)
    runner: Runner
    if remote := re.fullmatch("grpc://(.*)", spec):
        if settings:
            raise InvalidInputError("a remote takes its settings where it is started")
        runner = RemoteRunner(remote[1], credentials, own)
    elif live := re.fullmatch(r"live:(\d+)", spec):
        runner = LiveRunner(int(live[1]), own)
    else:
        runner = WorkerRunner(spec, settings, own)
    async with contextlib.aclosing(runner):
        await runner.start()
        yield runner
