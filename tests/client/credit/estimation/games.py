"""Small games whose pools, values and Shapley values come from slow, obvious definitions."""

import math
from types import SimpleNamespace

import numpy as np

from casi.credit.estimation.permutation import draw_orders, draw_orders_within
from casi.credit.estimation.players import Players
from casi.credit.estimation.sample_plan import Overlap


class Rollout:
    """Actions as {candidate: score}. Scores add up if `repeats_count`, or else the highest wins."""

    def __init__(self, actions, *, repeats_count=False, depth=None):
        self.actions, self.repeats_count, self.depth = actions, repeats_count, depth
        self.all = 2 ** len(actions) - 1
        keys = sorted({key for action in actions for key in action})
        scores = np.array([[action.get(key, -np.inf) for key in keys] for action in actions])
        twins = np.array([actions.index(action) for action in actions])
        values = np.array(keys, float) % 3
        self.overlap = Overlap(
            np.isfinite(scores), scores, values, twins, repeats_count, self.identify
        )

    def pool(self, mask):
        fused = {}
        for index, action in enumerate(self.actions):
            for key, score in action.items() if int(mask) >> index & 1 else ():
                old = fused.get(key, 0)
                fused[key] = old + score if self.repeats_count else max(old, score)
        return sorted(fused.items(), key=lambda item: (-item[1], item[0]))[: self.depth]

    def identify(self, masks):
        return [repr(pool).encode() if pool else b"" for pool in map(self.pool, masks)]

    def cost(self, masks):
        return len(set(self.identify(masks)) - {b""})

    def reranked(self, mask):
        """The DCG of the top five, in an order that has nothing to do with the scores."""
        keys = sorted((key for key, _ in self.pool(mask)), key=lambda key: key * 7919 % 1009)
        return sum(key % 3 / math.log2(place + 2) for place, key in enumerate(keys[:5]))

    def ranked(self, mask):
        """The DCG of the top ten, in the pool's own order."""
        top = self.pool(mask)[:10]
        return sum(key % 3 / math.log2(place + 2) for place, (key, _) in enumerate(top))


def random_actions(count, seed, *, length=8, candidates=60):
    rng = np.random.default_rng(seed)
    popularity = 1 / np.arange(3, candidates + 3)
    lists = [
        rng.choice(candidates, length, replace=False, p=popularity / popularity.sum())
        for _ in range(count)
    ]
    return [{int(key): int(rng.integers(1, 1000)) for key in keys} for keys in lists]


def plan_orders(rollout, permutations=64, max_pools=None, seed=0):
    """One rollout's orders, in the form of a `SamplePlan`."""
    rng = np.random.default_rng(seed)
    if max_pools is None:
        orders = draw_orders(Players(rollout.overlap), permutations, [rng])
    else:
        orders = draw_orders_within(rollout.overlap, permutations, max_pools, rng)
    ((masks, _),) = orders.subsets()

    def credit(values):
        return tuple(each[0] for each in orders.credit(masks, np.append(0.0, values)[None]))

    return SimpleNamespace(masks=masks[1:], exact=orders.exact, credit=credit)


def apply(sample, value):
    return sample.credit(np.array([value(mask) for mask in sample.masks.tolist()], dtype=float))


def shapley(actions, value):
    values = [0.0] + [value(mask) for mask in range(1, 2**actions)]
    return np.array(
        [
            sum(
                (values[mask | 1 << action] - values[mask])
                / (actions * math.comb(actions - 1, mask.bit_count()))
                for mask in range(2**actions)
                if not mask >> action & 1
            )
            for action in range(actions)
        ]
    )
