"""Which passages to offer next: Ascp, and the baselines that it is measured against.

A passage is its index in the question's list, which the retriever ranked best first.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from casi.context import usage
from casi.context.facets import Facets


class Scheduler(Protocol):
    """Serves one question. Only `observe` changes its state, so that rounds can be replayed."""

    def choose(self, k: int) -> list[int]:
        """The next round's k distinct passages. There are at least k."""

    def observe(self, offered: Sequence[int], shares: NDArray[np.float64]) -> None:
        """Takes in a round: what was offered, and each passage's share of the answer."""


class Ascp:
    """Greedily maximises the coverage of facets, discounted by what answers have used so far.

    F(C) = sum over z of pi(z) beta^n(z) [1 - product over d in C of (1 - beta_doc^u(d) W[d, z])]
           + lambda sum over d in C of r(d) / (k (1 + u(d)))

    d is a passage and z a facet. The paper leaves the terms open. r, W and pi are in `Facets`; u(d)
    counts the rounds that used d, and n(z) sums share * W[d, z]. Both follow use and not exposure,
    so an ignored passage can be offered again.

    `facet_decay`, `passage_decay` and `relevance_weight` are the paper's beta, beta_doc and lambda.
    """

    def __init__(
        self,
        facets: Facets,
        *,
        facet_decay: float = 0.3,
        passage_decay: float = 0.3,
        relevance_weight: float = 0.25,
    ) -> None:
        self._facets = facets
        self._facet_decay = facet_decay
        self._passage_decay = passage_decay
        self._relevance_weight = relevance_weight
        self.passage_use = np.zeros(len(facets.relevance))  # u(d)
        self.facet_use = np.zeros(len(facets.importance))  # n(z)

    def choose(self, k: int) -> list[int]:
        facets = self._facets
        uncovered = facets.importance * self._facet_decay**self.facet_use
        coverage = facets.coverage * (self._passage_decay**self.passage_use)[:, None]
        relevance = self._relevance_weight * facets.relevance / (k * (1 + self.passage_use))
        chosen: list[int] = []
        for _ in range(k):
            gains = coverage @ uncovered + relevance
            gains[chosen] = -np.inf
            chosen.append(int(gains.argmax()))
            uncovered = uncovered * (1 - coverage[chosen[-1]])
        return chosen

    def observe(self, offered: Sequence[int], shares: NDArray[np.float64]) -> None:
        self.passage_use[list(offered)] += usage.used(shares)
        self.facet_use += shares @ self._facets.coverage[list(offered)]


class TopK:
    """Offers the retriever's best k in every round."""

    def choose(self, k: int) -> list[int]:
        return list(range(k))

    def observe(self, offered: Sequence[int], shares: NDArray[np.float64]) -> None:
        pass


class Rotation:
    """Offers the next k of the ranking, and starts over at its end."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._next = 0

    def choose(self, k: int) -> list[int]:
        return [(self._next + i) % self._count for i in range(k)]

    def observe(self, offered: Sequence[int], shares: NDArray[np.float64]) -> None:
        self._next += len(offered)


class Mmr:
    """Maximal marginal relevance, against all that was offered in this round or an earlier one."""

    def __init__(self, facets: Facets, *, relevance_weight: float = 0.5) -> None:
        self._embeddings = facets.embeddings
        self._relevance = relevance_weight * facets.relevance
        self._redundancy_weight = 1 - relevance_weight
        self._redundancy = np.zeros(len(facets.relevance))

    def choose(self, k: int) -> list[int]:
        redundancy = self._redundancy
        chosen: list[int] = []
        for _ in range(k):
            gains = self._relevance - self._redundancy_weight * redundancy
            gains[chosen] = -np.inf
            chosen.append(int(gains.argmax()))
            redundancy = np.maximum(redundancy, self._embeddings @ self._embeddings[chosen[-1]])
        return chosen

    def observe(self, offered: Sequence[int], shares: NDArray[np.float64]) -> None:
        similarity = self._embeddings @ self._embeddings[list(offered)].T
        self._redundancy = np.maximum(self._redundancy, similarity.max(axis=1))


SchedulerFactory = Callable[[int, Callable[[], Facets]], Scheduler]
"""Takes the number of passages, and a function for their facets, which cost a model's time."""

SCHEDULERS: dict[str, SchedulerFactory] = {
    "ascp": lambda count, facets: Ascp(facets()),
    "top-k": lambda count, facets: TopK(),
    "rotation": lambda count, facets: Rotation(count),
    "mmr": lambda count, facets: Mmr(facets()),
}
