import pytest

from casi_server.store.redis import accounts, budgets, link


@pytest.fixture(autouse=True)
def short_intervals(monkeypatch):
    monkeypatch.setattr(link, "PROBE_SECONDS", 0.02)
    monkeypatch.setattr(accounts, "REFRESH_SECONDS", 0.02)
    monkeypatch.setattr(accounts, "TRUST_SECONDS", 0.05)
    monkeypatch.setattr(accounts, "POLICY_SECONDS", 0.1)
    monkeypatch.setattr(budgets, "TEND_SECONDS", 0.05)
