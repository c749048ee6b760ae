"""A step's figures for the trainer's logger. docs/trainers.md says what each one means."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from casi.results import Result, RolloutResult
from casi.tokens import SHARED, Completion


def credit_statistics(
    replies: Sequence[Result | None], applied: Sequence[RolloutResult | float]
) -> dict[str, float]:
    """What the service gave, and what was `applied` of it. A group that fell back has no reply."""
    served = [reply for reply in replies if reply]
    spreads = [reply.group_std for reply in served]
    rollouts = [each for each in applied if isinstance(each, RolloutResult)]
    wasted = np.concatenate([[], *(each for reply in served for each in reply.wasted())])
    agreement = np.concatenate([[], *(reply.agreement for reply in served)])
    agreement = agreement[~np.isnan(agreement)]
    credits = np.concatenate([[], *(rollout.credits for rollout in rollouts)])
    shifts = np.concatenate([[], *(each.advantages - each.base_advantage for each in rollouts)])
    return {
        "groups": len(replies),
        "fallback_groups": len(replies) - len(served),
        "groups_without_spread": spreads.count(0),
        "rollouts": len(rollouts),
        "rollouts_without_actions": sum(not len(rollout.credits) for rollout in rollouts),
        "estimated_rollouts": sum(not rollout.exact for rollout in rollouts),
        "reward_mismatches": sum(reply.reward_mismatches for reply in served),
        "actions": len(credits),
        "negative_credit_actions": int((credits < 0).sum()),
        "wasted_share": float(wasted.sum()) / max(len(wasted), 1),
        "agreement": float(agreement.mean()) if len(agreement) else math.nan,
        "credit_std": sum(spreads) / max(len(spreads), 1),
        "mean_abs_shift": float(np.abs(shifts).sum()) / max(len(shifts), 1),
    }


def token_statistics(
    rollouts: Sequence[RolloutResult | float],
    owners: Sequence[NDArray[np.int64]],
    completions: Sequence[Completion],
) -> dict[str, float]:
    """How much of the credit reached tokens."""
    shaped = tokenless = 0
    for rollout, row in zip(rollouts, owners, strict=True):
        if isinstance(rollout, RolloutResult):
            tokens = np.bincount(row[row != SHARED], minlength=len(rollout.advantages)).tolist()
            moved = set(itertools.compress(rollout.advantages.tolist(), tokens))
            shaped += bool(moved - {rollout.base_advantage})
            tokenless += tokens.count(0)
    return {
        "shaped_rollouts": shaped,
        "actions_without_tokens": tokenless,
        "excess_actions": sum(each.excess_actions for each in completions),
        "failed_calls": sum(each.failed_calls for each in completions),
        "unexplained_outputs": sum(each.unexplained_outputs for each in completions),
        "truncated_calls": sum(each.truncated_calls for each in completions),
    }
