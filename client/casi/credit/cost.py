"""How much a rollout takes, known before it is done. A unit of work is a nanosecond or two."""

from __future__ import annotations

import functools

from casi import limits
from casi.credit.methods import METHODS, Cost
from casi.credit.rules import Rules
from casi.credit.subsets import Turn
from casi.credit.table import Table
from casi.credit.validation import check_work


@functools.lru_cache(maxsize=4096)
def rollout_cost(turns: tuple[Turn, ...], rules: Rules) -> Cost:
    """The method's costs, summed over a rollout's turns."""
    by_turn = [METHODS[rules.options.method].cost(turn.size, rules) for turn in turns]
    cost = Cost(*map(sum, zip(*by_turn, strict=True)))
    if rules.options.return_subset_values:
        every = 2 ** turns[-1].stop - 1
        return Cost(every, every, cost.planning)
    return cost


def candidates_that_count(actions: int, candidates: int, rules: Rules) -> int:
    """At most this many can be kept in some pool, ties aside."""
    if rules.depth is None or rules.options.fusion == "rrf":
        return candidates
    return min(candidates, actions * rules.depth)


def work(turns: tuple[Turn, ...], entries: int, candidates: int, rules: Rules) -> int:
    """For a rollout that lists `entries` candidates, of which `candidates` can count."""
    cost = rollout_cost(turns, rules)
    return 32 * entries + cost.computed * (candidates + 64) + cost.planning


class Workload:
    """Adds up rollouts, and refuses them once they pass a limit."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._cells = self._work = self._pool_entries = 0

    def add(self, turns: tuple[Turn, ...], candidates: int, rollouts: int = 1) -> None:
        """`candidates` is how many can count in each of the rollouts."""
        rules = self._rules
        self._cells += rollouts * turns[-1].stop * candidates
        self._work += rollouts * work(turns, 0, candidates, rules)
        if not rules.built_in:
            pools = 1 if rules.backend.needs_gains else rollout_cost(turns, rules).subsets
            self._pool_entries += rollouts * pools * min(candidates, rules.depth or candidates)
        check_work("actions times candidates", self._cells, limits.MAX_TABLE_CELLS)
        check_work("subsets times candidates", self._work, limits.MAX_WORK)
        check_work(
            "candidates in pools for the evaluator", self._pool_entries, limits.MAX_POOL_ENTRIES
        )

    def add_table(self, table: Table) -> None:
        self.add(table.turns, int(table.widths.sum()) // len(table.widths), len(table.widths))
