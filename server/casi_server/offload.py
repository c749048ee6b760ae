"""How work shares the process: tasks, threads, and limits on how much is under way at once."""

from __future__ import annotations

import asyncio
import ctypes
import gc
import platform
import sys
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import threadpoolctl

from casi_server import metrics

Output = TypeVar("Output")

LIGHT_WORK = 10**7  # about 10 ms
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


class Offload:
    """Sees that computing never keeps the event loop from its sockets for long."""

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


def detached(work: Coroutine[Any, Any, Output]) -> asyncio.Task[Output]:
    """A task to be shielded. An error that comes after its caller has left is dropped."""
    task = asyncio.create_task(work)
    task.add_done_callback(lambda _: task.cancelled() or task.exception())
    return task


@asynccontextmanager
async def in_background(*loops: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    """If a loop fails, so does the block, or the server would seem healthy while groups hung."""
    owner, tasks = asyncio.current_task(), list(map(asyncio.create_task, loops))
    assert owner is not None
    for task in tasks:
        task.add_done_callback(lambda ended: ended.cancelled() or owner.cancel())
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        for task in tasks:
            if not task.cancelled():
                task.result()


def tune_process() -> None:
    """Suits the process to a long life of short-lived arrays."""
    gc.freeze()  # or every full collection would walk all the modules
    gc.set_threshold(20_000)
    sys.setswitchinterval(0.001)  # heavy work in a thread hands back to the event loop sooner
    threadpoolctl.threadpool_limits(1)  # the matrices are small, and BLAS's idle threads spin
    if platform.libc_ver()[0] == "glibc":
        # By default each batch's memory goes back to the kernel, and faults in again for the next.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 16 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 64 * 2**20)


def _timed(stage: str, compute: Callable[[], Output]) -> Output:
    start = time.perf_counter()
    try:
        return compute()
    finally:
        metrics.stage_seconds.labels(stage).observe(time.perf_counter() - start)
