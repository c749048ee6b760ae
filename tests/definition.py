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
    if method == "banzhaf":
        return [
            sum(
                Fraction(values[s | 1 << i] - values[s])
                for s in range(len(values))
                if not s >> i & 1
            )
            * 2
            / len(values)
            for i in range(count)
        ]
    totals = [Fraction(0)] * count
    for order in itertools.permutations(range(count)):
        mask = 0
        for i in order:
            totals[i] += values[mask | 1 << i] - values[mask]
            mask |= 1 << i
    return [total / math.factorial(count) for total in totals]


def rollout_credits(actions, options):
    """Each turn's actions are credited in the game w(S) = v(E + S) - v(E)."""
    values, found = subset_values(actions, options), []
    for _, turn in itertools.groupby(actions, lambda action: action.turn):
        start, size = len(found), len(list(turn))
        earlier = 2**start - 1
        game = [values[earlier | subset << start] - values[earlier] for subset in range(2**size)]
        found += credits(game, options.method)
    return found


def peer_sets(group, baseline):
    """Lists of the (rollout, action) places that are compared with one another."""
    actions = {
        (r, i): action
        for r, rollout in enumerate(group.rollouts)
        for i, action in enumerate(rollout.actions)
    }
    if baseline in (None, "auto"):
        baseline = "group" if any(a.turn is not None for a in actions.values()) else "rollout"
    sets = {}
    for (r, i), action in actions.items():
        sets.setdefault(action.turn or 0 if baseline == "group" else r, []).append((r, i))
    return list(sets.values())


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
    credited = [rollout_credits(rollout.actions, options) for rollout in group.rollouts]
    sets = peer_sets(group, options.baseline)
    rows = [[credited[r][i] for r, i in peers] for peers in sets]
    centred = [[credit - Fraction(sum(row)) / len(row) for credit in row] for row in rows]
    every = [d for row in centred for d in row]
    std = math.sqrt(sum(d * d for d in every) / len(every)) if every else 0
    std = std if std > 1e-12 else 0  # the tests' values are near 1
    shaped = [[rollout.advantage] * len(rollout.actions) for rollout in group.rollouts]
    for peers, row in zip(sets, centred, strict=True):
        offsets = project([d / std if std else 0 for d in row], options.kappa)
        for (r, i), z in zip(peers, offsets, strict=True):
            shaped[r][i] += options.beta * z
    return std, shaped


def agreement(group, options):
    """By turn: the cosine of what it added and the advantage, once v(E) is taken out of both."""
    rows = {}
    for rollout in group.rollouts:
        values, start = subset_values(rollout.actions, options), 0
        for number, turn in itertools.groupby(rollout.actions, lambda action: action.turn or 0):
            earlier = values[2**start - 1]
            start += len(list(turn))
            row = values[2**start - 1] - earlier, earlier, Fraction(rollout.advantage)
            rows.setdefault(number, []).append(row)
    return [_partial_correlation(rows.get(turn, [])) for turn in range(max(rows, default=0) + 1)]


def _partial_correlation(rows):
    def dot(a, b):
        return sum(i * j for i, j in zip(a, b, strict=True))

    if len(rows) < 3:
        return math.nan
    x, e, y = ([n - Fraction(sum(c), len(c)) for n in c] for c in zip(*rows, strict=True))
    if dot(e, e) > 1e-20:
        x, y = ([n - m * dot(c, e) / dot(e, e) for n, m in zip(c, e, strict=True)] for c in (x, y))
    if min(dot(x, x), dot(y, y)) < 1e-20:
        return math.nan
    return dot(x, y) / math.sqrt(dot(x, x) * dot(y, y))
