"""Takes the median of several answers to one call, for a noisy evaluator or scorer."""

from __future__ import annotations

import numpy as np

from casi.credit.subsets import Floats, Indexes
from casi_server.store.cache import stacked


class Repeats:
    """Keeps a call's answers until there are `repeats` of them."""

    def __init__(self, repeats: int, *, of_scorer: bool) -> None:
        self._repeats = repeats
        self._median = _column_medians if of_scorer else _median_pool
        self._waiting: list[tuple[Indexes, Floats]] = []

    def add(self, answers: list[tuple[Indexes, Floats]]) -> tuple[Indexes, Floats]:
        """The calls that are now complete, with their medians."""
        parts = self._waiting + answers
        places = np.concatenate([places for places, _ in parts])
        numbers = stacked([numbers for _, numbers in parts])
        if self._repeats == 1:
            return places, numbers
        order = places.argsort(kind="stable")
        distinct, counts = np.unique(places, return_counts=True)
        complete = (counts == self._repeats).repeat(counts)
        self._waiting = [(places[order[~complete]], numbers[order[~complete]])]
        samples = numbers[order[complete]].reshape(-1, self._repeats, numbers.shape[1])
        return distinct[counts == self._repeats], self._median(samples)


def _column_medians(samples: Floats) -> Floats:
    medians: Floats = np.median(samples, axis=1)
    return medians


def _median_pool(samples: Floats) -> Floats:
    """The answer with the median total, gains and all, or the mean of the middle two."""
    repeats = samples.shape[1]
    middle = samples[:, :, 0].argsort(axis=1, kind="stable")[:, [(repeats - 1) // 2, repeats // 2]]
    medians: Floats = np.take_along_axis(samples, middle[:, :, None], axis=1).mean(axis=1)
    medians[medians[:, 1] < 1, 1:] = 0  # one of the two had no gains
    return medians
