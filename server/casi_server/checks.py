"""Measures how well each outcome keeps the method's promises, for the metrics."""

from __future__ import annotations

import numpy as np

from casi_server import metrics
from casi_server.batches import Batch
from casi_server.credit.outcomes import Credited, Outcome
from casi_server.credit.subsets import Floats, Indexes
from casi_server.credit.work import subsets_needed

_REWARD_TOLERANCE = 1e-6  # trainers keep rewards in float32
_TINY = np.finfo(float).tiny


def record(batch: Batch, outcome: Outcome, calls: Indexes) -> None:
    options, run = batch.rules.options, metrics.run_label(batch.run)
    base = batch.base_advantages
    rewards = np.array([rollout.reward for rollout in batch.rollouts], float)  # None is NaN
    errors = np.zeros((len(base), 4))
    needed = np.zeros(len(base))
    offsets = at_bound = mismatches = 0
    for block, z, advantages in zip(
        outcome.blocks, outcome.offsets, outcome.advantages, strict=True
    ):
        rows = block.positions
        if z.size:
            errors[rows] = _errors(block, z, advantages, base[rows], options.kappa)
        needed[rows] = subsets_needed(z.shape[1], batch.rules)
        offsets += z.size
        at_bound += int((np.abs(z) >= options.kappa * (1 - 1e-12)).sum())
        gaps = np.abs(rewards[rows] - block.values)
        mismatches += int((gaps > _REWARD_TOLERANCE * block.magnitudes).sum())

    firsts = batch.groups.searchsorted(np.arange(len(calls)))
    histograms = [metrics.projection_error.labels(kind) for kind in metrics.PROJECTION_KINDS]
    if options.method in ("shapley", "permutation"):
        histograms.append(metrics.efficiency_error)
    for histogram, worst in zip(histograms, np.maximum.reduceat(errors, firsts).T, strict=False):
        for error in worst.tolist():
            histogram.observe(error)
    saved = np.maximum(np.add.reduceat(needed, firsts) - calls, 0).sum()
    metrics.calls_saved.labels(options.backend, batch.identity.name, run).inc(float(saved))
    metrics.offsets.labels(run).inc(offsets)
    metrics.offsets_at_bound.labels(run).inc(at_bound)
    metrics.reward_mismatches.labels(run).inc(mismatches)
    flat = 0 if options.method == "broadcast" else int((outcome.group_stds == 0).sum())
    metrics.groups_without_spread.labels(run).inc(flat)


def _errors(block: Credited, z: Floats, advantages: Floats, base: Floats, kappa: float) -> Floats:
    """Each rollout's errors: one for each of `metrics.PROJECTION_KINDS`, and then efficiency."""
    zero_sum = np.abs(z.sum(axis=1))
    bound = np.abs(z).max(axis=1, initial=kappa) - kappa
    drift = np.abs(advantages.sum(axis=1) / z.shape[1] - base)
    mean = drift / np.abs(advantages).max(axis=1, initial=1)
    efficiency = np.abs(block.credits.sum(axis=1) - block.values) / (block.magnitudes + _TINY)
    return np.array([zero_sum, bound, mean, efficiency]).T
