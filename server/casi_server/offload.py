"""Shares the processor, so that computing never keeps the event loop from its sockets for long."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from casi_server import metrics

Output = TypeVar("Output")

LIGHT_WORK = 2**23  # about 10 ms


class Offload:
    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._threads = ThreadPoolExecutor(4, thread_name_prefix="casi-heavy")

    async def run(self, stage: str, work: int, compute: Callable[[], Output]) -> Output:
        """Light work runs in the loop, one piece a turn, and heavy work in a thread."""
        if work > LIGHT_WORK:
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(self._threads, _timed, stage, compute)
        async with self._turn:
            await asyncio.sleep(0)
            return _timed(stage, compute)


async def at_once(work: int, compute: Callable[[], Output]) -> Output:
    """For what an idle evaluator may be waiting on: it does not queue behind other groups."""
    return await asyncio.to_thread(compute) if work > LIGHT_WORK else compute()


def detached(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """A task to be shielded. An error that comes after its caller has left is dropped."""
    task = asyncio.create_task(work)
    task.add_done_callback(lambda _: task.cancelled() or task.exception())
    return task


def _timed(stage: str, compute: Callable[[], Output]) -> Output:
    start = time.perf_counter()
    try:
        return compute()
    finally:
        metrics.stage_seconds.labels(stage).observe(time.perf_counter() - start)
