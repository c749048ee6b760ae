import pytest

from casi_server.store.redis import accounts, budgets, link
from tests.server.store.harness import Relay


@pytest.fixture(autouse=True)
def short_intervals(monkeypatch):
    monkeypatch.setattr(link, "PROBE_SECONDS", 0.02)
    monkeypatch.setattr(accounts, "REFRESH_SECONDS", 0.02)
    monkeypatch.setattr(accounts, "TRUST_SECONDS", 0.05)
    monkeypatch.setattr(accounts, "POLICY_SECONDS", 0.1)
    monkeypatch.setattr(budgets, "TEND_SECONDS", 0.05)


@pytest.fixture
async def relay(redis_server):
    async with Relay(redis_server) as relay:
        yield relay
