"""Shapley values as a weighted sum of the values of some subsets."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from casi.credit.estimation.players import Counts, Members, Players
from casi.credit.estimation.regression import PairRegression
from casi.credit.subsets import Floats


@dataclass(frozen=True, eq=False)
class Quadrature:
    """For the values v of the subsets `counts`, each player's credit is `weights @ v`."""

    counts: Counts
    weights: Floats
    variances: Callable[[Floats], Floats]
    """Given v, the variance that comes from listing only these subsets."""


def complete(players: Players) -> Quadrature:
    """List every subset that can have a value of its own."""
    states = players.states()
    return Quadrature(states, _state_weights(players, states), lambda _: np.zeros(len(players)))


def sampled(players: Players, pairs: Members) -> Quadrature:
    """List the subsets in the order of `paired_counts`."""
    regression = PairRegression(pairs)
    by_pair = players.average(regression.weights)
    weights = np.full((len(players), 2 * len(pairs) + 1), 1 / players.copy_count)
    weights[:, 1::2], weights[:, 2::2] = by_pair, -by_pair

    def variances(values: Floats) -> Floats:
        influences = players.average(regression.influences(values[1::2] - values[2::2]))
        squares: Floats = (influences**2).sum(axis=1)
        return squares

    return Quadrature(paired_counts(players, pairs), weights, variances)


def paired_counts(players: Players, pairs: Members) -> Counts:
    """List the set of all actions, and then each of `pairs` followed by its complement."""
    members = np.ones((2 * len(pairs) + 1, players.copy_count), dtype=bool)
    members[1::2], members[2::2] = pairs, ~pairs
    return players.counts(members)


def _state_weights(players: Players, states: Counts) -> Floats:
    """Return W[players, states] such that W @ v is the exact Shapley value of each copy.

    Let every action join with chance t. An action's Shapley value is the integral over t of the
    slope of E[v] in its own chance (Owen's multilinear extension). That slope is a polynomial of
    degree under m, which Gauss-Legendre quadrature integrates exactly.
    """
    nodes, node_weights = np.polynomial.legendre.leggauss(players.copy_count // 2 + 1)
    t = (nodes + 1) / 2
    tables = [
        _level_chances(n, top, t)
        for n, top in zip(players.copies, players.levels.tolist(), strict=True)
    ]
    chances = np.tile(node_weights / 2, (len(states), 1))
    for held, (chance, _) in zip(states.T, tables, strict=True):
        chances *= chance[held]
    weights = np.empty(states.T.shape)
    for player, (chance, slope) in enumerate(tables):
        by_level = chances @ (slope / chance).T
        weights[player] = by_level[np.arange(len(states)), states[:, player]]
    return weights / players.copies[:, None]


def _level_chances(copies: int, top: int, t: Floats) -> tuple[Floats, Floats]:
    """Return the chance, and its derivative, of each count of copies up to `top` or more."""
    held = np.arange(copies + 1)[:, None]
    ways = np.array([[float(math.comb(copies, count))] for count in range(copies + 1)])
    chance = ways * t**held * (1 - t) ** (copies - held)
    slope = chance * (held / t - (copies - held) / (1 - t))
    levels = np.arange(top + 1)
    return np.add.reduceat(chance, levels), np.add.reduceat(slope, levels)
