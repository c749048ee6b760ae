"""Extends the advantage step of verl's V1 trainers.

An estimator registered with verl cannot see snapshots, and a trainer registered under a new name
turns asynchronous. So the trainer that the job chose is subclassed, and keeps its name.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

import torch
import transfer_queue as tq
from tensordict import TensorDict
from verl.utils.import_utils import load_module

from casi.errors import InvalidInputError
from casi.tokens import CompletionReader
from casi.trainers.guard import warn_of_dropped_groups
from casi.trainers.shaper import Shaper
from casi.trainers.verl.failures import raise_when_polled
from casi.trainers.verl.rows import CreditFile, LoopOutput, ShapedRow, shape_rows

_DATASET_COLUMNS = ("raw_prompt", "data_source", "reward_model", "extra_info")


def with_credit(trainer: type) -> type:
    """A subclass of a verl `PPOTrainer` that takes its `Shaper` from the config's `casi` entry."""

    class TrainerWithCredit(trainer):  # type: ignore[misc]
        def __init__(self, config: Any) -> None:
            check_config(config)
            self._job = _load_job(config.casi)
            self.shaper = self._job.shaper
            self._to_dump: dict[str, ShapedRow] = {}
            super().__init__(config)
            if (config.algorithm.get("filter_groups") or {}).get("enable"):
                warn_of_dropped_groups("algorithm.filter_groups.enable")
            raise_when_polled(self.replay_buffer)

        def on_train_begin(self) -> None:
            if self.shaper.record and self.global_steps > 1:
                self.shaper.record.rewind("train", self.global_steps)
            super().on_train_begin()

        def on_step_begin(self) -> None:
            self._to_dump.clear()
            super().on_step_begin()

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
            shaped, statistics = shape_rows(
                self._job,
                self._reader,
                _rows(keys, batch, written, with_source=not self.shaper.find),
                self.global_steps,
                standardised=self.config.algorithm.get("norm_adv_by_std_in_grpo", True),
            )
            _put_advantages(keys, batch.partition_id, [shaped[key].advantages for key in keys])
            # verl averages a step's metrics, and a NaN would spoil that.
            metrics.update({name: n for name, n in statistics.items() if not math.isnan(n)})
            self._to_dump.update(shaped)
            return batch

        def _dump_generations(
            self, *, reward_extra_infos_dict: dict[str, Any], **rest: Any
        ) -> None:
            # Padding rows have no credit, and nor do those of a validation.
            rows = list(map(self._to_dump.get, reward_extra_infos_dict["uid"]))
            credit = {
                "casi_group": [row and row.group for row in rows],
                "casi_actions": [
                    row and list(map(dataclasses.asdict, row.actions)) for row in rows
                ],
            }
            columns = reward_extra_infos_dict | (credit if any(rows) else {})
            super()._dump_generations(reward_extra_infos_dict=columns, **rest)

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


def _load_job(settings: Any) -> CreditFile:
    name, defined = settings.get("name", "shaper"), vars(load_module(settings.path))
    if name not in defined:
        raise InvalidInputError(f"{settings.path} does not define `{name}`, a casi.trainers.Shaper")
    if not isinstance(shaper := defined[name], Shaper):
        raise InvalidInputError(
            f"{name} in {settings.path} is a {type(shaper).__name__}, not a casi.trainers.Shaper"
        )
    return CreditFile(
        shaper,
        **{key: defined[key] for key in defined.keys() & {"labels", "query", "context", "split"}},
    )


def _rows(keys: list[str], batch: Any, written: list[Any], with_source: bool) -> list[LoopOutput]:
    fields = ("responses", "response_mask", "advantages", "rm_scores", "extra_fields", "prompts")
    columns = [name for name in _DATASET_COLUMNS if with_source and name in batch.fields]
    ids, trained, advantages, scores, extras, prompts, *source = _get(
        keys, batch.partition_id, *fields, *columns
    )
    rewards = [float(each.sum()) for each in scores]
    sources = [
        {name: each[n] for name, each in zip(columns, source, strict=True)}
        for n in range(len(keys))
    ]
    return list(
        map(LoopOutput, keys, ids, written, trained, advantages, rewards, extras, prompts, sources)
    )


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
