"""Shapley credit within a limit on pools: exact where they fit, and otherwise estimated."""

from __future__ import annotations

import numpy as np

from casi.errors import InvalidInputError
from casi.limits import MAX_EXACT_ACTIONS
from casi_server.credit.estimation.design import Design, Floats, Outline
from casi_server.credit.estimation.ledger import UNPAID, Ledger
from casi_server.credit.estimation.players import Players
from casi_server.credit.estimation.quadrature import PairRegression, state_weights
from casi_server.credit.estimation.sampling import draw_pairs
from casi_server.credit.estimation.surrogate import Surrogate


def design_shapley(outline: Outline, *, max_pools: int, rng: np.random.Generator) -> Design:
    """Plan the Shapley credit of one rollout, from at most `max_pools` non-empty pools."""
    players = Players(outline)
    ledger = Ledger(outline, max_pools)
    pairs = draw_pairs(len(players.of_copy), max(2048, max_pools // 2), rng)
    sample = players.counts(
        np.stack([pairs, ~pairs], axis=1).reshape(2 * len(pairs), pairs.shape[1])
    )
    masks = players.masks(sample)
    ledger.fill(masks)
    if not ledger.overflowed and players.state_count <= 2**MAX_EXACT_ACTIONS:
        states = players.states()
        ledger.fill(rng.permutation(players.masks(states)))
        if not ledger.overflowed:
            pools, exact = ledger.look_up(players.masks(states)), state_weights(players, states)
            zeros = np.zeros(len(outline.found))
            return Design(ledger.masks, True, lambda v: (players.spread(exact @ v[pools]), zeros))
    if max_pools < 2:
        raise InvalidInputError(
            "max_evaluations is 1, which values only the pool of all actions and cannot tell "
            "them apart: set max_evaluations to at least 2"
        )
    pools = ledger.look_up(masks)
    weights = players.average(PairRegression(pairs).weights)
    numbers, first = np.unique(pools, return_index=True)
    numbers, first = numbers[numbers > 1][:1024], first[numbers > 1][:1024]

    def rule(values: Floats) -> tuple[Floats, Floats]:
        valued = np.vstack([players.levels.astype(np.uint8), sample[first]])
        model = Surrogate(outline, players, valued, values[np.append(1, numbers)])
        signed = np.stack([weights, -weights], axis=2).reshape(len(players), -1)
        unpaid = pools == UNPAID
        reach = signed[:, unpaid] @ model.kernel(sample[unpaid])
        credits = values[1] / len(players.of_copy) + signed[:, ~unpaid] @ values[pools[~unpaid]]
        moves = reach @ model.inverse * (model.coefficients / np.diag(model.inverse))
        errors = np.sqrt((moves**2).sum(axis=1))
        return players.spread(credits + reach @ model.coefficients), players.spread(errors)

    return Design(ledger.masks, False, rule)
