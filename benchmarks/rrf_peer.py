"""The baseline of `peer.py`, extended to reciprocal rank fusion and the DCG discount."""

import heapq
import math

import numpy as np
import shapiq

from benchmarks import peer

OPTIONS = {"fusion": "rrf", "discount": "dcg"}


def shapley(actions, top_k):
    values = {key: value for keys, _, vs in actions for key, value in zip(keys, vs, strict=True)}
    shares = [_shares(keys, scores) for keys, scores, _ in actions]
    discounts = [math.log2(position + 2) for position in range(top_k)]

    def value(members):
        fused = {}
        for action in np.flatnonzero(members):
            for key, share in shares[action]:
                fused[key] = fused.get(key, 0) - share
        top = heapq.nsmallest(top_k, zip(fused.values(), fused, strict=True))
        return sum(
            values[key] / discount for (_, key), discount in zip(top, discounts, strict=False)
        )

    def game(coalitions):
        return np.array([value(members) for members in coalitions])

    result = shapiq.ExactComputer(n_players=len(actions), game=game)("SV", order=1)
    return np.array([result[(i,)] for i in range(len(actions))])


def _shares(keys, scores):
    ranked = dict.fromkeys(keys[i] for i in sorted(range(len(keys)), key=lambda i: -scores[i]))
    return [(key, 2**40 // (60 + rank)) for rank, key in enumerate(ranked, 1)]


def assign(group, top_k=10, beta=0.2, kappa=1.0):
    advantages, rollouts = group
    credits = np.array([shapley(actions, top_k) for actions in rollouts])
    centred = credits - credits.mean(axis=1, keepdims=True)
    scaled = centred / centred.std() if centred.std() > 1e-12 else np.zeros(centred.shape)
    offsets = np.array([peer.project(row, kappa) for row in scaled])
    return np.array(advantages)[:, None] + beta * offsets
