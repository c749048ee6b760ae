"""Extends the advantage step of verl's V1 trainers.

An estimator registered with verl cannot see snapshots, and a trainer registered under a new name
turns asynchronous. So the trainer that the job chose is subclassed, and keeps its name.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
import transfer_queue as tq
from tensordict import TensorDict
from verl.utils.import_utils import load_extern_object

from casi.errors import InvalidInputError
from casi.tokens import CompletionReader
from casi.trainers.shaper import Shaper
from casi.trainers.verl.rows import Row, shape_rows


def with_credit(trainer: type) -> type:
    """A subclass of a verl `PPOTrainer` that takes its `Shaper` from the config's `casi` entry."""

    class TrainerWithCredit(trainer):  # type: ignore[misc]
        def __init__(self, config: Any) -> None:
            check_config(config)
            self.shaper = _load_shaper(config.casi)
            super().__init__(config)

        @functools.cached_property
        def _reader(self) -> CompletionReader:
            stop_ids = self.config.casi.get("stop_ids", ())
            return CompletionReader(self.tokenizer, self.shaper.find, stop_ids=stop_ids)

        def _compute_advantage(self, batch: Any, metrics: dict[str, Any]) -> Any:
            # Padding rows carry a copy of the first row's snapshot. Their advantages stay 0.
            tagged = zip(batch.keys, batch.tags, strict=True)
            keys = [key for key, tag in tagged if not tag.get("is_padding", False)]
            # Read first, since rollout correction rewrites the mask.
            [written] = _get(keys, batch.partition_id, "response_mask")
            batch = super()._compute_advantage(batch, metrics)
            rows = _rows(keys, batch.partition_id, written)
            advantages, statistics = shape_rows(self.shaper, self._reader, rows, self.global_steps)
            _put_advantages(keys, batch.partition_id, [advantages[key] for key in keys])
            metrics.update(statistics)
            return batch

    return TrainerWithCredit


def check_config(config: Any) -> None:
    """Refuses the settings under which credit would not reach the gradient."""
    settings = config.get("casi") or {}
    if "path" not in settings or settings.keys() - {"path", "name", "stop_ids"}:
        raise InvalidInputError(
            "name the file that defines `shaper`, with +casi.path=FILE; the only other settings "
            "are +casi.name and +casi.stop_ids"
        )
    if not config.trainer.use_v1:
        raise InvalidInputError("casi extends verl's V1 trainer; set trainer.use_v1=True")
    if config.algorithm.adv_estimator != "grpo":
        raise InvalidInputError(
            "casi shifts one advantage for each rollout; set algorithm.adv_estimator=grpo, not "
            f"{config.algorithm.adv_estimator}"
        )
    if config.actor_rollout_ref.actor.policy_loss.loss_mode == "geo_mean":
        raise InvalidInputError(
            "the geo_mean loss averages a rollout's advantages, which erases per-action credit; "
            "choose another actor_rollout_ref.actor.policy_loss.loss_mode"
        )


def _load_shaper(settings: Any) -> Shaper:
    name = settings.get("name", "shaper")
    shaper = load_extern_object(settings.path, name)
    if not isinstance(shaper, Shaper):
        raise InvalidInputError(
            f"{name} in {settings.path} is a {type(shaper).__name__}, not a casi.trainers.Shaper"
        )
    return shaper


def _rows(keys: list[str], partition: str, written: list[Any]) -> list[Row]:
    fields = ("responses", "response_mask", "advantages", "rm_scores", "extra_fields")
    ids, trained, advantages, scores, extra_fields = _get(keys, partition, *fields)
    rewards = [float(each.sum()) for each in scores]
    return list(map(Row, keys, ids, written, trained, advantages, rewards, extra_fields))


def _get(keys: list[str], partition: str, *fields: str) -> list[list[Any]]:
    """For each field, its value in each row. Tensors come as arrays, with no padding."""
    data = tq.kv_batch_get(keys=keys, partition_id=partition, select_fields=list(fields))
    return [
        [row.numpy() for row in column.unbind()] if torch.is_tensor(column) else list(column)
        for column in map(data.__getitem__, fields)
    ]


def _put_advantages(keys: list[str], partition: str, rows: list[Any]) -> None:
    nested = torch.nested.as_nested_tensor(list(map(torch.from_numpy, rows)), layout=torch.jagged)
    fields = TensorDict({"advantages": nested}, batch_size=len(keys))
    tq.kv_batch_put(keys=keys, partition_id=partition, fields=fields)
