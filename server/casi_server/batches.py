"""Groups that are computed together, and the plans for their rollouts."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from casi import limits
from casi.errors import InvalidInputError
from casi_server.credit.plans import Plan, check_pools, plan_table
from casi_server.credit.rules import Rules
from casi_server.credit.subsets import Floats, Indexes
from casi_server.credit.table import Table, tabulate
from casi_server.credit.work import subsets_needed, work
from casi_server.evaluators.questions import Identity
from casi_server.requests.reader import Request, Rollout


@dataclass(frozen=True)
class Batch:
    """Requests that agree on everything but their groups."""

    requests: list[Request]

    @property
    def run(self) -> str:
        return self.requests[0].run

    @property
    def mode(self) -> int:
        return self.requests[0].mode

    @property
    def rules(self) -> Rules:
        return self.requests[0].rules

    @property
    def identity(self) -> Identity:
        return self.requests[0].identity

    @property
    def size(self) -> int:
        return sum(request.size for request in self.requests)

    @functools.cached_property
    def work(self) -> int:
        return sum(request.work for request in self.requests)

    @functools.cached_property
    def rollouts(self) -> list[Rollout]:
        """Those of all its groups. A table's `positions` index this list."""
        return [rollout for request in self.requests for rollout in request.rollouts]

    @functools.cached_property
    def groups(self) -> Indexes:
        """Each rollout's request."""
        sizes = [len(request.rollouts) for request in self.requests]
        return np.arange(len(sizes)).repeat(sizes)

    @functools.cached_property
    def base_advantages(self) -> Floats:
        return np.array([rollout.advantage for rollout in self.rollouts])

    def split(self) -> list[Batch]:
        return [Batch([request]) for request in self.requests]


def gather(requests: Iterable[Request], most_work: int) -> Iterator[Batch]:
    """Puts like requests together, up to `most_work`. A larger one is a batch of its own."""
    alike: dict[tuple[str, int, Rules], list[Request]] = {}
    for request in requests:
        alike.setdefault((request.run, request.mode, request.rules), []).append(request)
    for waiting in alike.values():
        taken: list[Request] = []
        taken_work = 0
        for request in waiting:
            if taken and taken_work + request.work > most_work:
                yield Batch(taken)
                taken, taken_work = [], 0
            taken.append(request)
            taken_work += request.work
        yield Batch(taken)


def plan_batch(batch: Batch) -> list[Plan]:
    """Checks every candidate and the limits on work, and decides which subsets to value."""
    rules = batch.rules
    snapshots = [rollout.snapshot for rollout in batch.rollouts]
    tables = list(_within_limits(tabulate(snapshots, rules.options.fusion, rules.depth), rules))
    fingerprints = [rollout.fingerprint for rollout in batch.rollouts]
    plans = list(itertools.chain.from_iterable(plan_table(t, fingerprints, rules) for t in tables))
    if not rules.built_in:
        for plan in plans:
            check_pools(plan, rules)
    return plans


def table_work(table: Table, rules: Rules) -> int:
    return len(table.widths) * work(table.actions, 0, int(table.widths.mean()), rules)


def pool_entries(table: Table, rules: Rules) -> int:
    """The most candidates, over all its pools, that a user's evaluator could be given."""
    subsets = subsets_needed(table.actions, rules) if rules.options.backend == "pr_rerun" else 1
    return subsets * int(table.widths.clip(max=rules.depth or table.widths.max()).sum())


def _within_limits(tables: Iterable[Table], rules: Rules) -> Iterator[Table]:
    """The sums are over the batch, but one that passes a limit is tried again group by group."""
    cells = units = entries = 0
    for table in tables:
        cells += table.scores.size
        units += table_work(table, rules)
        entries += 0 if rules.built_in else pool_entries(table, rules)
        for what, amount, limit in (
            ("actions times candidates", cells, limits.MAX_TABLE_CELLS),
            ("subsets times candidates", units, limits.MAX_WORK),
            ("candidates in pools for the evaluator", entries, limits.MAX_POOL_ENTRIES),
        ):
            if amount > limit:
                raise InvalidInputError(
                    f"the group is too much work: its {what} pass the limit of {limit:,}; send "
                    "fewer rollouts, actions or candidates, or use the backend pr_filter"
                )
        yield table
