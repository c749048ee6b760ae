"""Which subsets of a block of rollouts to value: fixed before any value is read."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from casi.credit.methods import TurnPlan, plan_turn
from casi.credit.rules import Rules
from casi.credit.snapshot import Snapshot
from casi.credit.subsets import Masks, Turn, every_subset, lift, masks_of
from casi.credit.table import Table
from casi.credit.turns import TurnTable


@dataclass(frozen=True)
class BlockPlan:
    table: Table
    rules: Rules
    masks: Masks
    """The subsets that the credit comes from, ascending. The last is all actions."""
    turns: tuple[TurnPlan, ...]
    """One for each of the table's turns."""

    @property
    def valued(self) -> Masks:
        """The subsets whose values are read: those, or all if the caller wants them."""
        wanted = self.rules.options.return_subset_values
        return every_subset(self.table.actions) if wanted else self.masks

    @property
    def pooled(self) -> Masks:
        """The subsets whose pools the evaluator is given."""
        return self.rules.backend.pooled(self.valued)

    def count_pools(self) -> list[int]:
        """For each rollout, its non-empty pools. An action that found nothing makes no new one."""
        table = self.table

        def count(finders: int) -> int:
            pools = set((self.pooled & np.uint64(finders)).tolist()) - {0}
            if table.start:  # earlier windows have the pools of its first action and of all
                pools -= {finders, finders & 1}
            return len(pools)

        by_rollout = masks_of(np.logical_or.reduce(table.found, axis=2)).tolist()
        counts = {finders: count(finders) for finders in set(by_rollout)}
        return [counts[finders] for finders in by_rollout]

    def take(self, rows: Sequence[int]) -> BlockPlan:
        return replace(self, table=self.table.take(rows))


def plan_table(table: Table, snapshots: Sequence[Snapshot], rules: Rules) -> Iterator[BlockPlan]:
    """One plan for the whole table, unless each rollout's subsets depend on its pools."""
    by_turn = [plan_turn(TurnTable(table, turn, snapshots, rules)) for turn in table.turns]
    alike: dict[tuple[TurnPlan, ...], list[int]] = defaultdict(list)
    for row, turns in enumerate(zip(*by_turn, strict=True)):
        alike[turns].append(row)
    for turns, rows in alike.items():
        part = table if len(alike) == 1 else table.take(rows)
        plan = BlockPlan(part, rules, _joined(table.turns, turns), turns)
        _check_pools(plan, snapshots)
        yield plan


def _joined(turns: Sequence[Turn], plans: Sequence[TurnPlan]) -> Masks:
    """A later turn's empty subset is the last subset of the turn before it."""
    if len(plans) == 1:
        return plans[0].masks
    masks = np.concatenate([plan.masks for plan in plans])
    starts = np.array([turn.start for turn in turns], np.uint64)
    starts = starts.repeat([len(plan.masks) for plan in plans])
    return lift(masks, starts).compress((masks != 0) | (starts == 0))


def _check_pools(plan: BlockPlan, snapshots: Sequence[Snapshot]) -> None:
    """Refuses a plan that lists more distinct pools than the rules allow for a turn."""
    table, rules, options = plan.table, plan.rules, plan.rules.options
    if len(plan.pooled) <= rules.max_listed_pools:
        return
    cause: str = options.method
    limit = rules.max_listed_pools
    listed = [(turn, each.masks) for turn, each in zip(table.turns, plan.turns, strict=True)]
    if options.return_subset_values:
        cause, limit = "return_subset_values", limit * len(table.turns)
        listed = [(Turn(0, table.actions), plan.valued)]
    for turn, masks in listed:
        if np.count_nonzero(masks) <= limit:
            continue
        turn_table = TurnTable(table, turn, snapshots, rules)
        for row in range(len(turn_table)):
            if (pools := len(set(turn_table.name_pools(row, masks)) - {b""})) > limit:
                raise turn_table.refusal(
                    row,
                    f"{cause} needs {pools:,} distinct pools, and max_evaluations is "
                    f"{options.max_evaluations:,}; raise it",
                )
