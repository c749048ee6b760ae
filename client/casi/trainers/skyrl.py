"""Credit for each turn in SkyRL. See docs/adapters.md."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from skyrl.train.trainer import RayPPOTrainer

from casi.trainers.guard import warn_of_dropped_groups
from casi.trainers.shaper import Shaper
from casi.trainers.steps import token_shifts


def with_credit(shaper: Shaper, base: type = RayPPOTrainer, **credit: Any) -> type:
    """A subclass of `base`, for `get_trainer` to build.

    `labels`, `context` and `scores` are given the other columns of the prompt's data set row.
    """

    class SkyRLTrainer(base):  # type: ignore[misc]
        def compute_advantages_and_returns(self, data: Any) -> Any:
            data = super().compute_advantages_and_returns(data)
            self.all_metrics.update(_shift_advantages(self, data, shaper, credit))
            return data

    return SkyRLTrainer


def _shift_advantages(
    trainer: Any, data: Any, shaper: Shaper, credit: Mapping[str, Any]
) -> dict[str, float]:
    algorithm = trainer.cfg.trainer.algorithm
    if algorithm.zero_variance_filter:
        warn_of_dropped_groups("trainer.algorithm.zero_variance_filter")
    if algorithm.dynamic_sampling.type:
        warn_of_dropped_groups("trainer.algorithm.dynamic_sampling")
    count = len(data["sequences"]) - data.metadata.get("pad_size", 0)
    uids, ends = data.metadata["uids"][:count], data.metadata.get("is_last_step")
    columns = {uid: trainer.train_dataset[int(uid)][2] for uid in set(uids)}
    width = data["loss_mask"].shape[1]
    before = (data["sequences"].shape[1] - width, 0)  # a response is at the right of its sequence
    shifts, metrics = token_shifts(
        shaper,
        data["sequences"][:count],
        torch.nn.functional.pad(data["loss_mask"][:count], before),
        torch.nn.functional.pad(data["advantages"][:count], before),
        step=trainer.global_step,
        groups=uids,
        sources=[columns[uid] for uid in uids],
        tokenizer=trainer.tokenizer,
        rollouts=ends and torch.tensor([False, *ends[: count - 1]]).cumsum(0),
        standardised=algorithm.advantage_estimator == "grpo" and algorithm.grpo_norm_by_std,
        **credit,
    )
    data["advantages"] = data["advantages"].clone()  # the returns may be the same tensor
    data["advantages"][:count] += torch.stack(shifts)[:, -width:]
    return metrics
