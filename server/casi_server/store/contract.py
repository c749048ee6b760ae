"""What the service needs from a cache and from a ledger of budgets."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from enum import Enum
from typing import Literal, Protocol

from casi.results import Budget

Tier = Literal["snapshot", "pool", "candidate"]

# How long a claim on an entry outlives its holder, who renews it by calling `claim` again.
LEASE_SECONDS = 1.5


class Claim(Enum):
    """Who is to compute an entry that is not stored yet."""

    MINE = "mine"
    THEIRS = "theirs"


class Store(Protocol):
    """A cache of byte strings that expire. A fault of the store is a miss, never an error.

    A key is 24 bytes of digest. Keys that are used together share their first 8 bytes where they
    can, and a cluster keeps those on one node.
    """

    async def get(self, tier: Tier, keys: Sequence[bytes]) -> list[bytes | None]:
        """The stored values. An entry that is claimed or corrupt is a miss."""

    async def put(self, tier: Tier, keys: Sequence[bytes], values: Sequence[bytes]) -> list[bytes]:
        """Stores each value unless the key has one, and returns the values that stand."""

    async def claim(self, tier: Tier, keys: Sequence[bytes], owner: str) -> list[bytes | Claim]:
        """As `get`, but leases every free miss to `owner`, and renews the leases that it has."""

    async def release(self, tier: Tier, keys: Sequence[bytes], owner: str) -> None:
        """Ends `owner`'s leases on keys that it will not fill."""


class Reservation(Protocol):
    """One request's hold on a run's budget. Without a budget, everything succeeds.

    Both methods raise `UnavailableError` if the run has a budget that cannot be reached.
    """

    async def hold(self, calls: int) -> bool:
        """Makes the calls held and not yet charged equal `calls`, or changes nothing.

        False means that other requests' holds are in the way, so that waiting may help.
        Raises `BudgetError` if the run has fewer than `calls` left.
        """

    async def charge(self, calls: int) -> None:
        """Spends `calls`: from the hold first, then from what is free. Or raises `BudgetError`."""


class Ledger(Protocol):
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

    async def budgets(self) -> list[Budget]:
        """Those of the runs that have their own total or have spent, in order of name."""
