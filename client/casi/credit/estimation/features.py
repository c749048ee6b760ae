"""What can be said of a subset without valuing it: its actions, its pool and their values."""

from __future__ import annotations

import math
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from casi.credit.estimation.players import Counts, Players
from casi.credit.estimation.sample_plan import Overlap
from casi.credit.subsets import Floats, Indexes, masks_of

Whole = NDArray[np.float32]
"""Whole numbers with a sum below 2**24, so that products are fast and the same on every machine."""

# Past these, the least prominent are left out. That costs accuracy, and bounds the time.
_MAX_OWNER_SETS = 512
_MAX_RANKED = 256
RANKED_DEPTH = 30
DCG = 1 / np.log2(np.arange(RANKED_DEPTH) + 2)
_TOP_KS = np.array([3, 5, 10, 20])
_SIZE_KNOTS = 7
# Neither is a round number, or round values would fall on the edge between two steps.
_VALUE_STEP = math.exp(-2)
_WEIGHT_TOTAL = math.pi * 1e6

_SKILLS = np.array([0, 1.5, 3, 6])
_CUTOFFS = np.array([1, 3, 10])
_RACE_STEPS = 16


class Candidates:
    """A rollout's candidates, merged where the same players found them."""

    def __init__(self, overlap: Overlap, players: Players) -> None:
        self.levels = players.levels.astype(float)
        self.repeats_count = overlap.repeats_count
        found = overlap.found[players.actions]
        is_found = found.any(axis=0)
        found, scores = found[:, is_found], overlap.scores[players.actions][:, is_found]
        largest = np.abs(overlap.values[is_found]).max()
        self._values = overlap.values[is_found] / largest if largest else np.ones(found.shape[1])
        _, first, self._owners = np.unique(
            masks_of(found.T), return_index=True, return_inverse=True
        )
        prominence = np.bincount(self._owners, np.where(self._values, 2, 1) * found.sum(axis=0))
        self._kept = np.argsort(-prominence, kind="stable")[:_MAX_OWNER_SETS]
        self.owner_sets: Whole = found[:, first[self._kept]].astype(np.float32)
        self.owned = self._by_owner_set(np.ones(len(self._values)))
        leading = _leading(found, scores, self.repeats_count)
        self.scores = _whole_scores(found[:, leading], scores[:, leading], self.repeats_count)
        self.leading_values = self._values[leading]
        self._weights: dict[tuple[float, int], Whole] = {}

    def weights(self, skill: float, power: int) -> Whole:
        """For each owner set, in proportion to its sum of exp(skill * value) * value ** power."""
        if (skill, power) not in self._weights:
            sums = self._by_owner_set(np.exp(skill * self._values) * self._values**power)
            weights = np.rint(sums / (sums.sum() or 1) * _WEIGHT_TOTAL)
            self._weights[skill, power] = weights.astype(np.float32)
        return self._weights[skill, power]

    @cached_property
    def grades(self) -> tuple[Floats, Whole]:
        """The values in a few steps: each step's mean, and each owner set's count of it."""
        steps = np.unique(np.rint(self._values / _VALUE_STEP), return_inverse=True)[1]
        counts = [self._by_owner_set(steps == step) for step in range(steps.max() + 1)]
        means = np.bincount(steps, self._values) / np.bincount(steps)
        return means, np.array(counts, np.float32).T

    def _by_owner_set(self, numbers: Floats) -> Floats:
        sums: Floats = np.bincount(self._owners, numbers)[self._kept].astype(float)
        return sums


def _leading(found: NDArray[np.bool_], scores: Floats, additive: bool) -> Indexes:
    """The candidates that may lead a pool."""
    best_place = np.full(found.shape[1], np.inf)
    for has, row in zip(found, scores, strict=True):
        ranked = np.flatnonzero(has)[np.argsort(-row[has], kind="stable")]
        best_place[ranked] = np.minimum(best_place[ranked], np.arange(len(ranked)))
    prominence = found.sum(axis=0) ** additive / (best_place + 1)
    return np.sort(np.argsort(-prominence, kind="stable")[:_MAX_RANKED])


def _whole_scores(found: NDArray[np.bool_], scores: Floats, additive: bool) -> Floats:
    """0 if not found. Whole numbers add up exactly, so ties fall the same way on every machine."""
    if additive:
        return np.where(found, np.ceil(scores / scores.max() * 2**36), 0)
    return np.where(found, np.searchsorted(np.unique(scores), scores) + 1.0, 0)


