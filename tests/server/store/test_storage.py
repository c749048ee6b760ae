import subprocess
import sys

import pytest

from casi.errors import CasiError
from casi.results import Budget
from tests.server.store.harness import replica, spend


async def test_without_redis_no_run_is_metered():
    async with replica(None) as storage:
        assert storage.description == "in-process, at most 64 MiB"
        await spend(storage, "run", 10**9)
        assert await storage.budgets.budget("run") == Budget("run", None)


async def test_budgets_need_redis():
    async with replica(None) as storage:
        with pytest.raises(CasiError, match="--redis-url"):
            await storage.budgets.set_total("run", 5)
    with pytest.raises(CasiError, match="--redis-url"):
        async with replica(None, default_budget=0):
            pass


async def test_a_cap_is_never_ignored_for_want_of_redis():
    caps = {}
    async with replica(None, caps=lambda: caps) as storage:
        caps["search"] = 5
        with pytest.raises(CasiError, match="--redis-url"):
            await spend(storage, "search/run", 1)
    with pytest.raises(CasiError, match="--redis-url"):
        async with replica(None, caps=lambda: caps):
            pass


def test_redis_is_imported_only_for_a_url():
    code = "import sys, casi_server.store.storage; sys.exit('redis' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
