"""The blocking client."""

from __future__ import annotations

import contextlib
import queue
from collections.abc import Generator, Iterable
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
Stream = Generator[T, None, None]


class Client(BaseClient):
    """Sends groups to a server or its replicas. It can be shared by threads, and pickled.

    Every failure is a `CasiError`. Passing faults are retried until the timeout.
    """

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def assign(self, group: Group) -> Result:
        """The group's credits and per-action advantages."""
        return self._ask(ASSIGN, group)

    def values(self, group: Group) -> Values:
        """Each rollout's value of all its actions, to use as a reward. Needs no advantages."""
        return self._ask(VALUES, group)

    def plan(self, group: Group, *, cached: bool = True) -> int:
        """The most evaluator calls that `assign` would make now. Spends none.

        With `cached=False`, the most that it would make if the cache were empty.
        """
        return self._ask(PLAN if cached else COST, group)

    def pools(self, group: Group) -> list[RankedPool]:
        """Each rollout's pool of all its actions, in order and with its gains, from the cache.

        So with your own evaluator or a scorer, call it after `assign` or `values`. Only one that
        has no `version`, and so is never cached, is called again.
        """
        return self._ask(POOLS, group)

    @overload
    def stream(
        self,
        groups: Iterable[Group],
        *,
        return_exceptions: Literal[False] = False,
        cached_only: bool = False,
    ) -> Stream[Result]: ...
    @overload
    def stream(
        self, groups: Iterable[Group], *, return_exceptions: bool, cached_only: bool = False
    ) -> Stream[Result | CasiError]: ...
    def stream(
        self, groups: Iterable[Group], *, return_exceptions: bool = False, cached_only: bool = False
    ) -> Stream[Result | CasiError]:
        """Each group's result, in order, reading `groups` a bounded way ahead.

        With `return_exceptions`, a failed group's error is yielded in its place. Closing the
        generator cancels the groups in flight. With `cached_only`, a group that would need an
        evaluator call fails with a `BudgetError`.
        """
        return self._stream(CACHED if cached_only else ASSIGN, groups, return_exceptions)

    @overload
    def stream_values(
        self, groups: Iterable[Group], *, return_exceptions: Literal[False] = False
    ) -> Stream[Values]: ...
    @overload
    def stream_values(
        self, groups: Iterable[Group], *, return_exceptions: bool
    ) -> Stream[Values | CasiError]: ...
    def stream_values(
        self, groups: Iterable[Group], *, return_exceptions: bool = False
    ) -> Stream[Values | CasiError]:
        """As `stream`, for `values`."""
        return self._stream(VALUES, groups, return_exceptions)

    @overload
    def stream_plans(
        self,
        groups: Iterable[Group],
        *,
        return_exceptions: Literal[False] = False,
        cached: bool = True,
    ) -> Stream[int]: ...
    @overload
    def stream_plans(
        self, groups: Iterable[Group], *, return_exceptions: bool, cached: bool = True
    ) -> Stream[int | CasiError]: ...
    def stream_plans(
        self, groups: Iterable[Group], *, return_exceptions: bool = False, cached: bool = True
    ) -> Stream[int | CasiError]:
        """As `stream`, for `plan`."""
        return self._stream(PLAN if cached else COST, groups, return_exceptions)

    def describe(self) -> ServerInfo:
        """The server's default options and its evaluator."""
        return self._describe()

    def set_budget(self, total: float, run: str | None = None) -> Budget:
        """Sets a run's total of calls, by default this client's. Spent calls stay spent."""
        return self._set_budget(total, run)

    def add_budget(self, calls: float, run: str | None = None) -> Budget:
        """Raises a run's total by `calls`, by default this client's."""
        return self._add_budget(calls, run)

    def delete_budget(self, run: str | None = None) -> Budget:
        """Forgets a run's total and its spending, by default this client's."""
        return self._delete_budget(run)

    def list_budgets(self) -> list[Budget]:
        """The budgets of the runs that have their own total, or have spent from the default."""
        return self._list_budgets()

    def budget(self, run: str | None = None) -> Budget:
        """A run's budget, by default this client's."""
        return self._budget(run)

    def close(self) -> None:
        """Fails the groups in flight, disconnects, and stops the private server if there is one."""
        self._close()

    def _ask(self, inquiry: Inquiry[T], group: Group) -> T:
        with Window(self._session, inquiry, lone=True) as window:
            window.push(group)
            window.flush()
            _wait(window)
            return window.pop()

    def _stream(
        self, inquiry: Inquiry[T], groups: Iterable[Group], return_exceptions: bool
    ) -> Stream[T | CasiError]:
        source = iter(groups)
        with Window(self._session, inquiry) as window:
            while True:
                while window.due or window.full:
                    _wait(window)
                    yield window.pop_or_error() if return_exceptions else window.pop()
                try:
                    group = next(source)
                except Exception as error:  # the groups before it are owed their results
                    ending = error
                    break
                window.push(group)
            window.flush()
            while window:
                _wait(window)
                yield window.pop_or_error() if return_exceptions else window.pop()
        if not isinstance(ending, StopIteration):
            raise ending


def _wait(window: Window[T]) -> None:
    answered: queue.SimpleQueue[None] = queue.SimpleQueue()
    window.wake = lambda: answered.put(None)
    while not window.due:
        with contextlib.suppress(queue.Empty):
            answered.get(timeout=window.seconds_left)
    window.wake = None