class Features:
    """Of some subsets, one row each, worked out when first needed."""

    def __init__(self, candidates: Candidates, counts: Counts) -> None:
        self.candidates = candidates
        self._counts = counts

    @cached_property
    def held(self) -> Whole:
        """1 for each owner set whose candidates are in the pool."""
        return (self._counts @ self.candidates.owner_sets > 0).astype(np.float32)

    @cached_property
    def pool(self) -> Floats:
        """Dot products count the candidates that two pools share."""
        return np.where(self.held, np.sqrt(self.candidates.owned), 0.0)

    @cached_property
    def signs(self) -> Floats:
        """Positive for a player that is in, negative for one that is out; at most 1 long."""
        levels = self.candidates.levels
        signs: Floats = (2.0 * self._counts - levels) / np.sqrt(levels @ levels)
        return signs

    @cached_property
    def size(self) -> Floats:
        """Bumps along the log-odds of a subset's size, a scale that is finest at both ends."""
        held, total = self._counts.sum(axis=1, dtype=float), self.candidates.levels.sum()
        odds = np.log((held + 0.5) / (total - held + 0.5)) / np.log(2 * total + 1)
        bumps = np.exp(-2 * (odds[:, None] - np.linspace(-1, 1, _SIZE_KNOTS)) ** 2)
        features: Floats = bumps / np.linalg.norm(bumps, axis=1, keepdims=True)
        return features

    @cached_property
    def exact_size(self) -> Floats:
        """1 at the subset's number of actions. Interchangeable actions need nothing else."""
        sizes = np.arange(self.candidates.levels.sum() + 1)
        return np.where(self._counts.sum(axis=1)[:, None] == sizes, 1.0, 0.0)

    @cached_property
    def reranked(self) -> Floats:
        """The value to expect at the top of the pool, for rerankers of several skills and cut-offs.

        A reranker is a race, in which a candidate finishes at the rate exp(skill * value). At each
        moment, those that finish are discounted by how many have finished already.
        """
        values, counts = self.candidates.grades
        rates = np.exp(values[:, None] * _SKILLS)
        first, last = 0.3 / (counts.sum() * rates.max(axis=0)), 5 / rates.min(axis=0)
        times = np.geomspace(first, last, _RACE_STEPS, axis=1)
        finished = 1 - np.exp(-rates[..., None] * times)
        finishing = np.diff(finished, prepend=0)
        in_pool = (self.held @ counts).astype(float)
        ahead = np.tensordot(in_pool, finished - finishing / 2, 1)
        gained = np.tensordot(in_pool * values, finishing, 1)
        cubes = ahead * ahead * ahead
        return np.hstack([(gained / (top + cubes / top**2)).sum(axis=2) for top in _CUTOFFS])

    def leaders(self, weights: Floats) -> Floats:
        """For each candidate, the weight of its place in the pool's own order."""
        leading = self._ranking[:, : len(weights)]
        columns, filled = leading % _MAX_RANKED, leading < 0
        features = np.zeros((len(columns), self.candidates.scores.shape[1]))
        np.put_along_axis(features, columns, filled * weights[: columns.shape[1]], axis=1)
        return features

    @cached_property
    def top_values(self) -> Floats:
        """The built-in evaluator's value of the pool, at usual cut-offs, with and without DCG."""
        ranking = self._ranking
        values = self.candidates.leading_values[ranking % _MAX_RANKED] * (ranking < 0)
        kept = (np.arange(ranking.shape[1])[:, None] < _TOP_KS) / np.sqrt(_TOP_KS)
        return np.hstack([values @ kept, values * DCG[: ranking.shape[1]] @ kept])

    @cached_property
    def _ranking(self) -> NDArray[np.int64]:
        """Each pool's first candidates, as column - score * _MAX_RANKED: negative if present."""
        scores = self.candidates.scores
        if self.candidates.repeats_count:
            fused = self._counts @ scores
        else:
            fused = np.zeros((len(self._counts), scores.shape[1]))
            for held, row in zip(self._counts.T > 0, scores, strict=True):
                fused[held] = np.maximum(fused[held], row)
        # Sorting numbers that carry their column is several times quicker than a stable argsort.
        tagged = np.arange(scores.shape[1]) - fused.astype(np.int64) * _MAX_RANKED
        return np.sort(tagged, axis=1)[:, :RANKED_DEPTH]
