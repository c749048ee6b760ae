import pytest

from casi_server.store.redis import budgets, ledger, link


@pytest.fixture(autouse=True)
def short_intervals(monkeypatch):
    monkeypatch.setattr(link, "PROBE_SECONDS", 0.02)
    monkeypatch.setattr(budgets, "REFRESH_SECONDS", 0.02)
    monkeypatch.setattr(budgets, "TRUST_SECONDS", 0.05)
    monkeypatch.setattr(budgets, "POLICY_SECONDS", 0.1)
    monkeypatch.setattr(ledger, "TEND_SECONDS", 0.05)
