"""The client for asyncio."""

from __future__ import annotations

import asyncio
import contextlib
import time
import weakref
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Iterable
from typing import Literal, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from casi.errors import CasiError
from casi.groups import Group
from casi.results import Budget, RankedPool, Result, ServerInfo
from casi.transport.base_client import BaseClient
from casi.transport.window import ASSIGN, CACHED, COST, PLAN, POOLS, VALUES, Inquiry, Window

T = TypeVar("T")
Values = NDArray[np.float64]
Groups = Iterable[Group] | AsyncIterable[Group]
Stream = AsyncGenerator[T, None]

_lone_calls = weakref.WeakValueDictionary[object, asyncio.Semaphore]()


class AsyncClient(BaseClient):
    """`Client` for asyncio. It is tied to no event loop. Cancelling a task cancels its groups."""

    @staticmethod
    def _loop_for_plugins() -> asyncio.AbstractEventLoop | None:
        """The caller's, to which an async plug-in's sessions and engines are tied."""
        try:
            return asyncio.get_running_loop()
        except RuntimeError:
            return None

    async def __aenter__(self) -> AsyncClient:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def assign(self, group: Group) -> Result:
        """The group's credits and per-action advantages."""
        return await self._ask(ASSIGN, group)

    async def values(self, group: Group) -> Values:
        """Each rollout's value of all its actions, to use as a reward. Needs no advantages."""
        return await self._ask(VALUES, group)

    async def plan(self, group: Group, *, cached: bool = True) -> int:
        """The most evaluator calls that `assign` would make now. Spends none.

        With `cached=False`, the most that it would make if the cache were empty.
        """
        return await self._ask(PLAN if cached else COST, group)

    async def pools(self, group: Group) -> list[RankedPool]:
        """Each rollout's pool of all its actions, in order and with its gains, from the cache.

        So with your own evaluator or a scorer, call it after `assign` or `values`. Only one that
        has no `version`, and so is never cached, is called again.
        """
        return await self._ask(POOLS, group)

    @overload
    def stream(
        self,
        groups: Groups,
        *,
        return_exceptions: Literal[False] = False,
        cached_only: bool = False,
    ) -> Stream[Result]: ...
    @overload
    def stream(
        self, groups: Groups, *, return_exceptions: bool, cached_only: bool = False
    ) -> Stream[Result | CasiError]: ...
    def stream(
        self, groups: Groups, *, return_exceptions: bool = False, cached_only: bool = False
    ) -> Stream[Result | CasiError]:
        """Each group's result, in order, reading `groups` a bounded way ahead.

        With `return_exceptions`, a failed group's error is yielded in its place. Closing the
        generator cancels the groups in flight. With `cached_only`, a group that would need an
        evaluator call fails with a `BudgetError`.
        """
        return self._stream(CACHED if cached_only else ASSIGN, groups, return_exceptions)

    @overload
    def stream_values(
        self, groups: Groups, *, return_exceptions: Literal[False] = False
    ) -> Stream[Values]: ...
    @overload
    def stream_values(
        self, groups: Groups, *, return_exceptions: bool
    ) -> Stream[Values | CasiError]: ...
    def stream_values(
        self, groups: Groups, *, return_exceptions: bool = False
    ) -> Stream[Values | CasiError]:
        """As `stream`, for `values`."""
        return self._stream(VALUES, groups, return_exceptions)

    @overload
    def stream_plans(
        self, groups: Groups, *, return_exceptions: Literal[False] = False, cached: bool = True
    ) -> Stream[int]: ...
    @overload
    def stream_plans(
        self, groups: Groups, *, return_exceptions: bool, cached: bool = True
    ) -> Stream[int | CasiError]: ...
    def stream_plans(
        self, groups: Groups, *, return_exceptions: bool = False, cached: bool = True
    ) -> Stream[int | CasiError]:
        """As `stream`, for `plan`."""
        return self._stream(PLAN if cached else COST, groups, return_exceptions)

    async def describe(self) -> ServerInfo:
        """The server's default options and its evaluator."""
        return await asyncio.to_thread(self._describe)

    async def set_budget(self, total: float, run: str | None = None) -> Budget:
        """Sets a run's total of calls, by default this client's. Spent calls stay spent."""
        return await asyncio.to_thread(self._set_budget, total, run)

    async def add_budget(self, calls: float, run: str | None = None) -> Budget:
        """Raises a run's total by `calls`, by default this client's."""
        return await asyncio.to_thread(self._add_budget, calls, run)

    async def delete_budget(self, run: str | None = None) -> Budget:
        """Forgets a run's total and its spending, by default this client's."""
        return await asyncio.to_thread(self._delete_budget, run)

    async def list_budgets(self) -> list[Budget]:
        """The budgets of the runs that have their own total, or have spent from the default."""
        return await asyncio.to_thread(self._list_budgets)

    async def budget(self, run: str | None = None) -> Budget:
        """A run's budget, by default this client's."""
        return await asyncio.to_thread(self._budget, run)

    async def close(self) -> None:
        """Fails the groups in flight, disconnects, and stops the private server if there is one."""
        await asyncio.to_thread(self._close)

    async def _ask(self, inquiry: Inquiry[T], group: Group) -> T:
        """Each lone call takes a thread, so only a window of them is sent to one evaluator."""
        evaluator = getattr(getattr(group, "options", None), "evaluator", None)
        key, asked_at = (self, asyncio.get_running_loop(), evaluator), time.monotonic()
        async with _lone_calls.setdefault(key, asyncio.Semaphore(self._session.window)):
            with Window(self._session, inquiry, lone=True) as window:
                window.push(group, asked_at)
                window.flush()
                await _wait(window)
                return window.pop()

    async def _stream(
        self, inquiry: Inquiry[T], groups: Groups, return_exceptions: bool
    ) -> Stream[T | CasiError]:
        pushed, popped = asyncio.Event(), asyncio.Event()
        with Window(self._session, inquiry) as window:
            # A task of its own, so that results flow while the source waits.
            feeding = asyncio.create_task(_feed(window, groups, pushed, popped))
            feeding.add_done_callback(lambda _: pushed.set())
            try:
                while window or not feeding.done():
                    if window:
                        await _wait(window)
                        popped.set()
                        yield window.pop_or_error() if return_exceptions else window.pop()
                    else:
                        pushed.clear()
                        await pushed.wait()
                await feeding
            finally:
                feeding.cancel()


async def _feed(
    window: Window[T], groups: Groups, pushed: asyncio.Event, popped: asyncio.Event
) -> None:
    async for group in groups if isinstance(groups, AsyncIterable) else _as_async(groups):
        window.push(group)
        pushed.set()
        await asyncio.sleep(0)  # encoding a whole window at once would hold up the loop
        while window.full:
            popped.clear()
            await popped.wait()
    window.flush()


async def _as_async(groups: Iterable[Group]) -> AsyncIterator[Group]:
    for group in groups:
        yield group


async def _wait(window: Window[T]) -> None:
    if window.due:
        return
    loop, due = asyncio.get_running_loop(), asyncio.Event()

    def wake() -> None:
        with contextlib.suppress(RuntimeError):  # a cancelled group can outlive its loop
            loop.call_soon_threadsafe(due.set)

    window.wake = wake
    while not window.due:
        due.clear()
        deadline = loop.call_later(window.seconds_left, due.set)
        try:
            await due.wait()
        finally:
            deadline.cancel()
    window.wake = None
