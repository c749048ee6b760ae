"""What a question's passages are about, from their embeddings."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

_ITERATIONS = 20


@dataclass(frozen=True, eq=False)
class Facets:
    """The fixed terms of the scheduler's objective, and the embeddings that they came from."""

    embeddings: NDArray[np.float64]
    """A unit vector for each passage."""
    relevance: NDArray[np.float64]
    """r(d), from 0 to 1."""
    coverage: NDArray[np.float64]
    """W[d, z], from 0 to 1."""
    importance: NDArray[np.float64]
    """pi(z), which sums to 1 unless the passages are all alike."""

    @classmethod
    def from_embeddings(cls, question: ArrayLike, passages: ArrayLike) -> Facets:
        """Clusters one or more passages into about the square root of their number of facets."""
        embeddings = _unit(passages)
        relevance = _spread(embeddings @ _unit(question))
        # Passages found for one question share its topic. What is left tells them apart.
        distinct = _unit(embeddings - embeddings.mean(axis=0))
        centres = _cluster(distinct, math.ceil(math.sqrt(len(distinct))), int(relevance.argmax()))
        closeness = np.clip(distinct @ centres.T, 0.0, 1.0)
        # A mean and not a sum, so that a rare reading of the question is not outvoted.
        importance = relevance @ closeness / np.maximum(closeness.sum(axis=0), 1e-9)
        # Closeness alone would favour a stray passage, which is the very centre of its own facet.
        coverage = closeness * relevance[:, None] ** 2
        return cls(embeddings, relevance, coverage, importance / (importance.sum() or 1.0))


def _unit(vectors: ArrayLike) -> NDArray[np.float64]:
    """Scales to length 1. A vector that is only rounding becomes 0."""
    array = np.asarray(vectors, dtype=np.float64)
    lengths = np.linalg.norm(array, axis=-1, keepdims=True)
    return array / np.where(lengths > 1e-6, lengths, np.inf)


def _spread(cosines: NDArray[np.float64]) -> NDArray[np.float64]:
    """Stretches the cosines over [0, 1], since each embedding model has its own range."""
    span = float(np.ptp(cosines))
    return (cosines - float(cosines.min())) / span if span > 1e-6 else np.ones_like(cosines)


def _cluster(points: NDArray[np.float64], count: int, first: int) -> NDArray[np.float64]:
    """The centres of spherical k-means. It starts farthest-first, and so needs no seed."""
    starts = [first]
    nearest = points @ points[first]
    while len(starts) < count:
        starts.append(int(nearest.argmin()))
        nearest = np.maximum(nearest, points @ points[starts[-1]])
    centres = points[starts]
    for _ in range(_ITERATIONS):
        members = np.eye(count)[(points @ centres.T).argmax(axis=1)]
        centres = _unit(members.T @ points)
    return centres
