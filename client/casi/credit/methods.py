"""The credit rules. Each is one object that knows its subsets, their cost and its credit.

A method is given one turn at a time, as a game of its own. Without turns, that is the rollout.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from casi import limits, options
from casi.credit.estimation.permutation import (
    Orders,
    draw_orders,
    draw_orders_within,
    meets_every_subset,
    most_pools,
)
from casi.credit.estimation.players import Players
from casi.credit.estimation.shapley import plan_shapley
from casi.credit.games import Game, RerunGame
from casi.credit.rules import Rules
from casi.credit.subsets import (
    Floats,
    Indexes,
    Masks,
    Turn,
    all_actions,
    every_subset,
    single_actions,
)
from casi.credit.turns import TurnTable

_ESTIMATE_WORK = 2**23
_ORDERS_WORK = 2**14
_POOL_NAMING_WORK = 2**18

_Drawn = tuple[Indexes, Orders]
"""Orders, and the table positions of the rollouts that they were drawn for."""


class Cost(NamedTuple):
    """What one turn of one rollout takes, at most."""

    subsets: int
    """The non-empty subsets that the method is defined by, or samples."""
    computed: int
    """Those whose values are worked out: fewer, where there is a closed form."""
    planning: int = 0
    """The work of choosing a sample and fitting it."""


@dataclass(frozen=True, eq=False)
class TurnPlan:
    """The subsets to value, fixed before any value is read, and how they become credit."""

    masks: Masks
    """Ascending. The last is all of the turn's actions."""
    credit: Callable[[Game, Indexes], tuple[Floats, Floats]] | None
    """(rollouts, actions) credits and standard errors, given the rollouts' table positions."""
    exact: bool = True


ALONE = TurnPlan(all_actions(1), None)
"""Under every rule, an action alone in its turn gets what the turn added."""


class Method(Protocol):
    @property
    def sums_to_value(self) -> bool:
        """Whether a rollout's credits sum to v(all)."""

    def cost(self, actions: int, rules: Rules) -> Cost: ...

    def plan(self, turn: TurnTable) -> list[TurnPlan]:
        """One for each rollout. Rollouts that value the same subsets share one object."""

    def credit(self, game: Game, actions: int) -> Floats:
        """(rollouts, actions) Exact, from a game that has every subset that the rule names."""


class Broadcast:
    """c_i = 0"""

    sums_to_value = False

    def cost(self, actions: int, rules: Rules) -> Cost:
        return Cost(min(actions, 1), 1)

    def plan(self, turn: TurnTable) -> list[TurnPlan]:
        return _exact(self, turn, all_actions(turn.turn.size))

    def credit(self, game: Game, actions: int) -> Floats:
        return np.zeros((len(game), actions))


class Singleton:
    """c_i = v({i})"""

    sums_to_value = False

    def cost(self, actions: int, rules: Rules) -> Cost:
        return Cost(min(actions + 1, 2**actions - 1), actions + 1)

    def plan(self, turn: TurnTable) -> list[TurnPlan]:
        everything, alone = all_actions(turn.turn.size), single_actions(turn.turn.size)
        return _exact(self, turn, np.union1d(alone, everything))

    def credit(self, game: Game, actions: int) -> Floats:
        return game.subset_values(single_actions(actions))


class LeaveOneOut:
    """c_i = v(all) - v(all - i)"""

    sums_to_value = False

    def cost(self, actions: int, rules: Rules) -> Cost:
        return Cost(min(actions + 1, 2**actions - 1), actions + 1)

    def plan(self, turn: TurnTable) -> list[TurnPlan]:
        everything = all_actions(turn.turn.size)
        others = everything ^ single_actions(turn.turn.size)
        return _exact(self, turn, np.append(others[::-1], everything))

    def credit(self, game: Game, actions: int) -> Floats:
        everything = all_actions(actions)
        others = everything ^ single_actions(actions)
        return game.subset_values(everything) - game.subset_values(others)


