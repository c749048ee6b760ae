"""The ways in which two subsets can be alike, and so have like values."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from casi.credit.estimation.features import DCG, RANKED_DEPTH, Features
from casi.credit.subsets import Floats

Kernel = Callable[[Features, Features], Floats]
"""The covariance of each of some subsets' values with each of some others'."""

_LEAST_VARIANCE = 1e-6


@dataclass(frozen=True)
class Linear:
    """The dot product of two subsets' features."""

    features: Callable[[Features], Floats]

    def __call__(self, rows: Features, columns: Features) -> Floats:
        return self.features(rows) @ self.features(columns).T


@dataclass(frozen=True)
class Jaccard:
    """The chance that two pools have the same best candidate, under a ranking that we cannot see.

    The ranking favours a candidate by exp(skill * value), and the candidate counts for its value
    to the given power.
    """

    skill: float = 0
    power: int = 0

    def __call__(self, rows: Features, columns: Features) -> Floats:
        odds = rows.candidates.weights(self.skill, 0)
        shared = (rows.held * odds) @ columns.held.T
        either = (rows.held @ odds + 1)[:, None] + columns.held @ odds
        either -= shared
        if self.power:
            gains = rows.candidates.weights(self.skill, self.power)
            shared = (rows.held * gains)[:, gains > 0] @ columns.held[:, gains > 0].T
        covariances: Floats = np.divide(shared, either, dtype=float)
        return covariances


def _twos(rows: Features, columns: Features) -> Floats:
    return np.square(rows.signs @ columns.signs.T)


def _threes(rows: Features, columns: Features) -> Floats:
    dot = rows.signs @ columns.signs.T
    return dot * dot * dot


_ALONE = Linear(lambda subsets: subsets.signs)

KERNELS: tuple[Kernel, ...] = (
    # A reranker or an auction, which may or may not go by the candidates' values.
    Jaccard(),
    Jaccard(power=2),
    Jaccard(skill=3, power=2),
    Linear(lambda subsets: subsets.reranked),
    # Each candidate adds its own gain, as in recall.
    Linear(lambda subsets: subsets.pool),
    # The evaluator follows the pool's own order, or reads only the start of it.
    Linear(lambda subsets: subsets.top_values),
    Linear(lambda subsets: subsets.leaders(DCG[:10])),
    Linear(lambda subsets: subsets.leaders(np.ones(10))),
    Linear(lambda subsets: subsets.leaders(np.ones(RANKED_DEPTH))),
    # The candidates are beside the point: actions count alone, in twos, in threes, or by number.
    _ALONE,
    _twos,
    _threes,
    Linear(lambda subsets: subsets.size),
    Linear(lambda subsets: subsets.exact_size),
)

PRIOR: dict[Kernel, float] = {
    Jaccard(): 0.3,
    Jaccard(power=2): 1,
    Jaccard(skill=3, power=2): 1,
    _ALONE: 0.1,
    _twos: 0.1,
}
"""The mixture that subsets are chosen for, before any has been valued."""


def variance(covariances: Floats) -> float:
    """How much a kernel makes these subsets' values vary about their mean: never 0."""
    diagonal = np.trace(covariances) / len(covariances)
    return float(max(diagonal - covariances.mean(), 1e-3 * diagonal) + _LEAST_VARIANCE)
