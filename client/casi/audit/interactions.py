"""How far the games are from additive, and which pairs of actions make them so."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np

from casi import limits
from casi.audit.batches import Batch
from casi.audit.games import Floats, interaction_indices, interaction_share
from casi.audit.samples import Samples
from casi.bootstrap import Interval

_SHOWN = 3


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
    def __init__(self, samples: Samples, tolerance: float) -> None:
        self._samples = samples
        self._tolerance = tolerance
        # By sign, then by group: its rollouts often share a pair, which should be listed once.
        self._strongest: dict[int, dict[int, Pair]] = {-1: {}, 1: {}}

    def measure(self, batch: Batch) -> None:
        pairs = list(itertools.combinations(range(batch.credits["shapley"].shape[1]), 2))
        if "shapley" not in batch.tables or not pairs:
            return
        tables, groups, add = batch.tables["shapley"], batch.groups, self._samples.add
        share = interaction_share(tables, self._tolerance)
        add("interaction share", groups, share)
        add("additive", groups, np.where(np.isnan(share), np.nan, share == 0))
        indices = interaction_indices(tables)[(slice(None), *np.transpose(pairs))]
        indices = np.where(np.abs(indices) > self._tolerance, indices, 0) * batch.scale
        add("substitutes", groups, indices < 0)
        add("complements", groups, indices > 0)
        for pair, column in zip(pairs, indices.T, strict=True):
            add(("interaction", pair), groups, column)
        for sign in self._strongest:
            self._keep_strongest(batch, pairs, indices, sign)

    def summarise(self) -> Interactions:
        samples = self._samples
        shares = samples.values("interaction share")
        return Interactions(
            samples.mean("additive"),
            samples.median("interaction share"),
            np.histogram(shares[~np.isnan(shares)].clip(0, 1), 20, (0, 1))[0].tolist(),
            samples.mean("substitutes"),
            samples.mean("complements"),
            [
                PositionPair(pair, samples.mean(("interaction", pair)))
                for pair in itertools.combinations(range(limits.MAX_EXACT_ACTIONS), 2)
                if ("interaction", pair) in samples
            ],
            *(list(kept.values()) for kept in self._strongest.values()),
        )

    def _keep_strongest(
        self, batch: Batch, pairs: list[tuple[int, int]], indices: Floats, sign: int
    ) -> None:
        kept = self._strongest[sign]
        best = (sign * indices).argmax(axis=1).tolist()
        for row, column, own in zip(batch.rows, best, indices, strict=True):
            index, rival = float(own[column]), kept.get(row.case.number)
            if sign * index > (abs(rival.interaction_index) if rival else 0):
                group, (i, j) = row.case.group, pairs[column]
                labels = row.label(i), row.label(j)
                kept[row.case.number] = Pair(group.id, group.query, row.index, labels, index)
        ranked = sorted(kept.items(), key=lambda item: -abs(item[1].interaction_index))
        self._strongest[sign] = dict(ranked[:_SHOWN])
