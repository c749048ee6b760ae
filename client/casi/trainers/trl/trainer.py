"""TRL's GRPOTrainer, with an advantage for each token. TRL has no public hook for that."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import trl

from casi.errors import InvalidInputError
from casi.groups import Action, Group, Rollout
from casi.results import RolloutResult
from casi.retrieval import Labels, Retriever, snapshots
from casi.tokens import Completion, CompletionReader, batch_advantages
from casi.trainers.shaper import Shaper
from casi.trainers.trl.ranks import fetch_together, on_every_rank, on_main_rank

Row = Mapping[str, Any]


def value_reward(snapshot_value: list[float], **_: Any) -> list[float]:
    """A reward function that gives each rollout's v(all), as the service values it."""
    return snapshot_value


def _query(row: Row) -> str:
    """The `query` column, or else the prompt's text, which in a chat is its last message's."""
    content = row["query"] if isinstance(row.get("query"), str) else row.get("prompt", "")
    if not isinstance(content, str):
        content = content[-1]["content"]
    if isinstance(content, str):
        return content
    return "\n".join(part["text"] for part in content if part["type"] == "text")


class _Snapshot(tuple[Action, ...]):
    def __repr__(self) -> str:
        """TRL logs a row that gets no reward, and candidates must stay out of logs."""
        return f"<snapshot of {len(self)} actions>"


@dataclass(frozen=True, slots=True)
class _Sample:
    """What one rank tells the others about one of its rows."""

    completion: Completion
    query: str
    context: Mapping[str, str]
    labels: Labels
    snapshot: Sequence[Action]
    reward: float = math.nan
    """NaN if no reward function gave one."""


