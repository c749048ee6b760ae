"""A Gaussian process that predicts the values of subsets from the ones that were valued."""

from __future__ import annotations

import numpy as np

from casi_server.credit.estimation.design import Floats, Outline
from casi_server.credit.estimation.players import Counts, Players


class Surrogate:
    def __init__(self, outline: Outline, players: Players, valued: Counts, values: Floats) -> None:
        self._found = outline.found[players.actions].astype(np.float32)[:, :2048]
        self._valued = valued
        self.inverse = np.linalg.inv(self.kernel(valued) + 1e-3 * np.eye(len(valued)))
        self.coefficients = self.inverse @ values

    def kernel(self, counts: Counts) -> Floats:
        a, b = (((c @ self._found) > 0).astype(np.float32) for c in (counts, self._valued))
        shared = (a @ b.T).astype(float)
        jaccard = shared / np.maximum(a.sum(1)[:, None] + b.sum(1) - shared, 1)
        kernel: Floats = 1 + jaccard + 0.01 * counts.astype(float) @ self._valued.T
        return kernel
