"""Groups that are computed together, and the plans for their rollouts."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from casi.v1 import credit_pb2 as pb
from casi_server.credit.cost import Workload
from casi_server.credit.plans import Plan, plan_table
from casi_server.credit.rules import Rules
from casi_server.credit.snapshot import Snapshot
from casi_server.credit.subsets import Floats, Indexes
from casi_server.credit.table import tabulate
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
    def snapshots(self) -> list[Snapshot]:
        return [rollout.snapshot for rollout in self.rollouts]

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
            # Together, groups share the price of their common snapshots; a plan is for one alone.
            if taken and (taken_work + request.work > most_work or request.mode == pb.MODE_PLAN):
                yield Batch(taken)
                taken, taken_work = [], 0
            taken.append(request)
            taken_work += request.work
        yield Batch(taken)


def plan_batch(batch: Batch) -> list[Plan]:
    """Checks every candidate and the limits on work, and decides which subsets to value."""
    rules = batch.rules
    snapshots = batch.snapshots
    workload, tables = Workload(rules), []
    for table in tabulate(snapshots, rules.options.fusion, rules.depth):
        workload.add_table(table)
        tables.append(table)
    return [plan for table in tables for plan in plan_table(table, snapshots, rules)]


def workload_of(plans: list[Plan]) -> Workload:
    workload = Workload(plans[0].rules)
    for plan in plans:
        workload.add_table(plan.table)
    return workload
