"""A piece's rollouts as arrays, so that each measure is a few array operations."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from casi.audit.games import Floats, Indexes, credits_by_method, marginals_by_size
from casi.audit.passes import EXACT_METHODS, RULES, Case, Pass
from casi.groups import Action
from casi.results import RolloutResult


@dataclass(frozen=True, slots=True)
class Row:
    """One rollout of a case."""

    case: Case
    index: int

    @property
    def actions(self) -> Sequence[Action]:
        return self.case.group.rollouts[self.index].actions

    def label(self, position: int) -> str:
        return self.actions[position].key or f"action {position}"

    def result(self, name: Pass) -> RolloutResult | None:
        result = self.case.results.get(name)
        return result.rollouts[self.index] if result else None


@dataclass(frozen=True)
class Game:
    """The subset values of some rollouts, and what follows from them."""

    tables: list[tuple[Indexes, Floats]]
    """The rows that have one turn, and their subset values: a pair for each number of actions."""
    credits: dict[str, Floats]
    """By method."""
    marginals: list[Floats]
    """By the size of the subset joined."""


class Rollouts:
    """Those that have an action. Arrays of (rows, actions) are NaN wherever there is no number.

    Credits and subset values are divided by `scale`, the largest number of each row's group, so
    that the unit of value matters to no tolerance and no square overflows.
    """

    def __init__(self, cases: list[Case]) -> None:
        self.rows = [
            Row(case, index)
            for case in cases
            for index, turns in enumerate(case.turns)
            if turns != (0,)
        ]
        self.groups = np.array([row.case.number for row in self.rows])
        counts = np.array([len(row.actions) for row in self.rows])
        self.present = np.arange(counts.max()) < counts[:, None]
        self.turns = self.padded([_turns(row) for row in self.rows])
        self.tolerance = np.array([row.case.results["shapley"].tolerance for row in self.rows])
        self._peers = self._find_peers()

        asked = {name for case in cases for name in case.results}
        rules = [rule for rule in RULES if rule in asked or rule in EXACT_METHODS]
        credits = {rule: self.padded(self.column(rule, "credits")) for rule in rules}
        tables = self.column("shapley", "subset_values")
        values = np.array(self.column("shapley", "value"))[:, None]
        self.scale = self._largest_by_group(np.hstack([values, *credits.values()]), tables)
        self.game = self._game(tables, self.scale)
        self.credits = {rule: each / self.scale for rule, each in credits.items()}
        """By rule."""
        self._add_unasked_methods()

        self.other_games: dict[str, Game] = {}
        """By rule: those of the other backend, and of the user's reference in a unit of its own."""
        for rule in {"pr_filter", "pr_rerun"}.intersection(rules):
            self.other_games[rule] = self._game(self.column(rule, "subset_values"), self.scale)
        if any(case.reference for case in cases):
            tables = [row.case.reference.get(row.index) for row in self.rows]
            reference = self._game(tables, self._largest_by_group(0 * values, tables))
            self.other_games["reference"] = reference
            self.credits["reference"] = reference.credits.get("shapley", self._blank())

    def column(self, name: Pass, field: str) -> list[Floats | None]:
        """A field of each row's result in a pass, or None where it has no result."""
        return [getattr(row.result(name), field, None) for row in self.rows]

    def padded(self, lists: Sequence[Sequence[float] | Floats | None]) -> Floats:
        """An array of (rows, actions), from each row's numbers or None."""
        array, given = self._blank(), np.array([each is not None for each in lists])
        if given.any():
            array[self.present & given[:, None]] = np.concatenate(
                [each for each in lists if each is not None]
            )
        return array

    def direction(self, credits: Floats) -> Floats:
        """Credits less their peers' mean, with each row at length 1; 0 if it is only rounding."""
        known = ~np.isnan(credits)
        peers, centred = self._peers[known], np.zeros(credits.shape)
        means = np.bincount(peers, credits[known]) / np.bincount(peers).clip(min=1)
        centred[known] = credits[known] - means[peers]
        length = np.linalg.norm(centred, axis=1)
        unit: Floats = centred / np.where(length > self.tolerance, length, np.inf)[:, None]
        return unit

    def is_noise(self, rule: str) -> NDArray[np.bool_]:
        """For each row, whether the server shifted nothing in its group, as for a weak estimate."""
        results = [row.case.results.get(rule) for row in self.rows]
        return np.array([each is not None and each.group_std == 0 for each in results])

    def _find_peers(self) -> Indexes:
        """The same number for actions that are compared: those of a rollout, or of a turn."""
        by_turn = np.array([[_is_by_turn(row.case)] for row in self.rows])
        turns = np.unique(np.nan_to_num(self.turns), return_inverse=True)[1]
        in_group = (self.groups[:, None] + 1) * self.turns.size + turns.reshape(self.turns.shape)
        names = np.where(by_turn, in_group, np.arange(len(self.rows))[:, None])
        return np.unique(names, return_inverse=True)[1].reshape(names.shape)

    def _largest_by_group(self, numbers: Floats, tables: list[Floats | None]) -> Floats:
        largest = np.nanmax(np.abs(numbers), axis=1)
        for _, rows, stacked in self._alike(tables):
            largest[rows] = np.maximum(largest[rows], np.abs(stacked).max(axis=1))
        _, firsts, counts = np.unique(self.groups, return_index=True, return_counts=True)
        largest = np.maximum.reduceat(largest, firsts).repeat(counts)
        return np.where(largest > 0, largest, 1.0)[:, None]

    def _game(self, tables: list[Floats | None], scale: Floats) -> Game:
        game = Game([], defaultdict(self._blank), [])
        for turns, rows, stacked in self._alike(tables):
            stacked, width = stacked / scale[rows], sum(turns)
            for method, credits in credits_by_method(stacked, turns).items():
                game.credits[method][rows, :width] = credits
            if len(turns) == 1:
                game.tables.append((rows, stacked))
                game.marginals.extend(self._blank() for _ in range(len(game.marginals), width))
                for size, marginals in enumerate(marginals_by_size(stacked).swapaxes(0, 1)):
                    game.marginals[size][rows, :width] = marginals
        return game

    def _alike(
        self, tables: list[Floats | None]
    ) -> Iterator[tuple[tuple[int, ...], Indexes, Floats]]:
        """The tables, stacked by the sizes of their rollouts' turns."""
        alike: dict[tuple[int, ...], dict[int, Floats]] = defaultdict(dict)
        for number, (row, table) in enumerate(zip(self.rows, tables, strict=True)):
            if table is not None:
                alike[row.case.turns[row.index]][number] = table
        for turns, by_row in alike.items():
            yield turns, np.array(list(by_row)), np.array(list(by_row.values()))

    def _add_unasked_methods(self) -> None:
        """They are read off the table, or equal Shapley where each turn has one action."""
        lone = np.array([[max(row.case.turns[row.index]) == 1] for row in self.rows])
        for method in EXACT_METHODS:
            known = np.where(lone, self.credits["shapley"], self.game.credits[method])
            asked = self.credits[method]
            self.credits[method] = np.where(np.isnan(asked), known, asked)

    def _blank(self) -> Floats:
        return np.full(self.present.shape, np.nan)


def cosine(first: Floats, second: Floats) -> Floats:
    """Between two directions, for each row; NaN where either is 0."""
    defined = first.any(axis=1) & second.any(axis=1)
    return np.where(defined, (first * second).sum(axis=1).clip(-1, 1), np.nan)


def _turns(row: Row) -> list[int]:
    return [action.turn or 0 for action in row.actions]


def _is_by_turn(case: Case) -> bool:
    baseline = case.results["shapley"].options.baseline
    return baseline == "group" or (baseline == "auto" and case.has_turns)
