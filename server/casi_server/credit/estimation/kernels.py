"""The ways in which two subsets can be alike, and so have like values."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from casi_server.credit.estimation.players import Counts, Players
from casi_server.credit.estimation.sample_plan import Overlap
from casi_server.credit.subsets import Floats

# Past these, the least prominent are left out. That costs accuracy, and bounds the time.
_MAX_OWNER_SETS = 512
_MAX_RANKED = 256
_RANKED_DEPTH = 30
_SIZE_KNOTS = 7


class Features:
    """What the kernels use of an overlap, cut down to a bounded size."""

    def __init__(self, overlap: Overlap, players: Players) -> None:
        self.levels = players.levels.astype(float)
        self.repeats_count = overlap.repeats_count
        found, scores = overlap.found[players.actions], overlap.scores[players.actions]
        self.owner_sets, self.owned = _owner_sets(found)
        self.scores = _leading_scores(found, scores, overlap.repeats_count)


def _owner_sets(found: NDArray[np.bool_]) -> tuple[NDArray[np.float32], Floats]:
    """Merge the candidates that the same players found, and count them."""
    names = (np.uint64(1) << np.arange(len(found), dtype=np.uint64)) @ found
    _, first, owned = np.unique(names, return_index=True, return_counts=True)
    kept = np.argsort(-owned * found[:, first].sum(axis=0), kind="stable")[:_MAX_OWNER_SETS]
    return found[:, first[kept]].astype(np.float32), owned[kept].astype(float)


def _leading_scores(found: NDArray[np.bool_], scores: Floats, additive: bool) -> Floats:
    """Return the scores of the candidates that may lead a pool, as whole numbers, 0 if not found.

    Whole numbers add up exactly, so that ties fall the same way on every machine.
    """
    best_place = np.full(found.shape[1], np.inf)
    for has, row in zip(found, scores, strict=True):
        ranked = np.flatnonzero(has)[np.argsort(-row[has], kind="stable")]
        best_place[ranked] = np.minimum(best_place[ranked], np.arange(len(ranked)))
    prominence = found.sum(axis=0) ** additive / (best_place + 1)
    kept = np.sort(np.argsort(-prominence, kind="stable")[:_MAX_RANKED])
    found, scores = found[:, kept], scores[:, kept]
    if additive:
        return np.where(found, np.ceil(scores / scores.max() * 2**36), 0)
    return np.where(found, np.searchsorted(np.unique(scores), scores) + 1.0, 0)


class Subsets:
    """Features of some subsets, one row each, worked out when first needed."""

    def __init__(self, features_of: Features, counts: Counts) -> None:
        self._features_of = features_of
        self._counts = counts

    @cached_property
    def pool(self) -> Floats:
        """Dot products count the candidates that two pools share."""
        held = self._counts @ self._features_of.owner_sets > 0
        return np.where(held, np.sqrt(self._features_of.owned), 0.0)

    @cached_property
    def signs(self) -> Floats:
        """Positive for a player that is in, negative for one that is out; at most 1 long."""
        levels = self._features_of.levels
        signs: Floats = (2.0 * self._counts - levels) / np.sqrt(levels @ levels)
        return signs

    @cached_property
    def size(self) -> Floats:
        """Bumps along the log-odds of a subset's size, a scale that is finest at both ends."""
        held, total = self._counts.sum(axis=1, dtype=float), self._features_of.levels.sum()
        odds = np.log((held + 0.5) / (total - held + 0.5)) / np.log(2 * total + 1)
        bumps = np.exp(-2 * (odds[:, None] - np.linspace(-1, 1, _SIZE_KNOTS)) ** 2)
        features: Floats = bumps / np.linalg.norm(bumps, axis=1, keepdims=True)
        return features

    def leaders(self, weights: Floats) -> Floats:
        """For each candidate, the weight of its place in the pool's own order."""
        leading = self._ranking[:, : len(weights)]
        columns, filled = leading % _MAX_RANKED, leading < 0
        features = np.zeros((len(columns), self._features_of.scores.shape[1]))
        np.put_along_axis(features, columns, filled * weights[: columns.shape[1]], axis=1)
        return features

    @cached_property
    def _ranking(self) -> NDArray[np.int64]:
        """Each pool's first candidates, as column - score * _MAX_RANKED: negative if present."""
        scores = self._features_of.scores
        if self._features_of.repeats_count:
            fused = self._counts @ scores
        else:
            fused = np.zeros((len(self._counts), scores.shape[1]))
            for held, row in zip(self._counts.T > 0, scores, strict=True):
                fused[held] = np.maximum(fused[held], row)
        # Sorting numbers that carry their column is several times quicker than a stable argsort.
        tagged = np.arange(scores.shape[1]) - fused.astype(np.int64) * _MAX_RANKED
        return np.sort(tagged, axis=1)[:, :_RANKED_DEPTH]


@dataclass(frozen=True)
class Kernel:
    """The dot product of two subsets' features, or a function of their features."""

    features: Callable[[Subsets], Floats]
    compare: Callable[[Floats, Floats], Floats] | None = None

    def between(self, rows: Floats, columns: Floats) -> Floats:
        return self.compare(rows, columns) if self.compare else rows @ columns.T


def _jaccard(rows: Floats, columns: Floats) -> Floats:
    shared = rows @ columns.T
    either = (rows * rows).sum(axis=1)[:, None] + ((columns * columns).sum(axis=1) + 1e-12)
    either -= shared
    shared /= either
    return shared


def _square(rows: Floats, columns: Floats) -> Floats:
    return np.square(rows @ columns.T)


def _cube(rows: Floats, columns: Floats) -> Floats:
    dot = rows @ columns.T
    return dot * dot * dot


_DCG = 1 / np.log2(np.arange(10) + 2)

KERNELS = (
    # Under a ranking that we cannot see, the Jaccard index is the chance that two pools have the
    # same best candidate.
    Kernel(lambda subsets: subsets.pool, _jaccard),
    # Each candidate adds its own gain, as in recall.
    Kernel(lambda subsets: subsets.pool),
    # The evaluator follows the pool's own order, or reads only the start of it.
    Kernel(lambda subsets: subsets.leaders(_DCG)),
    Kernel(lambda subsets: subsets.leaders(np.ones(len(_DCG)))),
    Kernel(lambda subsets: subsets.leaders(np.ones(_RANKED_DEPTH))),
    # The candidates are beside the point: actions count alone, in twos, in threes, or by number.
    Kernel(lambda subsets: subsets.signs),
    Kernel(lambda subsets: subsets.signs, _square),
    Kernel(lambda subsets: subsets.signs, _cube),
    Kernel(lambda subsets: subsets.size),
)
