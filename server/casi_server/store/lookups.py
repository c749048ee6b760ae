"""The count of cache lookups, which both stores keep in the same way."""

from __future__ import annotations

from typing import get_args

from casi_server import metrics
from casi_server.store.contract import Tier

_COUNTERS = {
    (tier, outcome): metrics.cache_lookups.labels(tier, outcome)
    for tier in get_args(Tier)
    for outcome in ("hit", "miss", "corrupt")
}


def count_lookups(tier: Tier, **outcomes: int) -> None:
    """Each lookup has one outcome. Renewing a lease, or finding another's, is not a lookup."""
    for outcome, count in outcomes.items():
        if count:
            _COUNTERS[tier, outcome].inc(count)
