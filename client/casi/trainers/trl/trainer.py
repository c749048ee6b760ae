"""TRL's GRPOTrainer, with an advantage for each token. TRL has no public hook for that."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import transformers
import trl

from casi.errors import InvalidInputError
from casi.groups import Action, Group, Rollout
from casi.labels import Labels, labelled
from casi.options import Options
from casi.results import RolloutResult
from casi.retrieval import Retriever, snapshots
from casi.tokens import Completion, CompletionReader, batch_advantages
from casi.tokens.outputs import Splitter
from casi.tokens.turns import TokenRow
from casi.tools import ToolCalls, is_search_tool
from casi.trainers.agents import as_played, with_turns
from casi.trainers.episodes import Shaped, group_of, with_values
from casi.trainers.prompts import Row, as_strings, last_message, query_of
from casi.trainers.record import Record, Split, actions_to_json, group_id
from casi.trainers.shaper import Shaper
from casi.trainers.trl import tool_loop
from casi.trainers.trl.ranks import fetch_together, on_every_rank, on_main_rank

# Newer versions of TRL keep credentials out of the completions table.
_redacted = getattr(trl.trainer.grpo_trainer, "redact_secrets", list)


def value_reward(snapshot_value: list[float], **_: Any) -> list[float]:
    """A reward function that gives each rollout's v(all), as the service values it."""
    return snapshot_value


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
    """For the retriever's results, which come later."""
    reward: float = math.nan
    """NaN if no reward function gave one."""


class _Rewinder(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self, record: Record) -> None:
        self._record = record

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step and state.is_world_process_zero:
            self._record.rewind("eval" if args.eval_on_start else "train", state.global_step)


