"""The budgets of a server without Redis, where no run has a budget."""

from __future__ import annotations

from contextlib import AbstractAsyncContextManager, nullcontext

from casi.errors import CasiError
from casi.results import Budget
from casi_server.store.budgets import Reservation

NEEDS_REDIS = "budgets need Redis: start casi-server with --redis-url"


class _Unlimited:
    async def hold(self, calls: int) -> bool:
        return True

    async def charge(self, calls: int) -> None:
        pass

    async def refund(self, calls: int) -> None:
        pass


class UnmeteredBudgets:
    """A budget kept in one process would be reset by a restart and unseen by other replicas."""

    def reservation(
        self, run: str, *, costly: bool = True
    ) -> AbstractAsyncContextManager[Reservation]:
        return nullcontext(_Unlimited())

    async def set_total(self, run: str, total: int) -> Budget:
        raise CasiError(NEEDS_REDIS)

    async def add(self, run: str, calls: int, request_id: str) -> Budget:
        raise CasiError(NEEDS_REDIS)

    async def delete(self, run: str) -> Budget:
        raise CasiError(NEEDS_REDIS)

    async def budget(self, run: str) -> Budget:
        return Budget(run, None, 0, 0)

    async def list_all(self) -> list[Budget]:
        return []
