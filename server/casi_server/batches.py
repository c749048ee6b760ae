"""Groups that are computed together, checked against their evaluator, and planned."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from casi import limits
from casi.credit.cost import Workload, candidates_that_count, work
from casi.credit.plans import BlockPlan, plan_table
from casi.credit.rules import Rules
from casi.credit.snapshot import Snapshot, digest
from casi.credit.subsets import Floats, Indexes
from casi.credit.table import Table, tabulate
from casi.errors import BudgetError, InvalidInputError
from casi.plugins.runners.base import EvaluatorInfo
from casi_server.requests import Mode, Request, check_range


@dataclass(frozen=True)
class QueryContext:
    """The query and context that an evaluator or scorer sees with a rollout.

    A group's rollouts share one, so that a long context is copied and hashed once.
    """

    query: str
    context: dict[str, str]
    digest: bytes
    """The same for equal prompts, whether their context came from the group or the rollout."""
    _query_digest: bytes
    _entry_digests: dict[str, bytes]

    @classmethod
    def of(cls, query: str) -> QueryContext:
        query_digest = digest(query.encode())
        return cls(query, {}, query_digest, query_digest, {})

    def overlaid(self, context: Mapping[str, str]) -> QueryContext:
        if not context:
            return self
        given = dict(context)
        entries = self._entry_digests | {
            name: digest(name.encode()) + digest(text.encode()) for name, text in given.items()
        }
        whole = digest(b"".join([self._query_digest, *sorted(entries.values())]))
        return QueryContext(self.query, self.context | given, whole, self._query_digest, entries)


@dataclass(frozen=True)
class Batch:
    """Requests that agree on their run, mode and options, with their rollouts end to end."""

    requests: Sequence[Request]
    evaluator: str
    info: EvaluatorInfo
    rules: Rules
    # One for each rollout. A table's `positions` index these.
    groups: Indexes
    snapshots: list[Snapshot]
    """Without the columns that a scorer provides, until it has."""
    fingerprints: list[bytes]
    advantages: Floats
    prompts: list[QueryContext]
    calls: Indexes
    """By group, the evaluator calls made so far. If the mode `gives_calls`, those that would be."""

    @classmethod
    def of(
        cls,
        requests: Sequence[Request],
        evaluator: str,
        info: EvaluatorInfo,
        rules: Rules,
        calls: Indexes,
    ) -> Batch:
        """Refuses groups that lack a column which these rules need, or ask for too much."""
        snapshots = [each for request in requests for each in request.snapshots]
        _check_columns(snapshots, info, rules)
        if rules.options.return_subset_values:
            _check_returned_subsets(snapshots)
        if "rank_score" in info.provides:
            snapshots = [replace(each, scores=None, unscored=()) for each in snapshots]
        if "value" in info.provides:
            snapshots = [replace(each, values=None, value_epsilon=0.0) for each in snapshots]
        prompts = [prompt for request in requests for prompt in _prompts(request, info)]
        return cls(
            requests,
            evaluator,
            info,
            rules,
            np.arange(len(requests)).repeat([len(request.snapshots) for request in requests]),
            snapshots,
            [each for request in requests for each in request.fingerprints],
            np.array([each for request in requests for each in request.advantages]),
            prompts,
            calls,
        )

    @property
    def run(self) -> str:
        return self.requests[0].run

    @property
    def mode(self) -> Mode:
        return self.requests[0].mode

    def check_may_call(self, calls: int) -> None:
        """Pools are shown from the cache, unless the evaluator's answers are never kept."""
        if calls and (
            self.mode is Mode.CACHED or (self.mode is Mode.POOLS and self.info.cacheable)
        ):
            remedy = "assign it first, or give the server a larger cache"
            raise BudgetError(
                f"the group may use only cached values, and the cache lacks {calls:,}: "
                + (remedy if self.info.cacheable else f"give {self.evaluator} a `version`"),
                calls_needed=calls,
            )


class GroupErrors(Exception):
    """Some of a batch's groups failed, by their places. What the others got is cached."""

    def __init__(self, errors: Mapping[int, Exception], calls: Indexes) -> None:
        self.errors, self.calls = errors, calls

    @classmethod
    def of_all(cls, error: Exception, calls: Indexes) -> GroupErrors:
        """The batch failed as a whole. If it has several groups, none is known to be at fault."""
        return cls({0: error} if len(calls) == 1 else {}, calls)


def plan_snapshots(snapshots: Sequence[Snapshot], rules: Rules) -> list[BlockPlan]:
    """Checks every candidate and the limits on work, and decides which subsets to value."""
    workload, tables = Workload(rules), []
    for table in tabulate(snapshots, rules.options.fusion, rules.depth):
        workload.add_table(table)
        tables.append(table)
    return [plan for table in tables for plan in plan_table(table, snapshots, rules)]


def expected_work(request: Request, rules: Rules) -> int:
    """A guess, until there are tables."""
    snapshots = request.snapshots
    listed = sum([sum(snapshot.counts) for snapshot in snapshots]) // len(snapshots)
    return sum(
        count * work(turns, listed, candidates_that_count(turns[-1].stop, listed, rules), rules)
        for turns, count in Counter(map(Snapshot.split_turns, snapshots)).items()
    )


def work_of(tables: Iterable[Table], rules: Rules) -> int:
    return sum(len(t.widths) * work(t.turns, 0, t.values.shape[1], rules) for t in tables)


def _prompts(request: Request, info: EvaluatorInfo) -> list[QueryContext]:
    prompt = QueryContext.of(request.query if info.uses_query else "")
    if not info.uses_context:
        return [prompt] * len(request.snapshots)
    return list(map(prompt.overlaid(request.context).overlaid, request.contexts))


def _check_columns(snapshots: Sequence[Snapshot], info: EvaluatorInfo, rules: Rules) -> None:
    needs_values = rules.built_in and "value" not in info.provides
    needs_scores = rules.options.fusion != "rrf" and "rank_score" not in info.provides
    for snapshot in snapshots:
        if needs_values and snapshot.values is None and snapshot.packed_keys:
            raise InvalidInputError(
                f"{snapshot.action_place(int(np.flatnonzero(snapshot.counts)[0]))}: the built-in "
                "evaluator needs a value for every candidate"
            )
        if needs_scores and snapshot.unscored:
            raise InvalidInputError(
                f"{snapshot.action_place(snapshot.unscored[0])}: every candidate needs a "
                'rank_score, unless fusion is "rrf", which can go by list order'
            )


def _check_returned_subsets(snapshots: Sequence[Snapshot]) -> None:
    actions = [len(snapshot.counts) for snapshot in snapshots]
    check_range("with return_subset_values, the actions", max(actions), 0, limits.MAX_EXACT_ACTIONS)
    returned = sum(1 << count for count in actions)
    check_range("a group's returned subset values", returned, 0, limits.MAX_RETURNED_SUBSETS)