class GRPOTrainer(trl.GRPOTrainer):  # type: ignore[misc]
    """Takes all that `trl.GRPOTrainer` takes. Reward functions also get a `snapshot` column.

    Args:
        shaper: The client and the options. With no finder, the actions are the calls of the tools
            that are marked `casi.search_tool`, or the `calls` that `rollout_func` returns. With
            neither, each turn that is followed by output is an action.
        retriever: Retrieves for the actions that the finder finds. Without one, `rollout_func` must
            return a `snapshot` field: each rollout's `casi.Action`s, with their texts as keys.
        labels: Given a row of the dataset, what its candidates are worth.
        query: Given a row, its group's query.
        context: Given a row, its context, for your evaluator.
        split: From an unmarked tool's output to its passages, as for `Shaper.shape_tokens`.
    """

    def __init__(
        self,
        *args: Any,
        shaper: Shaper,
        retriever: Retriever | None = None,
        labels: Callable[[Row], Labels] | None = None,
        query: Callable[[Row], str] | None = None,
        context: Callable[[Row], Mapping[str, str]] = lambda _: {},
        split: Splitter | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.shaper = shaper
        self._retriever, self._passages_of = retriever, split
        self._labels_of, self._query_of, self._context_of = labels, query, context
        self._check_settings()
        self._actions_are_calls = any(map(is_search_tool, self.tools)) or bool(
            shaper.find and retriever and tool_loop.stands_in_for_a_tool(self.tools, shaper.find)
        )
        self._reader = CompletionReader(self._tokenizer, shaper.find, stop_ids=self.eos_token_ids)
        # TRL passes none of these on from generation to the rewards, or from there to advantages.
        self._prompt_ids: list[list[int]] = []
        self._tool_masks: list[list[int]] | None = None
        self._tool_calls: list[ToolCalls] | None = None
        self._samples: list[_Sample] = []  # of all ranks
        self._groups_named: Counter[tuple[Split, int]] = Counter()
        if shaper.record:
            self.add_callback(_Rewinder(shaper.record))

    def _check_settings(self) -> None:
        if self.importance_sampling_level != "token":
            raise InvalidInputError(
                f'importance_sampling_level="{self.importance_sampling_level}" gives all of a '
                'completion\'s tokens one gradient, which erases per-action credit; use "token"'
            )
        marked = list(filter(is_search_tool, self.tools))
        if marked and (self.shaper.find or self._retriever):
            raise InvalidInputError(
                "a casi.search_tool's calls are the actions; leave out the finder and retriever"
            )
        if not self.shaper.find:
            if self._retriever or not (self.tools or self.rollout_func):
                raise InvalidInputError(
                    "nothing says what the actions are; a policy that only writes its searches "
                    "needs a Shaper with a finder, and a retriever"
                )
        elif self._retriever is None and self.rollout_func is None:
            raise InvalidInputError(
                "with a finder, pass a retriever, or a rollout_func that returns each `snapshot`"
            )

    def _generate(self, prompts: list[Any]) -> Any:
        generated = super()._generate(prompts)
        self._prompt_ids, _, self._tool_masks, *_ = generated
        return generated

    def _tool_call_loop(
        self, prompts: Any, prompt_ids: Any, completion_ids: Any, *rest: Any
    ) -> Any:
        if not self._actions_are_calls:
            return super()._tool_call_loop(prompts, prompt_ids, completion_ids, *rest)
        searches = [ToolCalls() for _ in completion_ids]
        for row, calls in enumerate(searches):
            for tools in self._sync_tool_dicts[row], self._async_tool_dicts[row]:
                for name, tool in tools.items():
                    search = tool_loop.as_search(tool) if self._retriever else tool
                    if is_search_tool(search):
                        tools[name] = tool_loop.watched(search, calls, completion_ids, row)
        output = super()._tool_call_loop(prompts, prompt_ids, completion_ids, *rest)
        masks, messages, *_ = output
        self._tool_calls = list(map(tool_loop.in_written_order, searches, messages, masks))
        return output

    def _calculate_rewards(
        self, inputs: list[Row], prompts: Any, completions: Any, completion_ids: list[list[int]]
    ) -> Any:
        places = range(len(inputs))
        samples = self._retrieved(
            on_every_rank(lambda: list(map(self._sample, places, inputs, prompts, completion_ids)))
        )
        columns: dict[str, Any] = {
            "snapshot": [_Snapshot(each.completion.snapshot) for each in samples]
        }
        if value_reward in self.reward_funcs:
            groups, order = self._groups(samples, dict.fromkeys(range(len(samples))))
            groups = with_turns(groups, [samples[row].completion for row in order])
            values = on_main_rank(lambda: self.shaper.values(groups))
            columns["snapshot_value"] = dict(zip(order, values, strict=True))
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
            row: plain[row] for row, each in enumerate(samples) if not math.isnan(each.reward)
        }
        groups, order = self._groups(samples, scored)
        shaped = on_main_rank(lambda: self._shape(groups, [samples[n].completion for n in order]))
        self._log_credit(groups, order, shaped, len(samples))
        results: dict[int, RolloutResult | float] = dict(zip(order, shaped.rollouts, strict=True))
        owners = dict(zip(order, shaped.owners, strict=True))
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
    def _split(self) -> Split:
        return "train" if self.model.training else "eval"

    def _own_rows(self, count: int) -> range:
        """Where this rank's rows lie among those of all ranks."""
        first = self.accelerator.process_index * count
        return range(first, first + count)

    def _sample(self, index: int, row: Row, prompt: Any, ids: list[int]) -> _Sample:
        mask = self._tool_masks[index] if self._tool_masks else None
        calls = self._tool_calls[index] if self._tool_calls else self._own_calls(row, mask)
        tokens, prompt_ids = [TokenRow.checked(ids, mask)], self._prompt_ids[index]
        completion = self._reader.read_rows(tokens, calls, prompt_ids, self._passages_of)
        query = query_of(row, row.get("prompt", ""))
        if self.environments:  # what `reset` returned is in `prompt`, and not in the row
            observation = last_message(prompt).removeprefix(last_message(row.get("prompt", "")))
            query = "\n".join(filter(None, [query, observation.strip()]))
            row = {"env": self.environments[index], **row, "prompt": prompt}
        labels = self._labels_of(row) if self._labels_of else {}
        if self.shaper.find and not self._retriever:
            if "snapshot" not in row:
                raise InvalidInputError(
                    "without a retriever, rollout_func must return a `snapshot`"
                )
            played = as_played(row["snapshot"], completion)
            completion = dataclasses.replace(completion, snapshot=played)
        if self._labels_of and not self._retriever:
            completion = with_values(completion, labels)
        return _Sample(
            completion,
            self._query_of(row) if self._query_of else query,
            as_strings(self._context_of(row)),
            labels if self._retriever else {},
        )

    def _own_calls(self, row: Row, mask: list[int] | None) -> ToolCalls | None:
        if self.shaper.find:
            return None
        if mask is None:
            raise InvalidInputError(
                "with no finder, rollout_func must return an `env_mask` that is 0 on tool output"
            )
        calls = row.get("calls")
        return calls if isinstance(calls, ToolCalls) else None

    def _retrieved(self, samples: list[_Sample]) -> list[_Sample]:
        if self._retriever is None:
            return samples
        actions = [sample.completion.actions for sample in samples]
        found = fetch_together(self._retriever, [text for texts in actions for text in texts])
        retrieved = []
        for sample, snapshot in zip(samples, snapshots(actions, found), strict=True):
            played = as_played(snapshot, sample.completion)
            valued = labelled(played, sample.labels) if self._labels_of else played
            completion = dataclasses.replace(sample.completion, snapshot=valued)
            retrieved.append(dataclasses.replace(sample, completion=completion))
        return retrieved

    def _groups(
        self, samples: list[_Sample], advantages: Mapping[int, float | None]
    ) -> tuple[list[Group], list[int]]:
        """The groups of the rows that `advantages` has, and those rows in the groups' order.

        A group is a block of consecutive rows. Its environments may have set different questions:
        where no labels value the candidates, an evaluator reads the query, and the group is split.
        """
        size = self.num_generations if self._split == "train" else self.num_generations_eval
        by_query = bool(self.environments) and not self._labels_of
        blocks = defaultdict(list)
        for row in advantages:
            blocks[row // size, samples[row].query if by_query else ""].append(row)
        step = self.state.global_step
        groups = []
        for number, rows in enumerate(blocks.values(), self._groups_named[self._split, step]):
            rollouts = [
                Rollout(
                    samples[row].completion.snapshot,
                    advantages[row],
                    context=samples[row].context,
                    reward=None if advantages[row] is None else samples[row].reward,
                )
                for row in rows
            ]
            name = group_id(self._split, step, number)
            groups.append(group_of(rollouts, name, samples[rows[0]].query, Options()))
        return groups, [row for rows in blocks.values() for row in rows]

    def _shape(self, groups: list[Group], completions: list[Completion]) -> Shaped:
        summed = self.multi_objective_aggregation == "sum_then_normalize"
        return self.shaper.shape(
            groups,
            completions,
            standardised=not (summed and self.scale_rewards == "none"),
            training=self._split == "train",
        )

    def _log_credit(self, groups: list[Group], order: list[int], shaped: Shaped, rows: int) -> None:
        """Fills the logs and the completions table, which has a line for each row of every rank."""
        for name, value in shaped.metrics.items():
            if not math.isnan(value):  # agreement, in a step with no evidence
                self._metrics[self._split][name].append(value)
        place = self._split, self.state.global_step  # an evaluation has many batches in one step
        self._groups_named = Counter({place: self._groups_named[place] + len(groups)})
        ids = dict(zip(order, (g.id for g in groups for _ in g.rollouts), strict=True))
        actions = dict(zip(order, map(actions_to_json, shaped.actions), strict=True))
        table = self._logs["extra"]
        table["casi_group"].extend(ids.get(row, "") for row in range(rows))
        table["casi_actions"].extend(_redacted([actions.get(row, "[]") for row in range(rows)]))
