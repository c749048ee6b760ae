"""Credits verl's rows, which come in any order, as the episodes and groups that they belong to."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from casi.labels import Labels
from casi.options import Options
from casi.tokens import Completion, CompletionReader
from casi.tokens.outputs import Splitter
from casi.tokens.turns import TokenRow
from casi.tools import ToolCall
from casi.trainers import prompts
from casi.trainers.episodes import Episode, TokenBatch, with_values
from casi.trainers.record import CreditedAction, group_id
from casi.trainers.shaper import Shaper
from casi.trainers.verl.rewards import carried_group

CALLS = "casi_calls"
"""The extra field in which an agent loop leaves a row's `casi.ToolCalls`."""


@dataclass(frozen=True)
class CreditFile:
    """What the user's file defines. All but `split` take a row of the dataset."""

    shaper: Shaper
    labels: Callable[[prompts.Row], Labels] | None = None
    query: Callable[[prompts.Row], str] = lambda row: prompts.last_message(row["raw_prompt"])
    context: Callable[[prompts.Row], Mapping[str, str]] = lambda _: {}
    split: Splitter | None = None


@dataclass(frozen=True, slots=True, eq=False)
class LoopOutput:
    """One output of an agent loop, with the advantages that verl gave it."""

    key: str
    """As "{uid}_{session}_{index}". A group shares the uid, and a rollout the session too."""
    ids: NDArray[np.int64]
    written: NDArray[np.int64]
    """1 for the policy's tokens, and 0 for tool output."""
    trained: NDArray[np.int64]
    """As `written`, less the tokens that rollout correction rejected."""
    advantages: NDArray[np.float32]
    reward: float
    extra_fields: Mapping[str, Any]
    prompt_ids: Sequence[int] = ()
    source: prompts.Row = field(default_factory=dict)
    """The row of the dataset."""

    @property
    def place(self) -> tuple[str, int, int]:
        uid, session, index = self.key.rsplit("_", 2)
        return uid, int(session), int(index)


@dataclass(frozen=True, slots=True, eq=False)
class ShapedRow:
    advantages: NDArray[np.float32]
    group: str
    actions: list[CreditedAction]
    """Those of the row's whole rollout."""


def shape_rows(
    job: CreditFile,
    reader: CompletionReader,
    rows: Sequence[LoopOutput],
    step: int,
    standardised: bool = True,
) -> tuple[dict[str, ShapedRow], dict[str, float]]:
    """Each row's credit, by key, and the step's metrics."""
    # Sorted, so that neither credit nor the record depends on how verl balanced the batch.
    rows = sorted(rows, key=lambda row: row.place)
    names = [group_id("train", step, row.place[0]) for row in rows]
    batch = _batch(rows, names)
    has_calls = any(CALLS in row.extra_fields for row in rows)
    queries, contexts = {}, {}

    def read(tokens: list[TokenRow], episode: Episode) -> Completion:
        last = rows[episode[-1]]  # a rollout's reward, and any snapshot with it, is its last row's
        if job.shaper.find:
            carried = carried_group(last.extra_fields, last.key)
            queries[episode[0]], contexts[episode[-1]] = carried.query, carried.rollouts[0].context
            completion, snapshot = reader.read_rows(tokens), carried.rollouts[0].actions
            return dataclasses.replace(completion, snapshot=snapshot)
        queries[episode[0]] = job.query(last.source)
        contexts[episode[-1]] = job.context(last.source)
        calls = _calls([rows[row] for row in episode]) if has_calls else None
        completion = reader.read_rows(tokens, calls, split=job.split)
        return with_values(completion, job.labels(last.source)) if job.labels else completion

    completions, rewards = batch.read(read), [row.reward for row in rows]
    groups = batch.groups(completions, queries.__getitem__, contexts.get, Options(), rewards)
    shaped = batch.by_row(job.shaper.shape(groups, completions, standardised=standardised))
    credit = zip(rows, shaped.advantages, names, shaped.actions, strict=True)
    return {
        row.key: ShapedRow(advantages[len(row.prompt_ids) :] * (row.trained == 1), name, actions)
        for row, advantages, name, actions in credit
    }, shaped.metrics


def _batch(rows: Sequence[LoopOutput], groups: list[str]) -> TokenBatch:
    """With the prompts, in which a rollout of several rows has its tools' output."""
    rollouts = [row.place[:2] for row in rows]
    # verl keeps the advantage only on the tokens that train. With none, it has no effect.
    plain = dict.fromkeys(rollouts, 0.0)
    for row, rollout in zip(rows, rollouts, strict=True):
        if row.trained.any():
            plain[rollout] = float(row.advantages[row.trained.argmax()])
    ids = [np.concatenate([np.asarray(row.prompt_ids, np.int64), row.ids]) for row in rows]
    mask = [np.concatenate([np.zeros(len(row.prompt_ids), bool), row.written]) for row in rows]
    return TokenBatch(ids, mask, [plain[each] for each in rollouts], groups, rollouts)


def _calls(rows: list[LoopOutput]) -> Iterator[ToolCall]:
    """With their positions in the rows' prompts and responses laid end to end."""
    start = 0
    for row in rows:
        start += len(row.prompt_ids)
        for call in row.extra_fields.get(CALLS, ()):
            yield dataclasses.replace(call, position=start + call.position)
        start += len(row.ids)
