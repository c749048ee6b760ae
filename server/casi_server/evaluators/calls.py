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
from casi_server.store.cache import Ids, Keys, Page, Tier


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
