"""The figures on rules, actions and shaping. Each kind is measured by piece, then summarised."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from casi.audit.bootstrap import Interval
from casi.audit.measurements import Measurements
from casi.audit.rollouts import Rollouts
from casi.audit.waste import Kinds
from casi.credit.subsets import Floats

AGREEING_COSINE = 0.9


@dataclass(frozen=True)
class Signal:
    """What a rule gives training. It moves an action when it shifts that action's advantage."""

    groups_moved: Interval
    rollouts_moved: Interval
    reference_cosine: Interval | None
    """The mean cosine with the same method on the user's reference values."""


@dataclass(frozen=True)
class Similarity:
    """How closely a rule follows Shapley."""

    median_cosine: Interval
    undefined_rollouts: int
    """Those left out of the median, because one of the two rules does not move them."""
    agreeing: Interval
    """The share with a high cosine, of the rollouts that either rule moves."""
    histogram: list[int]
    """Of the cosines, in equal bins from -1 to 1."""
    by_size: list[Interval]
    """The median cosine with the game's marginals, by the size of the subset joined."""


@dataclass(frozen=True)
class ActionKinds:
    """The mean Shapley credit of some actions, and the share of them that are of each kind."""

    label: str
    mean_credit: Interval
    wasted: Interval
    """Added nothing, as a trainer counts it."""
    late: Interval
    """Came in a later turn than the last action that added something."""
    duplicate: Interval
    """Found the same candidates as an earlier action of its rollout, in any order."""
    empty: Interval
    harmful: Interval
    """Has negative credit."""


@dataclass(frozen=True)
class Shaping:
    kappa: float
    at_bound: Interval
    """The share of offsets that are -kappa or kappa."""
    sign_changes: dict[str, Interval]
    """By beta: the share of advantages whose sign is not their rollout's, unless that is 0."""


def measure_rules(rollouts: Rollouts, samples: Measurements) -> None:
    def add(name: tuple[str | int, ...], values: ArrayLike, *compared: Floats) -> None:
        """Only for the rows that have every one of the `compared` credits."""
        rows = ~np.isnan(sum(compared, 0.0 * shapley)[rollouts.starts])
        samples.add(name, rollouts.groups[rows], np.asarray(values)[rows])

    direction, cosine = rollouts.direction, rollouts.cosine
    shapley, shapley_moved = direction(rollouts.credits["shapley"]), rollouts.moved("shapley")
    marginals = {size: direction(each) for size, each in rollouts.game.marginals.items()}
    for rule, credits in rollouts.credits.items():
        own, moved = direction(credits), rollouts.moved(rule)
        add(("rollouts moved", rule), moved, own)
        answered = np.unique(rollouts.groups[~np.isnan(own[rollouts.starts])])
        samples.add(("groups moved", rule), answered, np.isin(answered, rollouts.groups[moved]))
        add(("cosine", rule), cosines := cosine(own, shapley), own)
        # One rule being blind to a difference that the other sees is a disagreement.
        agreeing = np.where(moved | shapley_moved, cosines >= AGREEING_COSINE, np.nan)
        add(("agreeing", rule), agreeing, own)
        # Another game has marginals of its own at each size; a method has only its credits.
        other = rollouts.other_games.get(rule)
        for size, ours in marginals.items():
            theirs = direction(other.marginals[size]) if other else own
            add(("cosine", rule, size), cosine(theirs, ours), ours, theirs)
    if reference := rollouts.other_games.get("reference"):
        for method, trusted in reference.credits.items():
            ours, theirs = direction(rollouts.credits[method]), direction(trusted)
            add(("reference", method), cosine(ours, theirs), ours, theirs)


def summarise_signal(samples: Measurements, rule: str) -> Signal:
    return Signal(
        samples.mean(("groups moved", rule)),
        samples.mean(("rollouts moved", rule)),
        samples.mean(("reference", rule)) if ("reference", rule) in samples else None,
    )


