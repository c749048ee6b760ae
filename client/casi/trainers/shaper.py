"""What every trainer does with a step's groups: check, record and credit them, and count."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import logging
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from casi.client import Client
from casi.errors import CasiError, InvalidInputError
from casi.groups import Action, Group, Rollout
from casi.labels import Labels, labelled
from casi.options import Options
from casi.results import EvaluatorKind, Result, RolloutResult, ServerInfo
from casi.retrieval import sendable
from casi.tokens import Completion, CompletionReader, Finder
from casi.tokens.outputs import Splitter
from casi.tokens.pools import KEEP_ALL, as_read
from casi.tokens.turns import TokenRow
from casi.trainers.agents import has_turns, with_turns
from casi.trainers.budget import BudgetWait
from casi.trainers.episodes import Episode, TokenBatch, labelled_outputs, scored
from casi.trainers.guard import Guard
from casi.trainers.record import CreditedAction, Record
from casi.trainers.scale import Units, scaled
from casi.trainers.statistics import credit_statistics, token_statistics
from casi.trainers.trust import Trust, with_trainer_defaults

_logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True, eq=False)
class Shaped:
    """A step's credit: what `batch_advantages` takes, and what the trainer's logs should show."""

    rollouts: list[RolloutResult | float]
    """For all groups, in order. A rollout whose group fell back has just its plain advantage."""
    owners: list[NDArray[np.int64]]
    metrics: dict[str, float]
    actions: list[list[CreditedAction]]
    advantages: Any = None
    """From `shape_tokens`: one for each token, in the mask's form. The lists then go by row."""


