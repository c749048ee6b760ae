"""The pools that a sample will pay for."""

from __future__ import annotations

import itertools

import numpy as np

from casi.credit.estimation.sample_plan import Overlap
from casi.credit.subsets import Indexes, Masks

UNPAID = -1
_CHUNK = 64


class PoolIndex:
    """Numbers pools in the order met, until a limit is reached.

    The empty pool is 0 and free. The pool of all actions is 1, unless it is empty.
    """

    def __init__(self, overlap: Overlap, max_pools: float) -> None:
        self._identify = overlap.identify
        self._max_pools = max_pools
        self._by_pool = {b"": 0}
        self._by_mask = {0: 0}
        self._all = np.array([2 ** len(overlap.found) - 1], dtype=np.uint64)
        self._paid: list[int] = []
        self.overflowed = False
        self.enter(self._all)

    @property
    def masks(self) -> Masks:
        """A subset for each of the pools 1, 2 and so on."""
        return np.array(self._paid, dtype=np.uint64) if self._paid else self._all

    @property
    def subsets_per_pool(self) -> float:
        """How many of the subsets entered so far each pool that is paid for has answered."""
        return sum(pool != UNPAID for pool in self._by_mask.values()) / len(self._by_pool)

    def enter(self, masks: Masks) -> Indexes:
        """Number each subset's pool, taking on new pools while there is room."""
        new = [mask for mask in dict.fromkeys(masks.tolist()) if mask not in self._by_mask]
        pools = self._identify(np.array(new, dtype=np.uint64)) if new else []
        for mask, pool in zip(new, pools, strict=True):
            if pool not in self._by_pool and len(self._paid) < self._max_pools:
                self._paid.append(mask)
                self._by_pool[pool] = len(self._paid)
            self._by_mask[mask] = self._by_pool.get(pool, UNPAID)
            self.overflowed |= pool not in self._by_pool
        return self.look_up(masks)

    def fill(self, masks: Masks) -> None:
        """Enter subsets in order, and stop soon after the first that does not fit."""
        start = 0
        while start < len(masks) and not self.overflowed:
            stop = start + max(_CHUNK, start // 4)
            self.enter(masks[start:stop])
            start = stop

    def look_up(self, masks: Masks) -> Indexes:
        """Number each subset's pool. One that was never entered counts as unpaid."""
        pools = map(self._by_mask.get, masks.tolist(), itertools.repeat(UNPAID))
        return np.fromiter(pools, np.intp, len(masks))
