"""Which subsets to value, and how their values become credit: fixed before any value is read."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from casi import limits
from casi.errors import InvalidInputError
from casi.options import Method
from casi_server.credit.estimation import Design, Outline, design_permutation, design_shapley
from casi_server.credit.games import Game
from casi_server.credit.pools import rank_pools
from casi_server.credit.rules import Rules
from casi_server.credit.snapshot import digest
from casi_server.credit.subsets import Floats, Masks, all_actions, every_subset, single_actions
from casi_server.credit.table import Table
from casi_server.credit.work import lists_every_subset

Credits = tuple[Floats, Floats | None]
"""(rollouts, actions) credits, and their standard errors unless they are exact."""


@dataclass(frozen=True)
class Plan:
    table: Table
    masks: Masks
    """The subsets that the credit comes from, ascending. The last is all actions."""
    credit: Callable[[Game], Credits]
    returns_every_subset: bool

    @property
    def valued(self) -> Masks:
        """The subsets that `pr_rerun` values."""
        return every_subset(self.table.actions) if self.returns_every_subset else self.masks

    def take(self, rows: Sequence[int]) -> Plan:
        return replace(self, table=self.table.take(rows))


def singleton(game: Game, actions: int) -> Floats:
    """c_i = v({i})"""
    return game.subset_values(single_actions(actions))


def loo(game: Game, actions: int) -> Floats:
    """c_i = v(all) - v(all - i)"""
    everything = all_actions(actions)
    return game.subset_values(everything) - game.subset_values(everything ^ single_actions(actions))


def broadcast(game: Game, actions: int) -> Floats:
    """c_i = 0"""
    return np.zeros((len(game.subset_values(all_actions(actions))), actions))


def shapley(game: Game, actions: int) -> Floats:
    return game.shapley_values()


_EXACT = {"shapley": shapley, "singleton": singleton, "loo": loo, "broadcast": broadcast}


def plan_table(table: Table, fingerprints: Sequence[bytes], rules: Rules) -> Iterator[Plan]:
    """One plan for the whole table, or one for each rollout if its subsets depend on its pools."""
    options, actions = rules.options, table.actions
    method = options.method if actions else "broadcast"
    reruns = options.backend == "pr_rerun"
    if method == "permutation" or (
        method == "shapley" and reruns and not lists_every_subset(actions, rules)
    ):
        for row, position in enumerate(table.positions):
            yield _designed(table.take([row]), fingerprints[position], rules)
    else:
        masks = _masks("broadcast" if method == "shapley" and not reruns else method, actions)
        rule = _EXACT[method]
        yield Plan(
            table, masks, lambda game: (rule(game, actions), None), options.return_subset_values
        )


def check_pools(plan: Plan, rules: Rules) -> None:
    """Refuses a plan that would give a user's evaluator more than `max_evaluations` pools."""
    options, masks = rules.options, plan.valued
    if options.backend == "pr_filter" or np.count_nonzero(masks) <= options.max_evaluations:
        return
    for row, position in enumerate(plan.table.positions):
        pools = len(set(_identify(plan.table.take([row]), rules, masks)) - {b""})
        if pools > options.max_evaluations:
            cause = "return_subset_values" if plan.returns_every_subset else options.method
            raise InvalidInputError(
                f"rollout {position}: {cause} needs {pools:,} distinct pools, and max_evaluations "
                f"is {options.max_evaluations:,}; raise it"
            )


@functools.lru_cache(maxsize=4 * limits.MAX_ACTIONS)
def _masks(method: Method, actions: int) -> Masks:
    everything = all_actions(actions)
    if method == "shapley":
        return every_subset(actions)
    if method == "singleton":
        return np.union1d(single_actions(actions), everything)
    if method == "loo":
        return np.union1d(everything ^ single_actions(actions), everything)
    return everything


def _designed(table: Table, fingerprint: bytes, rules: Rules) -> Plan:
    options = rules.options
    scores = table.scores[0] + 0.0
    first_like: dict[bytes, int] = {}
    outline = Outline(
        found=table.found[0],
        scores=scores,
        twins=np.array([first_like.setdefault(row.tobytes(), i) for i, row in enumerate(scores)]),
        repeats_count=table.fusion == "rrf",
        identify=functools.partial(_identify, table, rules),
    )
    # With the seed alone, all rollouts would share their orders, and so their errors.
    rng = np.random.default_rng([options.seed % 2**64, *fingerprint])
    if options.method == "shapley":
        design = design_shapley(outline, max_pools=options.max_evaluations, rng=rng)
    else:
        max_pools = options.max_evaluations if options.backend == "pr_rerun" else None
        design = design_permutation(
            outline, permutations=options.permutations, max_pools=max_pools, rng=rng
        )
    credit = functools.partial(_credit_by_design, design)
    return Plan(table, np.sort(design.masks), credit, options.return_subset_values)


def _credit_by_design(design: Design, game: Game) -> Credits:
    credits, errors = design.credit(game.subset_values(design.masks)[0])
    return credits[None], None if design.exact else errors[None]


def _identify(table: Table, rules: Rules, masks: Masks) -> list[bytes]:
    """Names the pools of a table of one rollout. The built-in evaluator reads no scores."""
    names = []
    for pools in rank_pools(table, masks):
        seen = pools.columns[0] if rules.built_in else pools.ranked[0]
        for row, size in zip(seen, pools.present[0].sum(axis=1).tolist(), strict=True):
            names.append(digest(row[:size].tobytes()) if size else b"")
    return names
