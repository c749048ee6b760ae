"""Each rollout's pool of all actions, in order and with its gains, for people to look at."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from casi.credit.cost import Workload
from casi.credit.plans import BlockPlan
from casi.credit.pools import rank_pools
from casi.credit.subsets import Floats, Indexes, all_actions
from casi.credit.table import Table, tabulate
from casi.results import RankedPool
from casi_server.batches import Batch, GroupErrors, expected_work
from casi_server.evaluators.base import NoGainsError, ServedEvaluator
from casi_server.evaluators.builtin import top_k_values
from casi_server.offload import Offload


async def ranked_pools(
    evaluator: ServedEvaluator, batch: Batch, plans: list[BlockPlan], offload: Offload
) -> tuple[Batch, list[RankedPool]]:
    """`plans` are under `pr_filter`."""
    gains: list[Floats] | None = None
    try:
        if evaluator.uses_top_k:
            gains = await top_k_values(batch, plans, offload)
        else:
            batch, gains = await evaluator.evaluate(batch, plans)
    except GroupErrors as failed:
        if set(map(type, failed.errors.values())) != {NoGainsError}:
            raise
        batch = replace(batch, calls=failed.calls)
    work = sum(expected_work(request, batch.rules) for request in batch.requests)
    return batch, await offload.run("pools", work, lambda: _listed(batch, plans, gains))


def _listed(batch: Batch, plans: list[BlockPlan], gains: list[Floats] | None) -> list[RankedPool]:
    leading = {
        position: by_column[row, columns]
        for plan, by_column in zip(plans, gains or (), strict=False)
        for row, position, columns in _in_order(plan.table)
    }
    pools, workload = {}, Workload(batch.rules)
    # The plans' tables lack the candidates past the evaluator's depth, which gain nothing.
    for table in tabulate(batch.snapshots, batch.rules.options.fusion, None):
        workload.add_table(table)
        for row, position, columns in _in_order(table):
            listed = batch.snapshots[position].decoded_keys()
            keys = [listed[entry] for entry in table.entries[row, columns].tolist()]
            known = leading.get(position)
            padded = None if known is None else np.pad(known, (0, len(keys) - len(known)))
            pools[position] = RankedPool(keys, padded)
    return [pools[position] for position in range(len(pools))]


def _in_order(table: Table) -> Iterator[tuple[int, int, Indexes]]:
    """Each rollout's row, its position in the batch, and its pool as columns of the table."""
    (pools,) = rank_pools(table, all_actions(table.actions))
    columns, present = pools.columns[:, 0], pools.present[:, 0]
    for row, position in enumerate(table.positions.tolist()):
        yield row, position, columns[row, present[row]]
