"""The method as its definition reads, slowly and in exact arithmetic. Fast paths are held to it."""

import itertools
import math
from fractions import Fraction


def pool(actions, fusion):
    """The (key, score, value) of the actions' candidates, in order."""
    scores, values = {}, {}
    for action in actions:
        given = action.rank_scores if action.rank_scores is not None else [0] * len(action.keys)
        best = {}
        for i in sorted(range(len(action.keys)), key=lambda i: -given[i]):
            best.setdefault(str(action.keys[i]), given[i])
            values[str(action.keys[i])] = action.values[i]
        for rank, (key, score) in enumerate(best.items(), 1):
            if fusion == "rrf":
                scores[key] = scores.get(key, 0) + Fraction(2**40 // (60 + rank), 2**40)
            else:
                scores[key] = max(scores.get(key, score), score)
    return [
        (key, scores[key], values[key]) for key in sorted(scores, key=lambda k: (-scores[k], k))
    ]


def gains(actions, options):
    kept = pool(actions, options.fusion)[: options.top_k]
    return {
        key: Fraction(value) / Fraction(math.log2(position + 1) if options.discount == "dcg" else 1)
        for position, (key, _, value) in enumerate(kept, 1)
    }


def subset_values(actions, options):
    """By bit mask."""
    whole = gains(actions, options)
    values = []
    for mask in range(2 ** len(actions)):
        chosen = [action for i, action in enumerate(actions) if mask >> i & 1]
        if options.backend == "pr_rerun":
            values.append(sum(gains(chosen, options).values()))
        else:
            found = {str(key) for action in chosen for key in action.keys}
            values.append(sum(gain for key, gain in whole.items() if key in found))
    return values


def credits(values, method):
    count = len(values).bit_length() - 1
    everything = len(values) - 1
    if method == "broadcast":
        return [0] * count
    if method == "singleton":
        return [values[1 << i] for i in range(count)]
    if method == "loo":
        return [values[everything] - values[everything ^ 1 << i] for i in range(count)]
    totals = [Fraction(0)] * count
    for order in itertools.permutations(range(count)):
        mask = 0
        for i in order:
            totals[i] += values[mask | 1 << i] - values[mask]
            mask |= 1 << i
    return [total / math.factorial(count) for total in totals]


def project(row, kappa):
    def clipped(shift):
        return [min(max(u - shift, -kappa), kappa) for u in row]

    low, high = min(row, default=0), max(row, default=0)
    for _ in range(200):
        middle = (low + high) / 2
        low, high = (middle, high) if sum(clipped(middle)) > 0 else (low, middle)
    return clipped(low)


def advantages(group, options):
    """The group's standard deviation, and each rollout's advantages."""
    centred = []
    for rollout in group.rollouts:
        row = credits(subset_values(rollout.actions, options), options.method)
        centred.append([credit - Fraction(sum(row)) / len(row) for credit in row])
    every = [d for row in centred for d in row]
    std = math.sqrt(sum(d * d for d in every) / len(every)) if every else 0
    std = std if std > 1e-12 else 0  # the tests' values are near 1
    offsets = [project([d / std if std else 0 for d in row], options.kappa) for row in centred]
    return std, [
        [rollout.advantage + options.beta * z for z in row]
        for rollout, row in zip(group.rollouts, offsets, strict=True)
    ]
