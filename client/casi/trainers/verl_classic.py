"""Credit for each turn in verl's `RayPPOTrainer`, and in copies of it. See docs/adapters.md."""

from __future__ import annotations

from typing import Any

import torch

from casi.errors import InvalidInputError
from casi.trainers.guard import warn_of_dropped_groups
from casi.trainers.shaper import Shaper
from casi.trainers.steps import token_shifts

_MASKS = ("info_mask", "loss_mask", "response_mask")  # beside the others, the last has tool output


def shift_advantages(
    trainer: Any, batch: Any, shaper: Shaper, *, mask: str | None = None, **credit: Any
) -> dict[str, float]:
    """Call it after `compute_advantage`. It changes `batch`, and returns the metrics to log.

    `mask` names the tensor that is 0 for tool output. `labels`, `context` and `scores` are given a
    row of `batch.non_tensor_batch`.
    """
    tensors, columns, algorithm = batch.batch, batch.non_tensor_batch, trainer.config.algorithm
    if (algorithm.get("filter_groups") or {}).get("enable"):
        warn_of_dropped_groups("algorithm.filter_groups")
    loss = trainer.config.actor_rollout_ref.actor.get("policy_loss") or {}
    if loss.get("loss_mode") == "geo_mean":
        raise InvalidInputError("the geo_mean loss averages a turn's credit away; choose another")
    names = list(tensors.keys())
    mask = mask or next(filter(names.__contains__, _MASKS), None)
    if mask not in names:
        raise InvalidInputError(f"as `mask`, name the one of {names} that is 0 for tool output")
    width = tensors["responses"].shape[1]
    before = (tensors["input_ids"].shape[1] - width, 0)
    shifts, metrics = token_shifts(
        shaper,
        tensors["input_ids"],
        torch.nn.functional.pad(tensors[mask][:, -width:], before),
        torch.nn.functional.pad(tensors["advantages"], before),
        step=trainer.global_steps,
        groups=columns["uid"],
        sources=[{name: columns[name][row] for name in columns} for row in range(len(batch))],
        tokenizer=trainer.tokenizer,
        standardised=algorithm.adv_estimator == "grpo"
        and algorithm.get("norm_adv_by_std_in_grpo", True),
        **credit,
    )
    tensors["advantages"] = tensors["advantages"] + torch.stack(shifts)[:, -width:]
    return metrics
