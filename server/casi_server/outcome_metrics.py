"""Measures how well each outcome keeps the method's promises, for the metrics."""

from __future__ import annotations

import numpy as np

from casi.credit.cost import rollout_cost
from casi.credit.methods import METHODS
from casi.credit.outcomes import Outcome
from casi.credit.subsets import Floats
from casi_server import metrics
from casi_server.batches import Batch

_REWARD_TOLERANCE = 1e-6  # trainers keep rewards in float32
_TINY = np.finfo(float).tiny


def record(batch: Batch, outcome: Outcome) -> None:
    options, run = batch.rules.options, metrics.run_label(batch.run)
    histograms = [metrics.projection_error.labels(kind) for kind in metrics.PROJECTION_KINDS]
    if METHODS[options.method].sums_to_value:
        histograms.append(metrics.efficiency_error)
    for histogram, worst in zip(histograms, _worst_errors(batch, outcome), strict=False):
        for error in worst.tolist():
            histogram.observe(error)

    turns = [snapshot.split_turns() for snapshot in batch.snapshots]
    subsets = {each: rollout_cost(each, batch.rules).subsets for each in set(turns)}
    needed = np.bincount(batch.groups, [subsets[each] for each in turns])
    saved = np.maximum(needed - [request.calls for request in batch.requests], 0).sum()
    metrics.calls_saved.labels(options.backend, batch.evaluator, run).inc(float(saved))
    at_bound = np.abs(outcome.offsets) >= options.kappa * (1 - 1e-12)
    metrics.offsets.labels(run).inc(len(at_bound))
    metrics.offsets_at_bound.labels(run).inc(int(at_bound.sum()))
    rewards = np.array([each for r in batch.requests for each in r.rewards], float)  # None is NaN
    mismatches = np.abs(rewards - outcome.values) > _REWARD_TOLERANCE * outcome.magnitudes
    metrics.reward_mismatches.labels(run).inc(int(mismatches.sum()))
    flat = 0 if options.method == "broadcast" else int((outcome.group_stds == 0).sum())
    metrics.groups_without_spread.labels(run).inc(flat)


def _worst_errors(batch: Batch, outcome: Outcome) -> Floats:
    """(4, groups) One row for each of `metrics.PROJECTION_KINDS`, and then one for efficiency."""
    peers, z, advantages = outcome.peers, outcome.offsets, outcome.advantages
    rollouts = np.arange(len(batch.snapshots)).repeat(np.diff(outcome.bounds))
    scales = np.maximum(np.abs(advantages), 1)
    shifts = np.bincount(peers, advantages - batch.advantages[rollouts])
    totals = np.bincount(rollouts, outcome.credits, len(batch.snapshots))
    by_action = (
        np.abs(np.bincount(peers, z))[peers],
        np.abs(z) - batch.rules.options.kappa,
        np.abs(shifts)[peers] / np.bincount(peers, scales)[peers],
        (np.abs(totals - outcome.values) / (outcome.magnitudes + _TINY))[rollouts],
    )
    worst, groups = np.zeros((len(by_action), len(batch.requests))), batch.groups[rollouts]
    for row, errors in zip(worst, by_action, strict=True):
        np.maximum.at(row, groups, errors)
    return worst
