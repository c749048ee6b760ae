"""Shapley values from a sample of subsets, each paired with its complement."""

from __future__ import annotations

import numpy as np

from casi.credit.estimation.players import Members
from casi.credit.estimation.sampling import pairs_of_size
from casi.credit.subsets import Floats, Indexes

_PAIRS_PER_SLOPE = 4


class PairRegression:
    """Estimates Shapley values from a sample of subsets S, given each gap v(S) - v(all - S).

    Regress the gap on membership among the subsets of one size. An action's Shapley value is
    v(all) / m plus the sum of its slopes over the sizes up to half, divided by m - 1. Sizes with
    too few pairs for a regression of their own share one. The result is exact for any game in
    which actions interact at most two at a time, and for any game once every pair is listed.
    """

    def __init__(self, pairs: Members) -> None:
        actions = self._actions = pairs.shape[1]
        self._sizes = pairs.sum(axis=1)
        drawn = np.bincount(self._sizes)[self._sizes]
        available = np.array([float(pairs_of_size(actions, size)) for size in range(actions)])
        self._unseen = 1 - drawn / available[self._sizes]
        self._bands = _bands(self._sizes, _PAIRS_PER_SLOPE * actions)
        self._members = self._centre(pairs - self._sizes[:, None] / actions)
        share = np.where(2 * self._sizes == actions, 0.5, 1.0) / drawn
        row_weights = share / (self._sizes * (actions - self._sizes))
        self._spans = [share[rows].sum() / (actions - 1) for rows in self._bands]
        self.weights = np.zeros(pairs.T.shape)
        for rows, span in zip(self._bands, self._spans, strict=True):
            weighted = self._members[rows].T * row_weights[rows]
            inverse = np.linalg.pinv(weighted @ self._members[rows], 1e-10, hermitian=True)
            self.weights[:, rows] = span * inverse @ weighted

    def influences(self, gaps: Floats) -> Floats:
        """Return how far each pair moves each estimate. Their squares sum to its variance."""
        residuals = self._centre(gaps[:, None])[:, 0]
        for rows, span in zip(self._bands, self._spans, strict=True):
            residuals[rows] -= self._members[rows] @ (self.weights[:, rows] @ gaps[rows]) / span
            residuals[rows] *= len(rows) / max(len(rows) - len(self.weights), 1)
        influences: Floats = self.weights * (residuals * np.sqrt(self._unseen))
        return influences

    def _centre(self, columns: Floats) -> Floats:
        """Remove each size's mean. At half size, a pair is its own mirror image and has none."""
        centred = columns.copy()
        for size in range(1, min(self._sizes.max(), (self._actions - 1) // 2) + 1):
            rows = self._sizes == size
            if rows.any():
                centred[rows] -= columns[rows].mean(axis=0)
        return centred


def _bands(sizes: Indexes, least: int) -> list[Indexes]:
    """Group the rows into runs of sizes that hold at least `least`. Singletons stand alone."""
    bands = [np.flatnonzero(sizes == 1)]
    start = 2
    for size in range(2, sizes.max() + 1):
        rows = np.flatnonzero((sizes >= start) & (sizes <= size))
        later = int((sizes > size).sum())
        if later == 0 or min(len(rows), later) >= least:
            bands.append(rows)
            start = size + 1
    return bands
