"""The figures on rules, actions and shaping. Each kind is measured by piece, then summarised."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from casi.audit.bootstrap import Interval
from casi.audit.games import Floats
from casi.audit.passes import SHAPED_METHODS
from casi.audit.rollouts import Rollouts, Row, cosine
from casi.audit.samples import Samples

AGREEING_COSINE = 0.9


@dataclass(frozen=True)
class Signal:
    """What a rule gives training. It moves an action when it shifts that action's advantage."""

    groups_moved: Interval
    rollouts_moved: Interval
    reference_cosine: Interval | None
    """The mean cosine with the same method on the user's reference values."""


@dataclass(frozen=True)
class Agreement:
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


def measure_rules(rollouts: Rollouts, samples: Samples) -> None:
    def add(name: tuple[str | int, ...], values: ArrayLike, *compared: Floats) -> None:
        """Only for the rows that have every one of the `compared` credits."""
        rows = ~np.isnan([each[:, 0] for each in compared]).any(axis=0)
        samples.add(name, rollouts.groups[rows], np.asarray(values)[rows])

    shapley = rollouts.direction(rollouts.credits["shapley"])
    marginals = [(each, rollouts.direction(each)) for each in rollouts.game.marginals]
    for rule, credits in rollouts.credits.items():
        own = rollouts.direction(credits)
        moved, cosines = own.any(axis=1) & ~rollouts.is_noise(rule), cosine(own, shapley)
        add(("rollouts moved", rule), moved, credits)
        answered = np.unique(rollouts.groups[~np.isnan(credits[:, 0])])
        samples.add(("groups moved", rule), answered, np.isin(answered, rollouts.groups[moved]))
        add(("cosine", rule), cosines, credits)
        # One rule being blind to a difference that the other sees is a disagreement.
        either = moved | shapley.any(axis=1)
        add(("agreeing", rule), np.where(either, cosines >= AGREEING_COSINE, np.nan), credits)
        # Another game has marginals of its own at each size; a method has only its credits.
        other = rollouts.other_games.get(rule)
        by_size = other.marginals if other else itertools.repeat(credits)
        for size, ((ours, towards), theirs) in enumerate(zip(marginals, by_size, strict=False)):
            direction = rollouts.direction(theirs) if other else own
            add(("cosine", rule, size), cosine(direction, towards), ours, theirs)
    if reference := rollouts.other_games.get("reference"):
        for method, trusted in reference.credits.items():
            credits = rollouts.credits[method]
            cosines = cosine(rollouts.direction(credits), rollouts.direction(trusted))
            add(("reference", method), cosines, credits, trusted)


def summarise_signal(samples: Samples, rule: str) -> Signal:
    return Signal(
        samples.mean(("groups moved", rule)),
        samples.mean(("rollouts moved", rule)),
        samples.mean(("reference", rule)) if ("reference", rule) in samples else None,
    )


def summarise_agreement(samples: Samples, rule: str) -> Agreement:
    by_size = (("cosine", rule, size) for size in itertools.count())
    return Agreement(
        samples.median(("cosine", rule)),
        int(np.isnan(samples.values(("cosine", rule))).sum()),
        samples.mean(("agreeing", rule)),
        samples.histogram(("cosine", rule), -1, 1),
        [samples.median(name) for name in itertools.takewhile(samples.__contains__, by_size)],
    )


class ActionSurvey:
    """Measures all actions, those at each position, and those of each turn."""

    def __init__(self, samples: Samples) -> None:
        self._samples = samples
        self._labels: dict[int, str] = {}  # a position keeps its label while all rollouts agree
        self._turns: set[int] = set()

    def measure(self, rollouts: Rollouts) -> None:
        credits, rows, present = rollouts.credits["shapley"], rollouts.rows, rollouts.present
        measures = {
            "credit": credits * rollouts.scale,
            "duplicate": rollouts.padded([_duplicates(row) for row in rows]) > 0,
            "empty": rollouts.padded([[len(a.keys) for a in row.actions] for row in rows]) == 0,
            "harmful": credits < -rollouts.tolerance[:, None],
        }
        positions = np.arange(present.shape[1])
        in_turns = present & np.array([[row.case.has_turns] for row in rows])
        turns = set(map(int, np.unique(rollouts.turns[in_turns])))
        chosen = {("all", 0): present}
        chosen |= {("position", i): present & (positions == i) for i in positions.tolist()}
        chosen |= {("turn", turn): in_turns & (rollouts.turns == turn) for turn in turns}
        for which, mask in chosen.items():
            groups = rollouts.groups.repeat(mask.sum(axis=1))
            for name, values in measures.items():
                self._samples.add((name, *which), groups, values[mask])
        self._turns |= turns
        for position in positions.tolist():
            seen = {rows[i].label(position) for i in np.flatnonzero(present[:, position]).tolist()}
            if position in self._labels:
                seen.add(self._labels[position])
            self._labels[position] = seen.pop() if len(seen) == 1 else f"action {position}"

    def overall(self) -> ActionKinds:
        return self._kinds("all actions", "all", 0)

    def by_position(self) -> list[ActionKinds]:
        return [self._kinds(label, "position", i) for i, label in self._labels.items()]

    def by_turn(self) -> list[ActionKinds]:
        return [self._kinds(f"turn {turn}", "turn", turn) for turn in sorted(self._turns)]

    def _kinds(self, label: str, *which: str | int) -> ActionKinds:
        names = ("credit", "duplicate", "empty", "harmful")
        return ActionKinds(label, *(self._samples.mean((name, *which)) for name in names))


def _duplicates(row: Row) -> list[bool]:
    found = [frozenset(map(str, action.keys)) for action in row.actions]
    return [bool(keys) and found.index(keys) < position for position, keys in enumerate(found)]


def measure_shaping(
    rollouts: Rollouts, samples: Samples, kappas: Sequence[float], betas: Sequence[float]
) -> None:
    base = np.array(rollouts.column("shapley", "base_advantage"))[:, None]
    for name in itertools.product(SHAPED_METHODS, kappas):
        offsets, kappa = rollouts.padded(rollouts.column(name, "advantages")) - base, name[1]
        rounding = 1e-12 * (kappa + np.abs(base))
        known = ~np.isnan(offsets)
        signed = known & (base != 0)
        at_bound = (np.abs(offsets) >= kappa - rounding)[known]
        samples.add(("at bound", *name), rollouts.groups.repeat(known.sum(axis=1)), at_bound)
        for beta in betas:
            changed = ((base + beta * offsets) * np.sign(base) < -beta * rounding)[signed]
            samples.add(("sign", *name, beta), rollouts.groups.repeat(signed.sum(axis=1)), changed)


def summarise_shaping(
    samples: Samples, method: str, kappas: Sequence[float], betas: Sequence[float]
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
