"""A Gaussian process that predicts the values of subsets from the ones that were valued."""

from __future__ import annotations

import numpy as np

from casi.credit.estimation.features import Candidates, Features
from casi.credit.estimation.kernels import KERNELS, Linear, variance
from casi.credit.estimation.players import Counts
from casi.credit.subsets import Floats, Indexes

_MAX_FITTED = 256  # subsets from which the kernels' weights are learnt
_ROUNDS = 8
_LEAST_FREEDOM = 0.02  # a kernel that explains fewer degrees of freedom is dropped
_LEVEL_VARIANCE = 1.0  # of the constant that all values share
_JITTER = 1e-6  # any less, and rounding makes machines differ by more than about 1e-8
_ROWS_AT_ONCE = 512
_FIRST_NOISE = 0.1  # against 1 for each kernel


class Surrogate:
    """Its covariance is the mixture of `KERNELS` and noise that makes the values likeliest.

    `partners` gives the row of each subset's complement, or its own row if that was not valued.
    """

    def __init__(
        self, candidates: Candidates, counts: Counts, partners: Indexes, values: Floats
    ) -> None:
        self._valued, self._partners = Features(candidates, counts), partners
        mirror = np.eye(len(values))[partners] * (partners != np.arange(len(values)))
        # Only v(S) - v(all - S) bears on credit, so it has a noise apart from that of the sum.
        noises = [np.eye(len(values)) + mirror, np.eye(len(values)) - mirror]
        parts = np.array([*(kernel(self._valued, self._valued) for kernel in KERNELS), *noises])
        self._level = values.mean()
        values = values - self._level
        weights = _likeliest_weights(parts[:, :_MAX_FITTED, :_MAX_FITTED], values[:_MAX_FITTED])
        self._terms = [term for term in zip(weights, KERNELS, strict=False) if term[0]]
        self._precision = _precision(parts, weights)
        self._coefficients = self._precision @ values

    def predict(self, counts: Counts, weights: Floats) -> tuple[Floats, Floats]:
        """Return the subsets' predicted values, and the variance of `weights @ predictions`."""
        valued = {k: k.features(self._valued).T for _, k in self._terms if isinstance(k, Linear)}
        predictions = np.full(len(counts), self._level + _LEVEL_VARIANCE * self._coefficients.sum())
        reach = _LEVEL_VARIANCE * np.outer(weights.sum(axis=1), np.ones(len(self._partners)))
        for start in range(0, len(counts), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            subsets = Features(self._valued.candidates, counts[rows])
            for weight, kernel in self._terms:
                # The product of a linear kernel's factors is large, so it is never formed.
                if isinstance(kernel, Linear):
                    factors = [kernel.features(subsets), valued[kernel]]
                else:
                    factors = [kernel(subsets, self._valued)]
                predictions[rows] += weight * np.linalg.multi_dot([*factors, self._coefficients])
                reach += weight * np.linalg.multi_dot([weights[:, rows], *factors])
        return predictions, self._jackknife(reach @ self._precision)

    def _jackknife(self, leverage: Floats) -> Floats:
        """Sum the squared changes in the estimates when each pair in turn is left out.

        Unlike the posterior variance, this does not assume that the kernels fit the game.
        """
        own, other = np.arange(len(self._partners)), self._partners
        diagonal = np.diag(self._precision)
        cross = self._precision[own, other] * (own != other)
        misses = (diagonal[other] * self._coefficients - cross * self._coefficients[other]) / (
            diagonal * diagonal[other] - cross**2
        )
        moves = leverage * misses
        variance: Floats = (moves * (moves + moves[:, other] * (own != other))).sum(axis=1)
        return np.maximum(variance, 0)


def _precision(parts: Floats, weights: Floats) -> Floats:
    covariance = np.tensordot(weights, parts, axes=1) + _LEVEL_VARIANCE
    return np.asarray(np.linalg.inv(covariance + _JITTER * np.eye(len(covariance))), np.float64)


def _likeliest_weights(parts: Floats, values: Floats) -> Floats:
    """Climb the marginal likelihood by MacKay's fixed point, with the overall scale left free."""
    parts = np.ascontiguousarray(parts)
    spreads = np.array([variance(part) for part in parts])
    shares = np.ones(len(parts))
    shares[-2:] = _FIRST_NOISE
    shares /= shares.sum()
    for _ in range(_ROUNDS):
        precision = _precision(parts, shares / spreads)
        coefficients = precision @ values
        # The floors are for constant values, and for a kernel that is the same for all subsets.
        explained = np.maximum(parts @ coefficients @ coefficients, _JITTER**2)
        expected = np.maximum(parts.reshape(len(parts), -1) @ precision.ravel(), _JITTER)
        freedom = shares / spreads * expected
        shares *= explained / expected
        shares /= shares.sum()
    shares[:-2] *= freedom[:-2] >= _LEAST_FREEDOM
    weights: Floats = shares / spreads
    return weights
