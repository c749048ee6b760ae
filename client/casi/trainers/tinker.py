"""Credit for each turn in tinker-cookbook's RL loop. See docs/adapters.md."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any
from unittest.mock import patch

from tinker import TensorData
from tinker_cookbook.rl import train
from tinker_cookbook.rl.data_processing import compute_advantages, trajectory_to_data

from casi.trainers.guard import warn_of_dropped_groups
from casi.trainers.shaper import Shaper
from casi.trainers.steps import token_shifts


@contextlib.contextmanager
def with_credit(config: train.Config, shaper: Shaper, **credit: Any) -> Iterator[None]:
    """Run `train.main(config)` inside this block. The loop has no hook, so it is patched.

    `labels`, `context` and `scores` are given the group's `RolloutLoop`, such as its builder.
    """
    if config.remove_constant_reward_groups:
        warn_of_dropped_groups("remove_constant_reward_groups")
    prepare, remove = train.prepare_minibatch, train.remove_constant_reward_groups
    places: dict[int, int] = {}

    def remove_constant_reward_groups(groups: list[Any]) -> Any:
        places.clear()  # the synchronous loop drops groups, but not their builders
        places.update({id(group): place for place, group in enumerate(groups)})
        return remove(groups)

    async def prepare_minibatch(
        loops: Sequence[Any], groups: list[Any], tokenizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        data, metrics, *rest = await prepare(loops, groups, tokenizer, *args, **kwargs)
        if len(loops) != len(groups):
            loops = [loops[places[id(group)]] for group in groups]
        if data:  # on a thread, so that sampling goes on
            metrics |= await asyncio.to_thread(
                _shift_advantages, data, loops, groups, shaper, tokenizer=tokenizer, **credit
            )
        return data, metrics, *rest

    with patch.multiple(
        train,
        prepare_minibatch=prepare_minibatch,
        remove_constant_reward_groups=remove_constant_reward_groups,
    ):
        yield


def _shift_advantages(
    data: list[Any], loops: Sequence[Any], groups: list[Any], shaper: Shaper, **credit: Any
) -> dict[str, float]:
    """A trajectory may be several datums, and `data` does not say which, so they are made again.

    These have no KL penalty. Nor do they mask a malformed turn, which would pass for tool output.
    """
    rows = [
        (place, episode, datum.loss_fn_inputs)
        for place, advantages in enumerate(compute_advantages(groups))
        for episode, trajectory in enumerate(groups[place].trajectories_G)
        for turns in [[replace(turn, metrics={}) for turn in trajectory.transitions]]
        for datum in trajectory_to_data(
            replace(trajectory, transitions=turns), float(advantages[episode]), False
        )
    ]
    places, episodes, inputs = zip(*rows, strict=True)
    shifts, metrics = token_shifts(
        shaper,
        [each["target_tokens"].to_torch() for each in inputs],
        [each["mask"].to_torch() for each in inputs],
        [each["advantages"].to_torch() for each in inputs],
        step=None,
        groups=places,
        rollouts=episodes,
        sources=[loops[place] for place in places],
        standardised=False,
        **credit,
    )
    for datum, shift in zip(data, shifts, strict=True):
        old, mask = (datum.loss_fn_inputs[name].to_torch() for name in ("advantages", "mask"))
        datum.loss_fn_inputs["advantages"] = TensorData.from_torch(old + shift * mask)
    return metrics
