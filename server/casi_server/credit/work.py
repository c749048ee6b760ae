"""How much a rollout takes, known before it is done. A unit of work is a nanosecond or two."""

from __future__ import annotations

import math

from casi import limits
from casi.errors import InvalidInputError
from casi_server.credit.rules import Rules
from casi_server.credit.table import Table

_ESTIMATE = 2**23
_PERMUTATION = 2**18


def is_designed(actions: int, rules: Rules) -> bool:
    """Whether the subsets to value are chosen from each rollout's pools, as for an estimate."""
    options = rules.options
    if options.method == "shapley" and options.backend == "pr_rerun":
        return not _lists_every_subset(actions, rules)
    return options.method == "permutation" and actions > 0


def subsets_needed(actions: int, rules: Rules) -> int:
    """The non-empty subsets whose values the method is defined by, or at most samples."""
    options = rules.options
    every = (1 << actions) - 1
    if options.return_subset_values:
        return every
    if options.method == "shapley":
        return every if _lists_every_subset(actions, rules) else options.max_evaluations
    if options.method == "permutation":
        most = options.max_evaluations if options.backend == "pr_rerun" else every
        return min(options.permutations * actions, every, most)
    return min(1 if options.method == "broadcast" else actions + 1, every)


def candidates_that_count(actions: int, candidates: int, rules: Rules) -> int:
    """At most this many can be kept in some pool, ties aside."""
    if rules.depth is None or rules.options.fusion == "rrf":
        return candidates
    return min(candidates, actions * rules.depth)


def work(actions: int, entries: int, candidates: int, rules: Rules) -> int:
    """For a rollout that lists `entries` candidates, of which `candidates` can count."""
    options = rules.options
    subsets, designing = subsets_needed(actions, rules), 0
    if options.method == "permutation":
        designing = _PERMUTATION + 64 * options.permutations * actions
    elif is_designed(actions, rules):
        designing = _ESTIMATE
    elif options.backend == "pr_filter" and not options.return_subset_values:
        subsets = actions  # Shapley's closed form, or a subset for each action
    return 32 * entries + subsets * (candidates + 64) + designing


def _lists_every_subset(actions: int, rules: Rules) -> bool:
    if rules.built_in:
        return actions <= limits.MAX_EXACT_ACTIONS
    return (1 << actions) - 1 <= rules.options.max_evaluations


class Workload:
    """Adds up rollouts, and refuses them once they pass a limit."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._cells = self.work = self.pool_entries = 0

    def add(self, actions: int, candidates: int, rollouts: int = 1) -> None:
        """`candidates` is how many can count in each of the rollouts."""
        rules = self._rules
        self._cells += rollouts * actions * candidates
        self.work += rollouts * work(actions, 0, candidates, rules)
        if not rules.built_in:
            pools = subsets_needed(actions, rules) if rules.options.backend == "pr_rerun" else 1
            self.pool_entries += rollouts * pools * min(candidates, rules.depth or candidates)
        for what, amount, limit in (
            ("actions times candidates", self._cells, limits.MAX_TABLE_CELLS),
            ("subsets times candidates", self.work, limits.MAX_WORK),
            ("candidates in pools for the evaluator", self.pool_entries, limits.MAX_POOL_ENTRIES),
        ):
            if amount > limit:
                raise InvalidInputError(
                    f"the group is too much work: its {what} pass the limit of {limit:,}; send "
                    "fewer rollouts, actions or candidates, or use the backend pr_filter"
                )

    def add_table(self, table: Table) -> None:
        self.add(table.actions, math.ceil(table.widths.mean()), len(table.widths))
