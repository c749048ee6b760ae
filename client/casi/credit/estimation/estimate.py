"""Shapley credit from the pools that were valued.

A `Quadrature` turns the values of many subsets into credit. Some of those values were paid for,
and a `Surrogate` predicts the rest.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from casi.credit.estimation.features import Candidates
from casi.credit.estimation.players import Members, Players
from casi.credit.estimation.pool_index import UNPAID
from casi.credit.estimation.quadrature import Quadrature, complete, sampled
from casi.credit.estimation.sample_plan import Overlap
from casi.credit.estimation.surrogate import Surrogate
from casi.credit.subsets import Floats, Indexes, Masks

_MAX_MODELLED = 1024  # pools; the surrogate's time grows with the cube of this
_DOUBT = 0.3  # of the mean squared credit


@dataclass(frozen=True, eq=False)
class Estimate:
    """Holds no matrices, because a group keeps one for each rollout while the evaluator works."""

    overlap: Overlap
    players: Players
    pairs: Members
    """The sample. Once the most telling subsets are in, it is paid for in this order."""
    is_complete: bool
    """Whether the quadrature lists every subset, rather than the sample."""
    pools: Indexes
    """The index's number for each subset of the quadrature."""
    sample_pools: Indexes
    paid: Masks

    def credit(self, values: Floats) -> tuple[Floats, Floats]:
        """Return credits and standard errors, given the value of each pool by its number."""
        players = self.players
        quadrature = complete(players) if self.is_complete else sampled(players, self.pairs)
        if UNPAID not in self.pools:
            known = values[self.pools]
            credits, variances = quadrature.weights @ known, quadrature.variances(known)
        elif len(self.paid) <= _MAX_MODELLED:
            credits, variances = self._fill_in(quadrature, values)
        else:
            credits, variances = self._predict_and_correct(quadrature, values)
        return players.spread(credits), players.spread(np.sqrt(variances))

    def _fill_in(self, quadrature: Quadrature, values: Floats) -> tuple[Floats, Floats]:
        unpaid, filled = self.pools == UNPAID, values[self.pools]
        filled[unpaid], variances = self._fit(values).predict(
            quadrature.counts[unpaid], quadrature.weights[:, unpaid]
        )
        credits = quadrature.weights @ filled
        # With about one value for each player or fewer, the jackknife cannot see what is missing.
        doubt = _DOUBT * min(len(credits) / len(values), 1) ** 4 * np.mean(credits**2)
        return credits, variances + quadrature.variances(filled) + doubt

    def _predict_and_correct(self, quadrature: Quadrature, values: Floats) -> tuple[Floats, Floats]:
        """Add the surrogate's credit to that of its misses, on more pools than it can take in."""
        paid_rows = np.append(self.sample_pools, UNPAID).argmin()
        check = sampled(self.players, self.pairs[: (paid_rows - 1) // 2])
        counts = np.concatenate([quadrature.counts, check.counts])
        weights = np.concatenate([quadrature.weights, -check.weights], axis=1)
        rows, predicted = counts.any(axis=1), np.zeros(len(counts))
        predicted[rows], variances = self._fit(values).predict(counts[rows], weights[:, rows])
        listed, checked = np.split(predicted, [len(quadrature.counts)])
        misses = values[self.sample_pools[: len(checked)]] - checked
        credits = quadrature.weights @ listed + check.weights @ misses
        return credits, variances + quadrature.variances(listed) + check.variances(misses)

    def _fit(self, values: Floats) -> Surrogate:
        players, masks = self.players, self.paid[:_MAX_MODELLED]
        counts = players.counts(players.members(masks))
        rows = {mask: row for row, mask in enumerate(masks.tolist())}
        complements = players.masks(players.levels - counts).tolist()
        partners = np.array([rows.get(mask, row) for row, mask in enumerate(complements)])
        candidates = Candidates(self.overlap, players)
        return Surrogate(candidates, counts, partners, values[1 : len(masks) + 1])