class Banzhaf:
    """c_i = the mean of v(S + i) - v(S) over every S without i"""

    sums_to_value = False

    @staticmethod
    def odds(actions: int, size: int) -> int:
        return 1 << (actions - 1)

    def cost(self, actions: int, rules: Rules) -> Cost:
        return _cost_of_every_subset(actions, rules)

    def plan(self, turn: TurnTable) -> list[TurnPlan]:
        if turn.turn.size > limits.MAX_EXACT_ACTIONS and not turn.rules.backend.needs_gains:
            raise turn.refusal(
                0,
                f"banzhaf values every subset, so its limit is {limits.MAX_EXACT_ACTIONS} actions, "
                f"not {turn.turn.size}; use the method shapley, which can be estimated",
            )
        return _over_every_subset(self, turn)

    def credit(self, game: Game, actions: int) -> Floats:
        return game.mean_marginals(actions, self.odds)


class Shapley:
    """c_i = the sum over S without i of (v(S + i) - v(S)) / (m * C(m - 1, |S|))

    It is estimated where there are too many subsets to list.
    """

    sums_to_value = True

    @staticmethod
    def odds(actions: int, size: int) -> int:
        return actions * math.comb(actions - 1, size)

    def cost(self, actions: int, rules: Rules) -> Cost:
        if self.is_exact(actions, rules):
            return _cost_of_every_subset(actions, rules)
        return Cost(rules.options.max_evaluations, rules.options.max_evaluations, _ESTIMATE_WORK)

    def plan(self, turn: TurnTable) -> list[TurnPlan]:
        if self.is_exact(turn.turn.size, turn.rules):
            return _over_every_subset(self, turn)
        return [self._estimate(turn, row) for row in range(len(turn))]

    def credit(self, game: Game, actions: int) -> Floats:
        return game.mean_marginals(actions, self.odds)

    @staticmethod
    def _estimate(turn: TurnTable, row: int) -> TurnPlan:
        max_pools = turn.rules.options.max_evaluations
        with turn.placing_errors(row):
            sample = plan_shapley(turn.overlap(row), max_pools=max_pools, rng=turn.generator(row))

        def credit(game: Game, positions: Indexes) -> tuple[Floats, Floats]:
            credits, errors = sample.credit(game.subset_values(sample.masks)[0])
            return credits[None], errors[None]

        return TurnPlan(np.sort(sample.masks), credit, sample.exact)

    @staticmethod
    def is_exact(actions: int, rules: Rules) -> bool:
        return rules.backend.needs_gains or 2**actions - 1 <= rules.max_listed_pools


