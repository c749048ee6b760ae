"""How far the games are from additive, and which pairs of actions make them so."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np

from casi import limits
from casi.audit.bootstrap import Interval
from casi.audit.games import interaction_index, interaction_share
from casi.audit.measurements import Measurements
from casi.audit.rollouts import EXAMPLES, Rollouts, highest


@dataclass(frozen=True)
class Pair:
    """Two actions of one rollout. Their index is below 0 for substitutes, above for complements."""

    group: str
    query: str
    rollout: int
    actions: tuple[str, str]
    interaction_index: float


@dataclass(frozen=True)
class PositionPair:
    positions: tuple[int, int]
    mean_interaction_index: Interval


@dataclass(frozen=True)
class Interactions:
    additive_rollouts: Interval
    interaction_share: Interval
    """The median share of the subset values' variance that no additive game explains."""
    histogram: list[int]
    """Of that share, in equal bins from 0 to 1."""
    substitute_pairs: Interval
    complement_pairs: Interval
    by_position: list[PositionPair]
    strongest_substitutes: list[Pair]
    strongest_complements: list[Pair]


class InteractionSurvey:
    def __init__(self, samples: Measurements) -> None:
        self._samples = samples
        self._strongest: dict[int, list[Pair]] = {-1: [], 1: []}  # by sign

    def measure(self, rollouts: Rollouts) -> None:
        for rows, tables in rollouts.game.tables:
            pairs = list(itertools.combinations(range(tables.shape[1].bit_length() - 1), 2))
            if not pairs:
                continue
            add, groups = self._samples.add, rollouts.groups[rows]
            tolerance = rollouts.tolerance[rows]
            share = interaction_share(tables, tolerance)
            add("interaction share", groups, share)
            add("additive", groups, np.where(np.isnan(share), np.nan, share == 0))
            indices = np.column_stack([interaction_index(tables, *pair) for pair in pairs])
            indices = indices * (np.abs(indices) > tolerance[:, None]) * rollouts.scale[rows, None]
            add("substitutes", groups, indices < 0)
            add("complements", groups, indices > 0)
            for pair, column in zip(pairs, indices.T, strict=True):
                add(("interaction", pair), groups, column)
            for sign, kept in self._strongest.items():
                strengths = (sign * indices).max(axis=1)
                for best in highest(strengths, groups):
                    row, (i, j) = rollouts.rows[rows[best]], pairs[(sign * indices[best]).argmax()]
                    group, labels = row.case.group, (row.label(i), row.label(j))
                    index = sign * float(strengths[best])
                    kept.append(Pair(group.id, group.query, row.number, labels, index))
                kept[:] = sorted(kept, key=lambda pair: -abs(pair.interaction_index))[:EXAMPLES]

    def summarise(self) -> Interactions:
        samples = self._samples
        return Interactions(
            samples.mean("additive"),
            samples.median("interaction share"),
            samples.histogram("interaction share", 0, 1),
            samples.mean("substitutes"),
            samples.mean("complements"),
            [
                PositionPair(pair, samples.mean(("interaction", pair)))
                for pair in itertools.combinations(range(limits.MAX_EXACT_ACTIONS), 2)
                if ("interaction", pair) in samples
            ],
            *self._strongest.values(),
        )
