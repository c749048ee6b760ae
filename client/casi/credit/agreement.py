"""How well what each turn added predicts the reward, among a group's rollouts."""

from __future__ import annotations

import numpy as np

from casi.credit.subsets import Floats, Indexes

_ADVANTAGE_TOLERANCE = 1e-6  # trainers keep advantages in float32
_FEWEST_ROLLOUTS = 3


def agreement(
    added: Floats, earlier: Floats, advantages: Floats, sets: Indexes, tolerances: Floats
) -> Floats:
    """The partial correlation of x = v(E + turn) - v(E) and the advantage y, given e = v(E).

    Each entry is one rollout's turn, and `sets` numbers the turns that are compared. x and e are in
    units of their group's largest number, of which the share `tolerances`, by set, is rounding.
    It is NaN where nothing else is left of x or y.
    """

    def mean(terms: Floats) -> Floats:
        means: Floats = np.bincount(sets, terms, len(sizes)) / np.maximum(sizes, 1)
        return means

    def unexplained(numbers: Floats) -> Floats:
        centred = numbers - mean(numbers)[sets]
        return centred - e * (mean(centred * e) / e_variance)[sets]

    sizes = np.bincount(sets, minlength=len(tolerances))
    e = earlier - mean(earlier)[sets]
    e_variance = mean(e * e)
    e_variance[e_variance <= tolerances**2] = np.inf  # rounding explains nothing
    largest = np.full(len(sizes), np.finfo(float).tiny)
    np.maximum.at(largest, sets, np.abs(advantages))
    x, y = unexplained(added), unexplained(advantages / largest[sets])
    x_std, y_std = np.sqrt(mean(x * x)), np.sqrt(mean(y * y))
    is_defined = (sizes >= _FEWEST_ROLLOUTS) & (x_std > tolerances) & (y_std > _ADVANTAGE_TOLERANCE)
    cosines: Floats = mean(x * y) / np.where(is_defined, x_std * y_std, np.nan)
    return cosines.clip(-1, 1)