class GRPOTrainer(trl.GRPOTrainer):  # type: ignore[misc]
    """Takes all that `trl.GRPOTrainer` takes. Reward functions also get a `snapshot` column.

    Args:
        shaper: The client, the finder and the options.
        retriever: Retrieves for the actions found. Without one, `rollout_func` must return a
            `snapshot` field: each rollout's `casi.Action`s, with their texts as keys.
        labels: Given a row of the dataset, the values of its candidates, by key.
        query: Given a row, its group's query.
        context: Given a row, its group's context.
    """

    def __init__(
        self,
        *args: Any,
        shaper: Shaper,
        retriever: Retriever | None = None,
        labels: Callable[[Row], Labels] | None = None,
        query: Callable[[Row], str] = _query,
        context: Callable[[Row], Mapping[str, str]] = lambda _: {},
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        if self.importance_sampling_level != "token":
            raise InvalidInputError(
                f'importance_sampling_level="{self.importance_sampling_level}" gives all of a '
                'completion\'s tokens one gradient, which erases per-action credit; use "token"'
            )
        if retriever is None and (labels or self.rollout_func is None):
            raise InvalidInputError(
                "pass a retriever, or a rollout_func that returns each rollout's `snapshot` with "
                "its values in place of labels"
            )
        self.shaper = shaper
        self._retriever = retriever
        self._labels_of, self._query_of, self._context_of = labels, query, context
        self._reader = CompletionReader(self._tokenizer, shaper.find, stop_ids=self.eos_token_ids)
        self._tool_masks: Sequence[list[int] | None] | None = None
        self._samples: list[_Sample] = []  # of all ranks, from one step's rewards to its advantages

    def _generate(self, prompts: list[Any]) -> Any:
        generated = super()._generate(prompts)
        self._tool_masks = generated[2]  # TRL does not pass these on to `_calculate_rewards`
        return generated

    def _calculate_rewards(
        self, inputs: list[Row], prompts: Any, completions: Any, completion_ids: list[list[int]]
    ) -> Any:
        masks = self._tool_masks or [None] * len(inputs)
        samples = self._captured(
            on_every_rank(lambda: list(map(self._sample, inputs, completion_ids, masks)))
        )
        columns: dict[str, list[Any]] = {"snapshot": [_Snapshot(s.snapshot) for s in samples]}
        if value_reward in self.reward_funcs:
            groups = self._groups(
                samples, {row: Rollout(s.snapshot) for row, s in enumerate(samples)}
            )
            columns["snapshot_value"] = on_main_rank(lambda: self.shaper.values(groups))
        rows = [
            {**row, **{name: column[index] for name, column in columns.items()}}
            for index, row in zip(self._own_rows(len(inputs)), inputs, strict=True)
        ]
        rewards = super()._calculate_rewards(rows, prompts, completions, completion_ids)
        totals = (rewards * self.reward_weights.to(rewards.device)).nansum(dim=1)
        totals[rewards.isnan().all(dim=1)] = math.nan
        self._samples = [
            dataclasses.replace(sample, reward=total)
            for sample, total in zip(samples, totals.tolist(), strict=True)
        ]
        return rewards

    def _generate_and_score_completions(self, inputs: list[Row]) -> Any:
        output = super()._generate_and_score_completions(inputs)
        samples, self._samples = self._samples, []
        plain: list[float] = self.accelerator.gather(output["advantages"]).tolist()
        # A rollout with no reward has nothing to share out, and must not move its group's scale.
        scored = {
            row: Rollout(sample.snapshot, plain[row], reward=sample.reward)
            for row, sample in enumerate(samples)
            if not math.isnan(sample.reward)
        }
        completions = [samples[row].completion for row in scored]
        shaped = on_main_rank(lambda: self.shaper.shape(self._groups(samples, scored), completions))
        for name, value in shaped.metrics.items():
            self._metrics[self._mode][name].append(value)
        results: dict[int, RolloutResult | float] = dict(zip(scored, shaped.rollouts, strict=True))
        owners = dict(zip(scored, shaped.owners, strict=True))
        own = self._own_rows(len(inputs))
        output["advantages"] = batch_advantages(
            [results.get(row, plain[row]) for row in own],
            [owners.get(row, ()) for row in own],
            output["completion_mask"] * output.get("tool_mask", 1),
        )
        return output

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> Any:
        # TRL trims a micro-batch's padding from each column that it knows to have one per token.
        advantages = inputs["advantages"][:, : inputs["completion_ids"].size(1)]
        return super()._compute_loss(model, {**inputs, "advantages": advantages})

    @property
    def _mode(self) -> str:
        return "train" if self.model.training else "eval"

    def _own_rows(self, count: int) -> range:
        """Where this rank's rows lie among those of all ranks."""
        first = self.accelerator.process_index * count
        return range(first, first + count)

    def _sample(self, row: Row, ids: list[int], tool_mask: list[int] | None) -> _Sample:
        if self._retriever is None and "snapshot" not in row:
            raise InvalidInputError("without a retriever, rollout_func must return a `snapshot`")
        return _Sample(
            self._reader.read(ids, tool_mask),
            self._query_of(row),
            self._context_of(row),
            self._labels_of(row) if self._labels_of else {},
            () if self._retriever else row["snapshot"],
        )

    def _captured(self, samples: list[_Sample]) -> list[_Sample]:
        if self._retriever is None:
            return samples
        actions = [sample.completion.actions for sample in samples]
        found = fetch_together(self._retriever, [text for texts in actions for text in texts])
        labels = [sample.labels for sample in samples] if self._labels_of else None
        return [
            dataclasses.replace(sample, snapshot=snapshot)
            for sample, snapshot in zip(samples, snapshots(actions, found, labels), strict=True)
        ]

    def _groups(self, samples: list[_Sample], rollouts: Mapping[int, Rollout]) -> list[Group]:
        """Groups are consecutive blocks of rows. `rollouts` are by row, and may leave some out."""
        size = self.num_generations if self._mode == "train" else self.num_generations_eval
        groups = [
            Group(
                [rollouts[row] for row in range(first, first + size) if row in rollouts],
                id=f"{self._mode}-{self.state.global_step}/{first // size}",
                query=samples[first].query,
                context=samples[first].context,
            )
            for first in range(0, len(samples), size)
        ]
        return [group for group in groups if group.rollouts]
