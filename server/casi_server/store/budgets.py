"""What the service needs from the budgets."""

from __future__ import annotations

from contextlib import AbstractAsyncContextManager
from typing import Protocol

from casi.results import Budget


class Reservation(Protocol):
    """One request's hold on a run's budget. Without a budget, everything succeeds.

    `hold` and `charge` raise `UnavailableError` if the run has a budget that cannot be reached.
    """

    async def hold(self, calls: int) -> bool:
        """Makes the calls held and not yet charged equal `calls`, or changes nothing.

        False means that other requests' holds are in the way, so that waiting may help.
        Raises `BudgetError` if the run has fewer than `calls` left.
        """

    async def charge(self, calls: int) -> None:
        """Spends `calls`: from the hold first, then from what is free. Or raises `BudgetError`."""

    async def refund(self, calls: int) -> None:
        """Puts calls that were charged and never made back in the hold."""


class Budgets(Protocol):
    """The runs' budgets."""

    def reservation(
        self, run: str, *, costly: bool = True
    ) -> AbstractAsyncContextManager[Reservation]:
        """An empty reservation that is kept alive inside the block and released after it.

        A replica that has never reached Redis cannot know which runs have a budget. It then refuses
        `costly` calls (a user's evaluator), and lets the others (the built-in one) go on.
        """

    async def set_total(self, run: str, total: int) -> Budget: ...

    async def add(self, run: str, calls: int, request_id: str) -> Budget:
        """Raises the run's total, once for each `request_id`."""

    async def delete(self, run: str) -> Budget:
        """Forgets the run's total and its spending."""

    async def budget(self, run: str) -> Budget: ...

    async def list_all(self) -> list[Budget]:
        """Those of the runs that have their own total or have spent, in order of name."""