class Permutation:
    """c_i = the mean of what i adds to the actions before it, over seeded random orders"""

    sums_to_value = True

    def cost(self, actions: int, rules: Rules) -> Cost:
        if actions <= 1:
            return Cost(actions, actions)
        prefixes = rules.options.permutations * actions
        most = min(prefixes, 2**actions - 1)
        subsets = min(most, self._max_pools(rules) or most)
        planning = _ORDERS_WORK if subsets == most else _POOL_NAMING_WORK
        return Cost(subsets, subsets, planning + 64 * prefixes)

    def plan(self, turn: TurnTable) -> list[TurnPlan]:
        actions, wanted = turn.turn.size, turn.rules.options.permutations
        # Listing the rare subset that the orders miss lets all the rollouts share one plan.
        fits = 2**actions - 1 <= (self._max_pools(turn.rules) or 2**limits.MAX_EXACT_ACTIONS)
        is_dense = fits and meets_every_subset(actions, wanted)
        alike: dict[tuple[bytes, bool], list[_Drawn]] = defaultdict(list)
        for rows, orders in self._orders(turn):
            positions = turn.table.positions[rows]
            for masks, sharing in (
                [(every_subset(actions), slice(None))] if is_dense else orders.subsets()
            ):
                alike[masks.tobytes(), orders.exact].append(
                    (positions[sharing], orders.take(sharing))
                )
        plans: dict[int, TurnPlan] = {}
        for (packed, exact), drawn in alike.items():
            masks = np.frombuffer(packed, np.uint64)
            plan = TurnPlan(masks, functools.partial(self._credit, drawn, masks, actions), exact)
            plans |= {position: plan for positions, _ in drawn for position in positions.tolist()}
        return [plans[position] for position in turn.table.positions.tolist()]

    def credit(self, game: Game, actions: int) -> Floats:
        """Over all orders, it is the Shapley value."""
        return Shapley().credit(game, actions)

    def _orders(self, turn: TurnTable) -> Iterator[tuple[list[int], Orders]]:
        """Only where the limit can bind is there a need to find out which subsets share a pool."""
        wanted, max_pools = turn.rules.options.permutations, self._max_pools(turn.rules)
        for rows in turn.alike_rows():
            players = Players(turn.overlap(rows[0]))
            if max_pools is None or most_pools(players, wanted) <= max_pools:
                yield rows, draw_orders(players, wanted, list(map(turn.generator, rows)))
                continue
            for row in rows:
                with turn.placing_errors(row):
                    orders = draw_orders_within(
                        turn.overlap(row), wanted, max_pools, turn.generator(row)
                    )
                yield [row], orders

    @staticmethod
    def _credit(
        drawn: list[_Drawn], masks: Masks, actions: int, game: Game, positions: Indexes
    ) -> tuple[Floats, Floats]:
        values = game.subset_values(masks)
        credits, errors = np.empty((2, len(positions), actions))
        for drawn_for, orders in drawn:
            rows = positions.searchsorted(drawn_for)
            wanted = np.flatnonzero(positions.take(rows, mode="clip") == drawn_for)
            if len(rows := rows[wanted]):
                credits[rows], errors[rows] = orders.take(wanted).credit(masks, values[rows])
        return credits, errors

    @staticmethod
    def _max_pools(rules: Rules) -> int | None:
        return None if rules.backend.needs_gains else rules.options.max_evaluations


METHODS: dict[options.Method, Method] = {
    "shapley": Shapley(),
    "permutation": Permutation(),
    "singleton": Singleton(),
    "loo": LeaveOneOut(),
    "banzhaf": Banzhaf(),
    "broadcast": Broadcast(),
}


def plan_turn(turn: TurnTable) -> list[TurnPlan]:
    """One for each rollout, by the method in force."""
    method = turn.rules.options.method if turn.turn.size else "broadcast"
    if turn.turn.size == 1 and method != "broadcast":
        return [ALONE] * len(turn)
    return METHODS[method].plan(turn)


def exact_credits(method: options.Method, values: Floats, turns: Sequence[Turn]) -> Floats:
    """(rollouts, actions) From every subset's value, as (rollouts, 2**actions) by mask."""
    game = RerunGame(every_subset(turns[-1].stop), values)
    return np.hstack([METHODS[method].credit(game.turn(turn), turn.size) for turn in turns])


def _exact(method: Method, turn: TurnTable, masks: Masks) -> list[TurnPlan]:
    def credit(game: Game, positions: Indexes) -> tuple[Floats, Floats]:
        credits = method.credit(game, turn.turn.size)
        return credits, np.zeros(credits.shape)

    return [TurnPlan(masks, credit)] * len(turn)


def _cost_of_every_subset(actions: int, rules: Rules) -> Cost:
    subsets = 2 ** min(actions, limits.MAX_EXACT_ACTIONS) - 1
    return Cost(subsets, actions if rules.backend.needs_gains else subsets)


def _over_every_subset(method: Method, turn: TurnTable) -> list[TurnPlan]:
    actions = turn.turn.size
    masks = all_actions(actions) if turn.rules.backend.needs_gains else every_subset(actions)
    return _exact(method, turn, masks)
