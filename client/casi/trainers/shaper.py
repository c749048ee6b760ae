"""What every trainer does with a step's groups: check, record and credit them, and count."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

from casi.client import Client
from casi.errors import CasiError, InvalidInputError
from casi.groups import Group
from casi.labels import Labels
from casi.options import Options
from casi.tokens import Completion, CompletionReader, Finder
from casi.tokens.outputs import Splitter
from casi.tokens.pools import KEEP_ALL
from casi.trainers.agents import with_turns
from casi.trainers.episodes import Shaped, TokenBatch, scored
from casi.trainers.guard import Guard
from casi.trainers.record import Record, credited_actions
from casi.trainers.scale import Scale
from casi.trainers.service import JobService
from casi.trainers.statistics import credit_statistics, token_statistics
from casi.trainers.trust import Trust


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
        self._service = JobService(
            client, options or Options(), find is not None, fall_back_on, wait_for_budget
        )
        self._reader: CompletionReader | None = None
        self._guard = Guard(patience)
        self._trust = Trust(trust, patience)
        self._scale = Scale(self._trust)

    def values(self, groups: Sequence[Group]) -> list[float]:
        """Every rollout's v(all), in order. A reward has nothing to fall back on, so it raises."""
        return self._service.values(groups)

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
        are_scores = any(each.origin == "scores" for each in completions)
        results, offsets = self._service.credit(groups, self.record, are_scores)
        if training:
            self._trust.update([result for result in results if result])
        rollouts, trust = self._scale.applied(groups, results, standardised)
        actions = list(map(credited_actions, snapshots, rollouts))
        if self.record:
            self.record.add_credit(groups, offsets, actions)
        statistics = {
            **credit_statistics(results, rollouts),
            **token_statistics(rollouts, owners, completions),
            "trust": trust,
            "evaluator_calls": self._service.new_calls(),
            "seconds": time.perf_counter() - started,
        }
        if training:
            if not are_scores:  # they may be penalties, which a policy learns to avoid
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
        queries, contexts = batch.column("query", query), batch.column("context", context)
        reader = None if tokenizer is None else self._reader_for(tokenizer)

        def query_of(row: int) -> str:
            return str(queries[row] or (reader.question_in(batch.rows[row]) if reader else ""))

        if reader:
            completions = batch.read(lambda rows, _: reader.read_outputs(rows, split))
        else:
            by_row = batch.column("scores", scores)
            completions = batch.read(lambda rows, own: scored(rows, [by_row[row] for row in own]))
        if labels is not None:
            completions = batch.with_values(completions, batch.column("labels", labels).__getitem__)
        options = Options() if reader else KEEP_ALL
        grouped = batch.groups(completions, query_of, contexts.__getitem__, options)
        shaped = self.shape(grouped, completions, standardised=standardised, training=training)
        shaped = batch.by_row(shaped)
        shaped.metrics["casi/seconds"] = time.perf_counter() - started
        return shaped

    def _reader_for(self, tokenizer: Any) -> CompletionReader:
        """A reader learns its tokenizer's vocabulary as it goes, so it is kept between steps."""
        if self._reader is None or self._reader.tokenizer is not tokenizer:
            self._reader = CompletionReader(tokenizer, self.find)
        return self._reader
