"""From the probe's raw scores to which passages an answer used."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike, NDArray

HEAVY_MASS = 0.6  # the paper's gamma
HEAVY_COUNT = 3  # the paper's m_max


def shares(raw: ArrayLike) -> NDArray[np.float64]:
    """Clips negative scores and divides by the sum. If nothing helped, all shares are 0."""
    clipped: NDArray[np.float64] = np.maximum(np.asarray(raw, dtype=np.float64), 0.0)
    return clipped / (clipped.sum() or 1.0)


def used(shares: NDArray[np.float64]) -> NDArray[np.bool_]:
    """The paper's threshold, for a context of k passages: a share above 0.555 * k^-0.633."""
    threshold: float = 0.555 * max(len(shares), 1) ** -0.633
    return shares > threshold


def heavily_used(use: NDArray[np.float64]) -> list[int]:
    """The set O: the fewest passages that hold `HEAVY_MASS` of the use, at most `HEAVY_COUNT`."""
    order = np.argsort(-use, kind="stable")
    held_before = np.cumsum(use[order]) - use[order]
    return [int(i) for i in order[held_before < HEAVY_MASS * use.sum()][:HEAVY_COUNT]]
