"""Which subsets to value, and how their values become credit: fixed before any value is read."""

from __future__ import annotations

import functools
from collections import defaultdict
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
from casi_server.credit.snapshot import Snapshot, digest
from casi_server.credit.subsets import Floats, Masks, all_actions, every_subset, single_actions
from casi_server.credit.table import Table
from casi_server.credit.work import is_designed

Credits = tuple[Floats, Floats | None]
"""(rollouts, actions) credits, and their standard errors unless they are exact."""


@dataclass(frozen=True)
class Plan:
    table: Table
    rules: Rules
    masks: Masks
    """The subsets that the credit comes from, ascending. The last is all actions."""
    credit: Callable[[Game], Credits]

    @property
    def valued(self) -> Masks:
        """The subsets whose values are read: those, or all if the caller wants them."""
        wanted = self.rules.options.return_subset_values
        return every_subset(self.table.actions) if wanted else self.masks

    @property
    def pooled(self) -> Masks:
        """The subsets whose pools the evaluator is given."""
        return self.valued if self.rules.options.backend == "pr_rerun" else self.masks[-1:]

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


def plan_table(table: Table, snapshots: Sequence[Snapshot], rules: Rules) -> Iterator[Plan]:
    """One plan for the whole table, unless each rollout's subsets depend on its pools."""
    if is_designed(table.actions, rules):
        yield from map(_checked, _designed(table, snapshots, rules))
        return
    actions = table.actions
    method = rules.options.method if actions else "broadcast"
    closed_form = method == "shapley" and rules.options.backend == "pr_filter"
    masks, rule = _masks("broadcast" if closed_form else method, actions), _EXACT[method]
    yield _checked(Plan(table, rules, masks, lambda game: (rule(game, actions), None)))


def _checked(plan: Plan) -> Plan:
    """Refuses a plan that would give a user's evaluator more than `max_evaluations` pools."""
    options, masks = plan.rules.options, plan.pooled
    if plan.rules.built_in or np.count_nonzero(masks) <= options.max_evaluations:
        return plan
    for row, position in enumerate(plan.table.positions):
        pools = len(set(_identify(plan.table.take([row]), plan.rules, masks)) - {b""})
        if pools > options.max_evaluations:
            cause = "return_subset_values" if options.return_subset_values else options.method
            raise InvalidInputError(
                f"rollout {position}: {cause} needs {pools:,} distinct pools, and max_evaluations "
                f"is {options.max_evaluations:,}; raise it"
            )
    return plan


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


def _designed(table: Table, snapshots: Sequence[Snapshot], rules: Rules) -> Iterator[Plan]:
    """Rollouts whose designs value the same subsets share a plan."""
    alike: dict[tuple[bytes, bool], dict[int, Design]] = defaultdict(dict)
    for row, position in enumerate(table.positions.tolist()):
        design = _design(table.take(slice(row, row + 1)), snapshots[position], rules)
        alike[np.sort(design.masks).tobytes(), design.exact][row] = design
    for (packed, _), designs in alike.items():
        masks = np.frombuffer(packed, np.uint64)
        credit = functools.partial(_credit_by_designs, list(designs.values()), masks)
        yield Plan(table.take(list(designs)), rules, masks, credit)


def _design(table: Table, snapshot: Snapshot, rules: Rules) -> Design:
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
    # With the seed alone, all rollouts would share their orders, and so their errors. The values
    # stay out of it, so that their unit does not matter.
    rng = np.random.default_rng([options.seed % 2**64, *digest(snapshot.packed_keys)])
    try:
        if options.method == "shapley":
            return design_shapley(outline, max_pools=options.max_evaluations, rng=rng)
        max_pools = options.max_evaluations if options.backend == "pr_rerun" else None
        return design_permutation(
            outline, permutations=options.permutations, max_pools=max_pools, rng=rng
        )
    except InvalidInputError as error:
        raise InvalidInputError(f"rollout {snapshot.index}: {error}") from None


def _credit_by_designs(designs: list[Design], masks: Masks, game: Game) -> Credits:
    by_rollout = [
        design.credit(values.take(masks.searchsorted(design.masks)))
        for design, values in zip(designs, game.subset_values(masks), strict=True)
    ]
    credits, errors = map(np.array, zip(*by_rollout, strict=True))
    return credits, None if designs[0].exact else errors


def _identify(table: Table, rules: Rules, masks: Masks) -> list[bytes]:
    """Names the pools of a table of one rollout. The built-in evaluator reads no scores."""
    names = []
    for pools in rank_pools(table, masks):
        seen = pools.columns[0] if rules.built_in else pools.ranked[0]
        for row, size in zip(seen, pools.present[0].sum(axis=1).tolist(), strict=True):
            names.append(digest(row[:size].tobytes()) if size else b"")
    return names