class Shaper:
    """How a training job gets its credit."""

    def __init__(
        self,
        client: Client,
        find: Finder | None = None,
        *,
        options: Options | None = None,
        trust: float | None = None,
        fall_back_on: type[CasiError] | tuple[type[CasiError], ...] = (),
        wait_for_budget: float = 0.0,
        patience: int = 10,
        record: str | os.PathLike[str] | None = None,
    ) -> None:
        """
        Args:
            client: Its timeout is how long a step waits for a service that is unreachable.
            find: Finds the actions in a completion's text. Leave it out for an agent, whose actions
                are its turns, or the calls of its `casi.search_tool`.
            options: These apply where a group does not set its own. Unless they, or the
                server's flags, name a `backend` or a `method`, the rule that trains best is used.
            trust: The share of the shifts to apply, from 0 to 1. By default it follows, for each
                turn, how well what that turn added has lately predicted the reward.
            fall_back_on: A group that fails with one of these errors keeps its plain advantages,
                and is counted. Any other failure is raised.
            wait_for_budget: Seconds to wait for a spent budget to be raised, before failing.
            patience: The job stops after this many steps in a row with no action, or none of value.
            record: A JSON Lines file to which every group is appended, for `casi audit`.
        """
        self.client = client
        self.find = find
        self.record = None if record is None else Record(record)
        self._options = options or Options()
        self._fall_back_on = fall_back_on
        self._budget = BudgetWait(wait_for_budget, client.run)
        self._reader: CompletionReader | None = None
        self._guard = Guard(patience)
        self._trust = Trust(trust, patience)
        self._units = Units()
        self._with_defaults: dict[Options, Options] = {}
        self._calls_reported = client.evaluator_calls
        self._rewards_are_values = False

    def values(self, groups: Sequence[Group]) -> list[float]:
        """Every rollout's v(all), in order. A reward has nothing to fall back on, so it raises."""
        self._rewards_are_values = True
        values: list[float] = []
        groups = [self._prepared(sendable(group)) for group in groups]
        replies = self._budget.ask(self.client.stream_values, groups)
        for group, reply in zip(groups, replies, strict=True):
            if isinstance(reply, CasiError):
                raise _naming(group, reply)
            values.extend(reply.tolist())
        return values

    def shape(
        self,
        groups: Sequence[Group],
        completions: Sequence[Completion],
        *,
        standardised: bool = True,
        training: bool = True,
    ) -> Shaped:
        """Credits a step's groups. `completions` has one entry for each rollout, in order.

        Pass `standardised=False` if the advantages were not divided by a standard deviation, so
        that the shifts take their unit. Pass `training=False` for a batch of an evaluation.
        """
        started = time.perf_counter()
        groups = with_turns(groups, completions)
        snapshots = [rollout.actions for group in groups for rollout in group.rollouts]
        owners = list(map(Completion.owners_in, completions, snapshots))
        self._guard.check_wiring(completions, snapshots, owners, self.find is not None)
        if training:
            self._guard.check_actions(completions, snapshots)
        groups = list(map(sendable, groups))
        snapshots = [rollout.actions for group in groups for rollout in group.rollouts]
        results, offsets = self._credited(groups)
        if training:
            self._trust.update([result for result in results if result])
        results, trust = self._trusted(groups, results, standardised)
        rollouts: list[RolloutResult | float] = []
        for group, result in zip(groups, results, strict=True):
            rollouts.extend(result.rollouts if result else _plain_advantages(group))
        actions = list(map(_credited_actions, snapshots, rollouts))
        if self.record:
            self.record.add_credit(groups, offsets, actions)
        statistics = {
            **credit_statistics(results),
            **token_statistics(rollouts, owners, completions),
            "trust": trust,
            "evaluator_calls": self._new_calls(),
            "seconds": time.perf_counter() - started,
        }
        if training:
            self._guard.check_values(rollouts, snapshots)
            self._trust.warn_if_lost(trust)
            if trust:
                self._guard.check_shaping(statistics["shaped_rollouts"])
        metrics = {f"casi/{name}": number for name, number in statistics.items()}
        return Shaped(rollouts, owners, metrics, actions)

    def shape_tokens(
        self,
        ids: Any,
        mask: Any,
        advantages: Any,
        *,
        groups: Any,
        tokenizer: Any = None,
        labels: Sequence[Labels] | None = None,
        scores: Any = None,
        rollouts: Any = None,
        split: Splitter | None = None,
        query: Sequence[str] | None = None,
        context: Sequence[Mapping[str, Any]] | None = None,
        standardised: bool = True,
        training: bool = True,
    ) -> Shaped:
        """Credits a step from its token ids: a turn found the masked text that follows it.

        Args:
            ids: Rows as lists, arrays or tensors, ragged or padded on either side.
            mask: 1 for the policy's tokens, and 0 for the prompt, tool output and padding.
            advantages: One for each row, as are `groups` and the other columns.
            groups: Rows with equal entries were sampled for one prompt.
            labels: What a row's passages are worth. Leave it out for a scorer or an evaluator.
            scores: In place of `tokenizer` and `labels`: the credit of each of a row's first turns.
            rollouts: A group's rows with equal entries are one episode.
            split: From one tool's output to its passages. By default the output is one passage.
            query: For a scorer or an evaluator. By default, the last message of the prompt.
        """
        started = time.perf_counter()
        if (tokenizer is None) == (scores is None) or (scores is not None and labels is not None):
            raise InvalidInputError(
                "pass either `tokenizer`, with any `labels`, or your own `scores` for the turns"
            )
        batch = TokenBatch(ids, mask, advantages, groups, rollouts)
        reader = None if tokenizer is None else self._reader_for(tokenizer)
        own_labels, own_scores = batch.column("labels", labels), batch.column("scores", scores)
        queries, contexts = batch.column("query", query), batch.column("context", context)

        def read(rows: list[TokenRow], episode: Episode) -> Completion:
            if reader is None:
                return scored(rows, [own_scores[row] for row in episode])
            completion = reader.read_outputs(rows, split)
            if labels is None:
                return completion
            label = labelled if split else labelled_outputs
            snapshot = label(completion.snapshot, own_labels[episode[-1]])
            return dataclasses.replace(completion, snapshot=snapshot)

        def query_of(row: int) -> str:
            return str(queries[row] or (reader.question_in(batch.rows[row]) if reader else ""))

        completions = batch.read(read)
        options = KEEP_ALL if reader is None else Options()
        grouped = batch.groups(completions, query_of, contexts.__getitem__, options)
        shaped = self.shape(grouped, completions, standardised=standardised, training=training)
        results, owners = batch.by_row(shaped.rollouts), batch.owners_by_row(shaped.owners)
        by_token = batch.advantages(results, owners)
        metrics = shaped.metrics | {"casi/seconds": time.perf_counter() - started}
        return Shaped(results, owners, metrics, batch.by_row(shaped.actions), by_token)

    def _reader_for(self, tokenizer: Any) -> CompletionReader:
        """A reader learns its tokenizer's vocabulary as it goes, so it is kept between steps."""
        if self._reader is None or self._reader.tokenizer is not tokenizer:
            self._reader = CompletionReader(tokenizer, self.find)
        return self._reader

    def _credited(self, groups: list[Group]) -> tuple[list[Result | None], list[int]]:
        """The groups' results (None to fall back), and their places in the record."""
        replies: list[Result | CasiError] = []
        try:
            groups = list(map(self._prepared, groups))
        except CasiError as error:  # the service was asked about its evaluator
            replies = [error] * len(groups)
        # Recorded first, so that a group that fails can be looked at.
        offsets = self.record.add_groups(groups) if self.record else []
        replies = replies or self._budget.ask(self.client.stream, list(map(self._sent, groups)))
        for group, reply in zip(groups, replies, strict=True):
            if isinstance(reply, CasiError) and not isinstance(reply, self._fall_back_on):
                raise _naming(group, reply)
        if failures := [reply for reply in replies if isinstance(reply, CasiError)]:
            message = "%d of %d groups keep their plain advantages: %r"
            _logger.warning(message, len(failures), len(groups), failures[-1])
        return [each if isinstance(each, Result) else None for each in replies], offsets

    def _trusted(
        self, groups: Sequence[Group], results: Sequence[Result | None], standardised: bool
    ) -> tuple[list[Result | None], float]:
        """The results with the shifts that the trainer applies, and the actions' mean trust."""
        by_turn = self._trust.by_turn()
        trusts = [
            [
                by_turn.take([a.turn or 0 for a in each.actions], mode="clip")
                for each in group.rollouts
            ]
            for group in groups
        ]
        advantages = list(map(_plain_advantages, groups))
        units = [1.0] * len(groups) if standardised else self._units.of(advantages)
        every = np.concatenate([[], *itertools.chain.from_iterable(trusts)])
        return [
            result and scaled(result, self._trust.sparing_leads(group, result, own), unit)
            for group, result, own, unit in zip(groups, results, trusts, units, strict=True)
        ], float(every.mean() if len(every) else by_turn[0])

    def _in_force(self, given: Options) -> Options:
        if given not in self._with_defaults:
            options = given.over(self._options)
            if not (options.backend or options.method):
                options = with_trainer_defaults(options, self._server.flags)
            self._with_defaults[given] = options
        return self._with_defaults[given]

    @functools.cached_property
    def _server(self) -> ServerInfo:
        return self.client.describe()

    def _prepared(self, group: Group) -> Group:
        """With the options in force, and for an agent, with a pool of all that it read."""
        are_scores = group.options is KEEP_ALL
        group = dataclasses.replace(group, options=self._in_force(group.options))
        if self.find and not has_turns(group):
            return group
        kind = self._kind(group)
        if are_scores and kind != "builtin":
            raise InvalidInputError(
                f"`scores` need the built-in evaluator, but the server would use its {kind}"
            )
        actions = (action for rollout in group.rollouts for action in rollout.actions)
        if kind == "builtin" and any(each.values is None and len(each.keys) for each in actions):
            raise InvalidInputError(
                "nothing says what a passage is worth; give `labels`, such as "
                "casi.HoldsAnswer(answers), or use a scorer or an evaluator"
            )
        return as_read(group, kind != "evaluator", keep_scores=self.find is not None)

    def _sent(self, group: Group) -> Group:
        """An agent's group, less what only the record needs.

        Its reward is for its answer, so one that is not v(all) is no mismatch. Its texts are long,
        and the built-in evaluator does not read them.
        """
        if self.find and not has_turns(group):
            return group
        is_builtin = self._kind(group) == "builtin"
        rollouts = [
            Rollout(
                [Action(a.key, a.keys, a.rank_scores, a.values, turn=a.turn) for a in each.actions]
                if is_builtin
                else each.actions,
                each.advantage,
                context=each.context,
                reward=each.reward if self._rewards_are_values else None,
            )
            for each in group.rollouts
        ]
        return dataclasses.replace(group, rollouts=rollouts)

    def _kind(self, group: Group) -> EvaluatorKind | None:
        return self._server.evaluators.get(group.options.evaluator or "", self._server).kind

    def _new_calls(self) -> int:
        """Since the last step. The client counts those for `values` too, which are often all."""
        before, self._calls_reported = self._calls_reported, self.client.evaluator_calls
        return self._calls_reported - before


def _credited_actions(
    snapshot: Sequence[Action], rollout: RolloutResult | float
) -> list[CreditedAction]:
    if not isinstance(rollout, RolloutResult):
        return [
            CreditedAction(str(each.key), _turn(each), None, float(rollout)) for each in snapshot
        ]
    rows = zip(snapshot, rollout.credits.tolist(), rollout.advantages.tolist(), strict=True)
    return [CreditedAction(str(each.key), _turn(each), *numbers) for each, *numbers in rows]


def _turn(action: Action) -> int | None:
    return None if action.turn is None else int(action.turn)


def _naming(group: Group, error: CasiError) -> CasiError:
    """The same error, saying which of the step's groups it is about."""
    if group.id:
        error.args = (f"group {group.id!r:.80}: {error}",)
    return error


def _plain_advantages(group: Group) -> list[float]:
    given = [rollout.advantage for rollout in group.rollouts if rollout.advantage is not None]
    if len(given) < len(group.rollouts):
        raise InvalidInputError(f"group {group.id!r:.80} has a rollout with no advantage")
    return given