def summarise_similarity(samples: Measurements, rule: str) -> Similarity:
    by_size = (("cosine", rule, size) for size in itertools.count())
    return Similarity(
        samples.median(("cosine", rule)),
        int(np.isnan(samples.values(("cosine", rule))).sum()),
        samples.mean(("agreeing", rule)),
        samples.histogram(("cosine", rule), -1, 1),
        [samples.median(name) for name in itertools.takewhile(samples.__contains__, by_size)],
    )


class ActionSurvey:
    """Measures all actions, those at each position, and those of each turn."""

    def __init__(self, samples: Measurements) -> None:
        self._samples = samples
        self._labels: dict[int, str] = {}  # a position keeps its label while all rollouts agree
        self._turns: set[int] = set()

    def measure(self, rollouts: Rollouts, kinds: Kinds) -> None:
        rows, of_action = rollouts.rows, rollouts.of_action
        measures = {"credit": rollouts.credits["shapley"] * rollouts.scale[of_action], **kinds}
        positions = np.arange(len(of_action)) - rollouts.starts[of_action]
        turns = set(rollouts.turns[rollouts.in_turns].tolist())
        chosen = {("all", 0): positions >= 0}
        chosen |= {("turn", turn): rollouts.in_turns & (rollouts.turns == turn) for turn in turns}
        self._turns |= turns
        # An agent's positions would only repeat its turns.
        is_parallel = any(row.case.widest_turn > 1 or not row.case.has_turns for row in rows)
        for position in range(rollouts.counts.max() * is_parallel):
            chosen["position", position] = positions == position
            seen = {row.label(position) for row in rows if position < len(row.actions)}
            seen.add(self._labels.get(position) or min(seen))
            self._labels[position] = seen.pop() if len(seen) == 1 else f"action {position}"
        for (which, mask), (name, values) in itertools.product(chosen.items(), measures.items()):
            self._samples.add((name, *which), rollouts.groups[of_action[mask]], values[mask])

    def overall(self) -> ActionKinds:
        return self._kinds("all actions", "all", 0)

    def by_position(self) -> list[ActionKinds]:
        return [self._kinds(label, "position", i) for i, label in self._labels.items()]

    def by_turn(self) -> list[ActionKinds]:
        return [self._kinds(f"turn {turn}", "turn", turn) for turn in sorted(self._turns)]

    def _kinds(self, label: str, *which: str | int) -> ActionKinds:
        names = ("credit", "wasted", "late", "duplicate", "empty", "harmful")
        return ActionKinds(label, *(self._samples.mean((name, *which)) for name in names))


def measure_shaping(
    rollouts: Rollouts, samples: Measurements, kappas: Sequence[float], betas: Sequence[float]
) -> None:
    groups = rollouts.groups[rollouts.of_action]
    base = np.repeat(rollouts.column("shapley", "base_advantage"), rollouts.counts)
    is_sampled = np.repeat([row.case.is_sampled for row in rollouts.rows], rollouts.counts)
    for method, kappa in itertools.product(("loo", "shapley"), kappas):  # those ever recommended
        offsets, rounding = rollouts.offsets(method, kappa), 1e-12 * (kappa + np.abs(base))
        known = is_sampled & ~np.isnan(offsets)
        at_bound = np.abs(offsets) >= kappa - rounding
        samples.add(("at bound", method, kappa), groups[known], at_bound[known])
        for beta in betas:
            changed = (base + beta * offsets) * np.sign(base) < -beta * rounding
            signed = known & (base != 0)
            samples.add(("sign", method, kappa, beta), groups[signed], changed[signed])


def summarise_shaping(
    samples: Measurements, method: str, kappas: Sequence[float], betas: Sequence[float]
) -> list[Shaping]:
    return [
        Shaping(
            kappa,
            samples.mean(("at bound", method, kappa)),
            {f"{beta:g}": samples.mean(("sign", method, kappa, beta)) for beta in betas},
        )
        for kappa in kappas
        if ("at bound", method, kappa) in samples
    ]
