"""A piece's rollouts as arrays, so that each measure is a few array operations."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from casi.audit.games import marginals_by_size
from casi.audit.passes import EXACT_METHODS, RULES, Case
from casi.credit.advantages import Peers, centre, group_stds, project
from casi.credit.methods import exact_credits
from casi.credit.subsets import Floats, Indexes, Turn, numbered
from casi.groups import Action

EXAMPLES = 3
"""How many of a kind the report shows."""


class CaseRollout(NamedTuple):
    case: Case
    number: int
    actions: Sequence[Action]

    def label(self, position: int) -> str:
        return self.actions[position].key or f"action {position}"


@dataclass(frozen=True)
class SubsetValues:
    """Those of some rollouts, and what follows from them."""

    tables: list[tuple[Indexes, Floats]]
    """The rows that have one turn, and their subset values: a pair for each number of actions."""
    credits: dict[str, Floats]
    """By method."""
    marginals: dict[int, Floats]
    """By the size of the subset joined."""


class Rollouts:
    """Those that have an action, as rows. An array by action is NaN wherever there is no number.

    Credits and subset values are divided by `scale`, the largest number of each row's group, so
    that the unit of value matters to no tolerance and no square overflows.
    """

    def __init__(self, cases: list[Case]) -> None:
        self.rows = [
            CaseRollout(case, number, rollout.actions)
            for case in cases
            for number, rollout in enumerate(case.group.rollouts)
            if rollout.actions
        ]
        self.groups = np.array([row.case.number for row in self.rows])
        self.tolerance = np.array([row.case.results["shapley"].tolerance for row in self.rows])
        self.counts = np.array([len(row.actions) for row in self.rows])
        self.starts = self.counts.cumsum() - self.counts
        self.of_action = np.arange(len(self.rows)).repeat(self.counts)
        self.turns = np.array([action.turn or 0 for row in self.rows for action in row.actions])
        self.in_turns = np.repeat([row.case.has_turns for row in self.rows], self.counts)
        baselines = [row.case.results["shapley"].options.baseline for row in self.rows]
        baseline = np.repeat(np.array(baselines), self.counts)  # groups may differ in theirs
        by_turn = np.where(baseline == "auto", self.in_turns, baseline == "group")
        groups = self.groups[self.of_action]
        self.peers = Peers.of(groups, self.of_action, self.turns, by_turn, "auto")

        rules = [r for r in RULES if r in EXACT_METHODS or any(r in c.results for c in cases)]
        credits = {rule: self.by_action(self.column(rule, "credits")) for rule in rules}
        tables = self.column("shapley", "subset_values")
        values = np.repeat(self.column("shapley", "value"), self.counts)
        largest = np.nanmax(np.abs([values, *credits.values()]), axis=0)
        self.scale = self._largest_by_group(np.maximum.reduceat(largest, self.starts), tables)
        self.game = self._game(tables, self.scale)
        self.credits = {rule: each / self.scale[self.of_action] for rule, each in credits.items()}
        """By rule."""
        lone = np.repeat([row.case.widest_turn == 1 for row in self.rows], self.counts)
        for method in EXACT_METHODS:  # where the server was not asked
            known = np.where(lone, self.credits["shapley"], self.game.credits[method])
            self.credits[method] = np.where(np.isnan(credits[method]), known, self.credits[method])

        self.other_games: dict[str, SubsetValues] = {}
        """By rule: those of the other backend, and of the user's reference in a unit of its own."""
        for rule in {"pr_filter", "pr_rerun"}.intersection(rules):
            self.other_games[rule] = self._game(self.column(rule, "subset_values"), self.scale)
        if any(case.reference for case in cases):
            tables = [row.case.reference.get(row.number) for row in self.rows]
            reference = self._game(tables, self._largest_by_group(0 * self.scale, tables))
            self.other_games["reference"] = reference
            self.credits["reference"] = reference.credits["shapley"]

    def column(self, rule: str, field: str) -> list[Any]:
        """A field of each row's result under a rule, or None where it has no result."""
        results = ((row.case.results.get(rule), row.number) for row in self.rows)
        return [each and getattr(each.rollouts[number], field) for each, number in results]

    def by_action(self, lists: Sequence[Any]) -> Floats:
        """From each row's numbers, or None."""
        array, given = self._blank(), [each for each in lists if each is not None]
        is_given = np.repeat([each is not None for each in lists], self.counts)
        array[is_given] = np.concatenate([[], *given])
        return array

    def sums(self, by_action: NDArray[Any]) -> Floats:
        return np.add.reduceat(by_action, self.starts, dtype=float)

    def direction(self, credits: Floats) -> Floats:
        """Credits less their peers' mean, with each row at length 1; 0 if it is only rounding."""
        centred = Peers(numbered(self.peers.numbers, np.isnan(credits))).apply(centre, credits)
        length = np.sqrt(self.sums(centred**2))
        return centred / np.where(length > self.tolerance, length, np.inf)[self.of_action]

    def cosine(self, first: Floats, second: Floats) -> Floats:
        """Between two directions, for each row; NaN where either is 0."""
        is_defined = self.sums(first**2) * self.sums(second**2) > 0
        return np.where(is_defined, self.sums(first * second).clip(-1, 1), np.nan)

    def moved(self, rule: str) -> NDArray[np.bool_]:
        """By row, whether the rule shifts it. The server shifts nothing by a weak estimate."""
        results = [row.case.results.get(rule) for row in self.rows]
        is_noise = np.array([each is not None and each.group_std == 0 for each in results])
        return np.where(is_noise, False, self.sums(self.direction(self.credits[rule]) ** 2) > 0)

    def offsets(self, rule: str, kappa: float) -> Floats:
        """z, as the server would give it with this bound."""
        centred = self.peers.apply(centre, self.credits[rule])
        _, firsts, groups = np.unique(self.groups, return_index=True, return_inverse=True)
        of_group = groups[self.of_action]
        stds = group_stds(centred, of_group, np.ones(len(firsts)), self.tolerance[firsts])
        scaled = centred / np.where(self.moved(rule), stds[groups], np.inf)[self.of_action]
        return self.peers.apply(lambda u: project(u, kappa), scaled)

    def _largest_by_group(self, by_row: Floats, tables: list[Floats | None]) -> Floats:
        largest = np.maximum(by_row, [0 if each is None else abs(each).max() for each in tables])
        _, firsts, counts = np.unique(self.groups, return_index=True, return_counts=True)
        largest = np.maximum.reduceat(largest, firsts).repeat(counts)
        return np.where(largest > 0, largest, 1.0)

    def _game(self, tables: list[Floats | None], scale: Floats) -> SubsetValues:
        game = SubsetValues([], defaultdict(self._blank), defaultdict(self._blank))
        alike: dict[tuple[Turn, ...], dict[int, Floats]] = defaultdict(dict)
        for index, (row, table) in enumerate(zip(self.rows, tables, strict=True)):
            if table is not None:
                alike[row.case.turns[row.number]][index] = table
        for turns, by_row in alike.items():
            rows = np.array(list(by_row))
            stacked = np.array(list(by_row.values())) / scale[rows, None]
            actions = self.starts[rows, None] + np.arange(turns[-1].stop)
            for method in EXACT_METHODS:
                game.credits[method][actions] = exact_credits(method, stacked, turns)
            if len(turns) == 1:
                game.tables.append((rows, stacked))
                for size, marginals in enumerate(marginals_by_size(stacked).swapaxes(0, 1)):
                    game.marginals[size][actions] = marginals
        return game

    def _blank(self) -> Floats:
        return np.full(len(self.of_action), np.nan)


def highest(scores: Floats, groups: Indexes) -> list[int]:
    """Where the few highest positive scores are, with no two from one group."""
    order = np.argsort(-scores, kind="stable")[: np.count_nonzero(scores > 0)]
    firsts = np.sort(np.unique(groups[order], return_index=True)[1])
    return list(map(int, order[firsts[:EXAMPLES]]))
