"""The calls that a batch of groups needs, and one group's way through the evaluator."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from casi.credit.snapshot import digest
from casi.credit.subsets import Floats, Indexes, runs
from casi.plugins.calls import Calls
from casi_server.batches import Batch
from casi_server.evaluators.candidates import BatchCandidates
from casi_server.store.cache import Ids, Keys, Page, Tier, stacked


class CallSet(ABC):
    """A batch's distinct pools, or candidates to score, in the order of their groups.

    A call is a place in these arrays, and takes up memory only when it is built.
    """

    candidates: BatchCandidates
    work: int
    """Of building one."""
    keep: int | None
    """How many of an answer's numbers are read, if not all."""

    def __init__(self, batch: Batch, ids: Ids, rollouts: Indexes, sizes: Indexes) -> None:
        """Each call has a rollout of the first group that needs it, and a number of candidates."""
        self.batch, self.sizes = batch, sizes
        self.groups = batch.groups.take(rollouts)
        """The group that pays for each call, and fails with it."""
        self._headings = self.candidates.headings[0].take(rollouts)
        info = batch.info
        tier: Tier = "candidate" if info.provides else "pool"
        queries = [request.query if info.uses_query else "" for request in batch.requests]
        homes = {query: home for home, query in enumerate(dict.fromkeys(queries))}
        ttl = info.ttl or math.inf
        pages = [Page(tier, digest(info.digest + q.encode()), not q, ttl) for q in homes]
        self.keys = Keys(ids, pages, np.take([homes[query] for query in queries], self.groups))

    def build(self, places: Indexes) -> list[Calls]:
        """Rollouts share a table as long as they have the same context and the same columns."""
        return list(map(self._build_alike, runs(places, self._headings.take(places))))

    @abstractmethod
    def _build_alike(self, places: Indexes) -> Calls:
        """For calls of one group, with one heading."""


class Progress(NamedTuple):
    """What has become of some of one group's calls."""

    group: int
    made: int = 0
    """How many were sent or, if negative, turned away."""
    places: Indexes = np.empty(0, np.intp)
    """Those that are over: answered with `numbers`, or dropped."""
    numbers: Floats | None = None
    error: Exception | None = None


@dataclass(eq=False)
class Errand:
    """One group's calls, which wait in `queued`. Each is reported as over exactly once."""

    calls: CallSet
    group: int
    queued: Indexes
    report: Callable[[Progress], None]
    pay_again: Callable[[int], Awaitable[None]]
    is_dropped: bool = False
    is_resting: bool = False
    """Whether the evaluator has told this group, and no other, to wait."""
    failures: Counter[int] = field(default_factory=Counter)

    @property
    def stream(self) -> object:
        return self.calls.batch.requests[0].stream

    @property
    def is_waiting(self) -> bool:
        return len(self.queued) > 0 and not self.is_resting

    def requeue(self, places: Indexes) -> None:
        self.queued = np.concatenate([places, self.queued])
        if self.is_dropped:
            self.drop()

    def count_failure(self, places: Indexes) -> int:
        """The most times that one of these calls has now failed."""
        self.failures.update(failed := set(places.tolist()))
        return max(map(self.failures.__getitem__, failed))

    def drop(self, places: Indexes | None = None, error: Exception | None = None) -> None:
        """Ends these calls and all that are queued. Those on their way still bring answers."""
        over = self.queued if places is None else np.concatenate([places, self.queued])
        self.is_dropped, self.queued = True, self.queued[:0]
        self.report(Progress(self.group, places=over, error=error))


class Repeats:
    """Gathers answers. A noisy evaluator or scorer gives `repeats` to each call, for a median."""

    def __init__(self, repeats: int, *, of_scorer: bool) -> None:
        self._repeats = repeats
        self._median = _column_medians if of_scorer else _median_pool
        self._waiting: list[tuple[Indexes, Floats]] = []

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def add(self, places: Indexes, numbers: Floats) -> None:
        if len(places):
            self._waiting.append((places, numbers))

    def take(self) -> tuple[Indexes, Floats]:
        """The calls that are now complete, with their medians."""
        parts, self._waiting = self._waiting, []
        places = np.concatenate([places for places, _ in parts])
        numbers = stacked([numbers for _, numbers in parts])
        if self._repeats == 1:
            return places, numbers
        order = places.argsort(kind="stable")
        distinct, counts = np.unique(places, return_counts=True)
        complete = (counts == self._repeats).repeat(counts)
        self.add(places[order[~complete]], numbers[order[~complete]])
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
