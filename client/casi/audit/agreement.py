"""How closely each other rule follows Shapley."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np

from casi.audit.batches import Batch
from casi.audit.games import cosine, direction, marginals_by_size
from casi.audit.samples import Samples
from casi.bootstrap import Interval

AGREEING_COSINE = 0.9
HISTOGRAM_BINS = 20


@dataclass(frozen=True)
class Agreement:
    median_cosine: Interval
    undefined_rollouts: int
    """Those left out of the median, because a rule finds all their actions equal."""
    agreeing: Interval
    """The share with a high cosine, of the rollouts where either rule tells actions apart."""
    histogram: list[int]
    """Of the cosines, in equal bins from -1 to 1."""
    by_size: list[Interval]
    """The median cosine with the game's marginals, by the size of the subset joined."""


def measure_agreement(batch: Batch, samples: Samples, tolerance: float) -> None:
    shapley = batch.credits["shapley"]
    marginals = {rule: marginals_by_size(tables) for rule, tables in batch.tables.items()}
    for rule, credits in batch.credits.items():
        cosines = cosine(credits, shapley, tolerance)
        # One rule being blind to a difference that the other sees is a disagreement.
        both_flat = np.isnan([direction(each, tolerance)[:, 0] for each in (credits, shapley)])
        agreeing = np.where(both_flat.all(axis=0), np.nan, cosines >= AGREEING_COSINE)
        samples.add(("cosine", rule), batch.groups, cosines)
        samples.add(("agreeing", rule), batch.groups, agreeing)
        if "shapley" in marginals:
            # Another game has marginals of its own at each size; a method has only its credits.
            is_game = rule != "shapley" and rule in marginals
            own = marginals[rule] if is_game else credits[:, None]
            for size, column in enumerate(cosine(own, marginals["shapley"], tolerance).T):
                samples.add(("cosine", rule, size), batch.groups, column)


def summarise_agreement(samples: Samples, rule: str) -> Agreement:
    cosines = samples.values(("cosine", rule))
    defined = cosines[~np.isnan(cosines)]
    by_size = (("cosine", rule, size) for size in itertools.count())
    return Agreement(
        samples.median(("cosine", rule)),
        len(cosines) - len(defined),
        samples.mean(("agreeing", rule)),
        np.histogram(defined, HISTOGRAM_BINS, (-1, 1))[0].tolist(),
        [samples.median(name) for name in itertools.takewhile(samples.__contains__, by_size)],
    )
