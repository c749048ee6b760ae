"""Chooses the pools to value for Shapley credit: all of them if they fit, or else a sample."""

from __future__ import annotations

import numpy as np

from casi.credit.estimation.estimate import Estimate
from casi.credit.estimation.features import Candidates
from casi.credit.estimation.players import Members, Players
from casi.credit.estimation.pool_index import PoolIndex
from casi.credit.estimation.quadrature import complete, paired_counts, sampled
from casi.credit.estimation.sample_plan import Overlap, SamplePlan
from casi.credit.estimation.sampling import draw_pairs
from casi.credit.estimation.selection import most_telling
from casi.credit.subsets import Indexes, Masks
from casi.errors import InvalidInputError
from casi.limits import MAX_EXACT_ACTIONS

# The sample lists more subsets than are paid for, because predicting one is nearly free.
_LISTED_PER_POOL = 8
_LISTED_RANGE = 2**12, 2**15
# The first pools are picked with care, from the start of the sample.
_MAX_PICKED = 256
_PICKED_FROM_PAIRS = 384


def plan_shapley(overlap: Overlap, *, max_pools: int, rng: np.random.Generator) -> SamplePlan:
    """Plan the Shapley credit of one rollout, from at most `max_pools` non-empty pools."""
    players, index = Players(overlap), PoolIndex(overlap, max_pools)
    listed = max(int(np.clip(_LISTED_PER_POOL * max_pools, *_LISTED_RANGE)), max_pools)
    pairs = _sample(players, listed, max_pools, rng)
    sample = players.masks(paired_counts(players, pairs))
    if len(pairs):
        index.fill(_first_picks(overlap, players, pairs, max_pools))
    index.fill(sample)

    # If the sample has not used up the limit, every pool may yet fit.
    is_complete = players.state_count <= (listed if index.overflowed else 2**MAX_EXACT_ACTIONS)
    masks = players.masks(players.states()) if is_complete else sample
    index.fill(rng.permutation(masks))
    exact = is_complete and not index.overflowed
    if max_pools == 1 and index.overflowed:
        raise InvalidInputError(
            "max_evaluations is 1, which values only the pool of all actions and cannot tell "
            "them apart: set max_evaluations to at least 2"
        )
    estimate = Estimate(
        overlap=overlap,
        players=players,
        pairs=pairs,
        is_complete=is_complete,
        pools=_known_pools(index, masks),
        sample_pools=index.look_up(sample),
        paid=index.masks,
    )
    return SamplePlan(estimate.paid, exact, estimate.credit)


def _sample(players: Players, listed: int, max_pools: int, rng: np.random.Generator) -> Members:
    if players.state_count - 1 <= min(max_pools, 2**MAX_EXACT_ACTIONS - 1):
        return np.empty((0, players.copy_count), dtype=bool)
    return draw_pairs(players.copy_count, (listed - 1) // 2, rng)


def _first_picks(overlap: Overlap, players: Players, pairs: Members, max_pools: int) -> Masks:
    is_small = players.state_count <= 2 * _PICKED_FROM_PAIRS
    choices = complete(players) if is_small else sampled(players, pairs[:_PICKED_FROM_PAIRS])
    picks = most_telling(Candidates(overlap, players), choices, min(max_pools, _MAX_PICKED))
    return players.masks(choices.counts[picks])


def _known_pools(index: PoolIndex, masks: Masks) -> Indexes:
    """Where pools often coincide, naming the rest of them finds many values that are paid for."""
    return index.enter(masks) if index.subsets_per_pool >= 2 else index.look_up(masks)
