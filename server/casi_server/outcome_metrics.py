"""Measures how well each outcome keeps the method's promises, for the metrics."""

from __future__ import annotations

import math

import numpy as np

from casi.credit.cost import rollout_cost
from casi.credit.methods import METHODS
from casi.credit.outcomes import Outcome
from casi.credit.subsets import Floats, Indexes
from casi_server import metrics
from casi_server.batches import Batch

_REWARD_TOLERANCE = 1e-6  # trainers keep rewards in float32
_AGREEMENT_HALF_LIFE = 250  # in turns of groups
_TINY = np.finfo(float).tiny

_recent_agreement: dict[str, tuple[float, float]] = {}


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
    saved = np.maximum(needed - batch.calls, 0).sum()
    metrics.calls_saved.labels(options.backend, batch.evaluator, run, metrics.PROCESS).inc(
        float(saved)
    )
    at_bound = np.abs(outcome.offsets) >= options.kappa * (1 - 1e-12)
    metrics.offsets.labels(run).inc(len(at_bound))
    metrics.offsets_at_bound.labels(run).inc(int(at_bound.sum()))
    metrics.reward_mismatches.labels(run).inc(int(reward_mismatches(batch, outcome).sum()))
    if known := [each for turns in outcome.agreement for each in turns if not math.isnan(each)]:
        _follow_agreement(run, known)
    flat = 0 if options.method == "broadcast" else int((outcome.group_stds == 0).sum())
    metrics.groups_without_spread.labels(run).inc(flat)


def reward_mismatches(batch: Batch, outcome: Outcome) -> Indexes:
    """For each group, the rollouts whose reward is not the value of all their actions."""
    rewards = np.array([each for r in batch.requests for each in r.rewards], float)  # None is NaN
    differs = np.abs(rewards - outcome.values) > _REWARD_TOLERANCE * outcome.magnitudes
    return np.bincount(batch.groups[differs], minlength=len(batch.requests))


def _follow_agreement(run: str, turns: list[float]) -> None:
    """The gauge is a mean over the run's recent turns, since one group's agreement is noisy."""
    total, count = _recent_agreement.get(run, (0.0, 0.0))
    kept = 0.5 ** (len(turns) / _AGREEMENT_HALF_LIFE)
    total, count = _recent_agreement[run] = total * kept + sum(turns), count * kept + len(turns)
    metrics.reward_agreement.labels(run).set(total / count)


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
