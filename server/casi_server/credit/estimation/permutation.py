"""The paper's estimate: each action's mean marginal over random orders."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from casi.errors import InvalidInputError
from casi_server.credit.estimation.players import Players
from casi_server.credit.estimation.pool_index import PoolIndex
from casi_server.credit.estimation.sample_plan import Floats, Indices, Overlap, SamplePlan

_PREFIXES_AT_ONCE = 384


def plan_permutation(
    overlap: Overlap, *, permutations: int, max_pools: int | None, rng: np.random.Generator
) -> SamplePlan:
    """Plan `permutations` random orders, or as many whole ones as fit in `max_pools`."""
    players = Players(overlap)
    most_subsets = min(players.state_count, permutations * players.copy_count + 1)
    if max_pools is None or max_pools >= most_subsets - 1:
        # The limit cannot bind, so there is no need to find out which subsets share a pool.
        overlap = replace(overlap, identify=lambda masks: masks.view("V8").tolist())
        max_pools = most_subsets
    index = PoolIndex(overlap, math.inf)
    places, prefixes = _draw_orders(players, index, permutations, max_pools, rng)

    def rule(values: Floats) -> tuple[Floats, Floats]:
        steps = np.diff(values[prefixes], axis=1, prepend=0.0)
        marginals = players.average(np.take_along_axis(steps, places, axis=1).T)
        return players.spread(marginals.mean(axis=1)), players.spread(_errors(marginals))

    return SamplePlan(index.masks[: prefixes.max(initial=1)], exact=len(players) <= 1, rule=rule)


def _draw_orders(
    players: Players, index: PoolIndex, wanted: int, max_pools: int, rng: np.random.Generator
) -> tuple[Indices, Indices]:
    """Return each copy's place in each order, and the pool of each order's prefixes."""
    steps = np.arange(players.copy_count)
    at_once = _PREFIXES_AT_ONCE // (len(steps) or 1)
    places, prefixes = [], []
    for start in range(0, wanted, at_once):
        count = min(at_once, wanted - start)
        place = rng.permuted(np.tile(steps, (count, 1)), axis=1)
        members = (place[:, None, :] <= steps[:, None]).reshape(place.size, len(steps))
        pools = index.enter(players.masks(players.counts(members))).reshape(place.shape)
        # Pools are numbered as they are met, so the highest number so far is the cost so far.
        costs = np.maximum.accumulate(pools.max(axis=1, initial=0))
        if start == 0 and costs[0] > max_pools:
            raise InvalidInputError(
                f"max_evaluations is {max_pools}, but one order of these actions has {costs[0]} "
                f"pools: set max_evaluations to at least {costs[0]}, or use method shapley"
            )
        places.append(place[costs <= max_pools])
        prefixes.append(pools[costs <= max_pools])
        if costs[-1] > max_pools:
            break
    return np.concatenate(places), np.concatenate(prefixes)


def _errors(marginals: Floats) -> Floats:
    players, orders = marginals.shape
    if players <= 1:
        return np.zeros(players)
    if orders == 1:
        # One order shows no spread, but another could have given an action any of its marginals.
        return np.full(players, np.sqrt(np.mean(marginals**2)))
    errors: Floats = marginals.std(axis=1, ddof=1) / math.sqrt(orders)
    return errors
