import pytest

from casi_server.store import budgets, connection
from tests.server.store.harness import Relay


@pytest.fixture(autouse=True)
def short_intervals(monkeypatch):
    monkeypatch.setattr(connection, "PROBE_SECONDS", 0.02)
    monkeypatch.setattr(budgets, "POLL_SECONDS", 0.02)
    monkeypatch.setattr(budgets, "POLICY_SECONDS", 0.1)


@pytest.fixture
async def relay(redis_server):
    async with Relay(redis_server) as relay:
        yield relay
