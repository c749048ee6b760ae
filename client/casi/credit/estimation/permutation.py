"""The paper's estimate: each action's mean marginal over random orders."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from casi.credit.estimation.players import Players
from casi.credit.estimation.pool_index import PoolIndex
from casi.credit.estimation.sample_plan import Overlap
from casi.credit.subsets import Floats, Indexes, Masks
from casi.errors import InvalidInputError

_PREFIXES_AT_ONCE = 384
_FEW_SUBSETS = 0.05


@dataclass(frozen=True, eq=False)
class Orders:
    """Orders of the non-empty actions, for rollouts that have the same players."""

    players: Players
    places: Indexes
    """(rollouts, orders, copies) Where each comes in each order."""
    prefixes: Masks
    """(rollouts, orders, copies) A subset with the pool of each order's first 1, 2 and so on."""

    @property
    def exact(self) -> bool:
        return len(self.players) <= 1

    def take(self, rows: Indexes | list[int] | slice) -> Orders:
        return Orders(self.players, self.places[rows], self.prefixes[rows])

    def subsets(self) -> Iterator[tuple[Masks, list[int]]]:
        """Each distinct set of subsets to value, ascending, with the rollouts that need it."""
        ends = np.tile(self.players.none_and_all, (len(self.prefixes), 1))
        masks = np.concatenate([ends, self.prefixes.reshape(len(ends), -1)], axis=1)
        masks.sort()
        is_first = np.ones(masks.shape, bool)
        is_first[:, 1:] = masks[:, 1:] != masks[:, :-1]
        alike: dict[bytes, list[int]] = defaultdict(list)
        for row in range(len(masks)):
            alike[masks[row][is_first[row]].tobytes()].append(row)
        return ((np.frombuffer(packed, np.uint64), rows) for packed, rows in alike.items())

    def credit(self, masks: Masks, values: Floats) -> tuple[Floats, Floats]:
        """(rollouts, actions) credits and standard errors, from the values of ascending masks."""
        rollouts, orders, copies = self.places.shape
        # Squares of values near 1e300 or 1e-300 are out of range.
        units = np.maximum(np.abs(values).max(axis=1, keepdims=True), np.finfo(float).tiny)
        is_every_subset = int(masks[-1]) == len(masks) - 1
        columns = (
            self.prefixes.view(np.intp) if is_every_subset else masks.searchsorted(self.prefixes)
        )
        steps = (values / units).take(columns + len(masks) * np.arange(rollouts)[:, None, None])
        steps[..., 1:] -= steps[..., :-1].copy()
        firsts = copies * np.arange(rollouts * orders).reshape(rollouts, orders, 1)
        marginals = self.players.average(steps.take(self.places + firsts).swapaxes(1, 2))
        spread = self.players.spread
        return spread(marginals.mean(axis=2)) * units, spread(_errors(marginals)) * units


def meets_every_subset(actions: int, permutations: int) -> bool:
    """Whether so many orders hardly ever miss a subset."""
    by_size = (math.comb(actions, size) for size in range(1, actions))
    return sum(count * (1 - 1 / count) ** permutations for count in by_size) < _FEW_SUBSETS


def most_pools(players: Players, permutations: int) -> int:
    return min(players.state_count - 1, permutations * players.copy_count)


def draw_orders(players: Players, permutations: int, rngs: Sequence[np.random.Generator]) -> Orders:
    """For one rollout for each generator."""
    steps = np.arange(players.copy_count)
    places = np.tile(steps, (len(rngs), permutations, 1))
    for rng, own in zip(rngs, places, strict=True):
        rng.permuted(own, axis=1, out=own)
    return Orders(players, places, players.prefixes(places))


def draw_orders_within(
    overlap: Overlap, permutations: int, max_pools: int, rng: np.random.Generator
) -> Orders:
    """For one rollout: as many whole orders as fit in `max_pools`, with one subset for a pool."""
    players, index = Players(overlap), PoolIndex(overlap, math.inf)
    at_once = _PREFIXES_AT_ONCE // (players.copy_count or 1)
    places, prefixes = [], []
    for start in range(0, permutations, at_once):
        orders = draw_orders(players, min(at_once, permutations - start), [rng])
        pools = index.enter(orders.prefixes.ravel()).reshape(orders.prefixes.shape)
        # Pools are numbered as they are met, so the highest number so far is the cost so far.
        costs = np.maximum.accumulate(pools[0].max(axis=1, initial=0))
        if start == 0 and costs[0] > max_pools:
            raise InvalidInputError(
                f"max_evaluations is {max_pools}, but one order of these actions has {costs[0]} "
                f"pools: set max_evaluations to at least {costs[0]}, or use method shapley"
            )
        places.append(orders.places[:, costs <= max_pools])
        prefixes.append(pools[:, costs <= max_pools])
        if costs[-1] > max_pools:
            break
    masks = np.append(np.uint64(0), index.masks)
    return Orders(players, np.concatenate(places, axis=1), masks[np.concatenate(prefixes, axis=1)])


def _errors(marginals: Floats) -> Floats:
    rollouts, players, orders = marginals.shape
    if players <= 1:
        return np.zeros((rollouts, players))
    if orders == 1:
        # One order shows no spread, but another could have given an action any of its marginals.
        return np.repeat(np.sqrt(np.mean(marginals**2, axis=1)), players, axis=1)
    errors: Floats = marginals.std(axis=2, ddof=1) / math.sqrt(orders)
    return errors
