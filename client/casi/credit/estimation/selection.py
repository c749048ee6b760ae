"""Picks the subsets whose values are expected to say the most about the credits."""

from __future__ import annotations

import math

import numpy as np

from casi.credit.estimation.features import Candidates, Features
from casi.credit.estimation.kernels import PRIOR, variance
from casi.credit.estimation.quadrature import Quadrature
from casi.credit.subsets import Indexes

_NOISE = 0.02  # against the prior's weights


def most_telling(candidates: Candidates, quadrature: Quadrature, count: int) -> Indexes:
    """Up to `count` rows of the quadrature, best first, and starting with that of all actions.

    Each pick is the subset that most reduces the credits' variance under the prior, given those
    before it. That variance does not depend on the values that they turn out to have.
    """
    subsets, size = Features(candidates, quadrature.counts), len(quadrature.counts)
    covariances = 1 + _NOISE * np.eye(size)
    for kernel, weight in PRIOR.items():
        part = kernel(subsets, subsets)
        part *= weight / variance(part)
        covariances += part
    sizes = quadrature.counts.sum(axis=1)
    with_credits, variances = quadrature.weights @ covariances, covariances.diagonal().copy()
    # The slope breaks ties. Rounding would break them differently on another machine.
    eligible = np.where(sizes > 0, 1 - 1e-7 * np.arange(size), 0)
    picks = np.empty(min(count, int(np.count_nonzero(sizes))), np.intp)
    factor = np.empty((len(picks), size))  # of a Cholesky factorisation with pivoting
    for place in range(len(picks)):
        gains = (np.einsum("ij,ij->j", with_credits, with_credits) / variances + 1e-12) * eligible
        pick = picks[place] = gains.argmax() if place else sizes.argmax()
        deviation = math.sqrt(variances[pick])
        factor[place] = (covariances[pick] - factor[:place, pick] @ factor[:place]) / deviation
        with_credits -= np.outer(with_credits[:, pick] / deviation, factor[place])
        variances -= factor[place] ** 2
        variances[pick], eligible[pick] = np.inf, 0
    return picks
