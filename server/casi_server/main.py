"""The `casi-server` command."""

from __future__ import annotations

import asyncio
import os
import signal
import sys
import threading
from contextlib import AsyncExitStack

import structlog
import uvloop

from casi.errors import CasiError
from casi_server import logs, metrics
from casi_server.evaluators.opening import open_evaluators
from casi_server.offload import Offload, tune_process
from casi_server.rpc.server import listen
from casi_server.service import Service
from casi_server.settings import Settings, read_settings, reveal
from casi_server.store.storage import open_storage
from casi_server.teams import Teams

log = structlog.get_logger()


def main() -> None:
    try:
        settings = read_settings(sys.argv[1:])
        logs.configure(settings.log_level)
        uvloop.run(serve(settings))
    except CasiError as error:
        sys.exit(f"casi-server: {error}")


async def serve(settings: Settings) -> None:
    stop = _stop_requests(settings)
    teams = Teams(settings.teams, reveal(settings.token), reveal(settings.budget_token))
    async with AsyncExitStack() as stack:
        metrics_port = _serve_metrics(settings, stack) if settings.metrics else None
        storage = await stack.enter_async_context(
            open_storage(
                redis_url=reveal(settings.redis_url),
                redis_timeout=settings.redis_timeout,
                ttl=settings.cache_ttl,
                cache_bytes=settings.cache_bytes,
                default_budget=settings.budget,
                caps=teams.caps,
            )
        )
        offload = Offload()
        loading = asyncio.create_task(open_evaluators(settings, storage, offload, stack))
        stop.add_done_callback(lambda _: loading.cancel())
        try:
            evaluators = await loading
        except asyncio.CancelledError:
            return
        service = Service(settings.defaults, evaluators, storage, offload)
        async with listen(service, teams, settings) as port:
            tune_process()
            logs.announce(
                "listening",
                host=settings.host,
                port=port,
                metrics_port=metrics_port,
                store=storage.description,
                evaluator=next(iter(evaluators.values())).info.label,
                evaluators=list(evaluators),
            )
            await stop
            log.info("stopping", grace=settings.grace)


def _serve_metrics(settings: Settings, stack: AsyncExitStack) -> int:
    try:
        return stack.enter_context(metrics.exporting(settings.metrics_host, settings.metrics_port))
    except OSError as error:
        raise CasiError(
            f"cannot serve metrics on {settings.metrics_host}, port {settings.metrics_port}: "
            f"{error.strerror}; choose another --metrics-port, or give --no-metrics"
        ) from None


def _stop_requests(settings: Settings) -> asyncio.Task[bool]:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop.set)

    def wait_for_end_of_input() -> None:
        while os.read(sys.stdin.fileno(), 4096):
            pass
        signal.raise_signal(signal.SIGTERM)

    if settings.stop_on_stdin_close:
        threading.Thread(target=wait_for_end_of_input, daemon=True).start()
    return asyncio.create_task(stop.wait())
