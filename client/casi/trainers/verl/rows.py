"""Puts verl's rows back into rollouts and groups, and their credit back into rows."""

from __future__ import annotations

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from casi.groups import Group, Rollout
from casi.labels import Labels, labelled
from casi.results import RolloutResult
from casi.tokens import Completion, CompletionReader, batch_advantages
from casi.tools import ToolCalls
from casi.trainers import prompts
from casi.trainers.record import CreditedAction, group_id
from casi.trainers.shaper import Shaper
from casi.trainers.verl.rewards import carried_group

CALLS = "casi_calls"
"""The extra field in which an agent loop leaves a row's `casi.ToolCalls`."""


@dataclass(frozen=True)
class Job:
    """What the user's file defines. The functions take a row of the dataset, and serve an agent."""

    shaper: Shaper
    labels: Callable[[prompts.Row], Labels] | None = None
    query: Callable[[prompts.Row], str] = lambda row: prompts.last_message(row["raw_prompt"])
    context: Callable[[prompts.Row], Mapping[str, str]] = lambda _: {}


@dataclass(frozen=True, slots=True, eq=False)
class Row:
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


@dataclass(frozen=True, slots=True, eq=False)
class ShapedRow:
    advantages: NDArray[np.float32]
    group: str
    actions: list[CreditedAction]
    """Those of the row's whole rollout."""


def shape_rows(
    job: Job, reader: CompletionReader, rows: Sequence[Row], step: int, standardised: bool = True
) -> tuple[dict[str, ShapedRow], dict[str, float]]:
    """Each row's credit, by key, and the step's metrics. Rows may be in any order."""
    groups, rollouts, completions = [], [], []
    for uid, sessions in _rollouts_by_uid(rows).items():
        read = [_read(reader, each, with_calls=not job.shaper.find) for each in sessions]
        groups.append(_group(job, group_id("train", step, uid), sessions, read))
        rollouts += [(groups[-1].id, each) for each in sessions]
        completions += read
    shaped = job.shaper.shape(groups, completions, standardised=standardised)
    credit = zip(rollouts, shaped.rollouts, shaped.owners, shaped.actions, strict=True)
    return {
        key: ShapedRow(advantages, group, actions)
        for (group, rollout), result, owners, actions in credit
        for key, advantages in _spread(rollout, result, owners).items()
    }, shaped.metrics


def _rollouts_by_uid(rows: Sequence[Row]) -> dict[str, list[list[Row]]]:
    """Sorted, so that neither credit nor the record depends on how verl balanced the batch."""
    sessions: dict[str, dict[int, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for row in sorted(rows, key=_place):
        uid, session, _ = _place(row)
        sessions[uid][session].append(row)
    return {uid: list(each.values()) for uid, each in sessions.items()}


def _place(row: Row) -> tuple[str, int, int]:
    uid, session, index = row.key.rsplit("_", 2)
    return uid, int(session), int(index)


def _group(job: Job, label: str, rollouts: list[list[Row]], read: list[Completion]) -> Group:
    if job.shaper.find:  # a rollout's reward, and its snapshot with it, belongs to its last row
        carried = [carried_group(rows[-1].extra_fields, rows[-1].key) for rows in rollouts]
        group = Group([each.rollouts[0] for each in carried], query=carried[0].query)
    else:
        source = rollouts[0][0].source
        snapshots = [completion.snapshot for completion in read]
        if job.labels:
            labels = job.labels(source)
            snapshots = [labelled(snapshot, labels) for snapshot in snapshots]
        unscored = list(map(Rollout, snapshots))
        context = prompts.as_strings(job.context(source))
        group = Group(unscored, query=job.query(source), context=context)
    return dataclasses.replace(
        group, rollouts=list(map(_scored, group.rollouts, rollouts)), id=label
    )


def _scored(rollout: Rollout, rows: list[Row]) -> Rollout:
    # verl keeps the advantage only on the tokens that train. With none, it has no effect.
    kept = np.concatenate([row.advantages[row.trained == 1] for row in rows])
    advantage = float(kept[0]) if len(kept) else 0.0
    return dataclasses.replace(rollout, advantage=advantage, reward=rows[-1].reward)


def _read(reader: CompletionReader, rows: list[Row], with_calls: bool) -> Completion:
    calls = ToolCalls(
        dataclasses.replace(call, position=start + call.position)
        for row, start in zip(rows, _starts(rows), strict=True)
        for call in row.extra_fields.get(CALLS, ())
    )
    return reader.read(
        _joined([row.ids for row in rows]),
        _joined([row.written for row in rows]),
        calls=calls if with_calls else None,
        prompt_ids=rows[0].prompt_ids,
    )


def _spread(
    rows: list[Row], result: RolloutResult | float, owners: NDArray[np.int64]
) -> dict[str, NDArray[np.float32]]:
    [joined] = batch_advantages([result], [owners], [_joined([row.trained for row in rows])])
    starts = zip(rows, _starts(rows), strict=True)
    return {row.key: joined[start : start + len(row.ids)] for row, start in starts}


def _joined(columns: list[NDArray[np.int64]]) -> NDArray[np.int64]:
    """A rollout's rows as one, with a masked token between them, so that each starts a new turn."""
    return np.concatenate([np.append(column, 0) for column in columns])[:-1]


def _starts(rows: list[Row]) -> list[int]:
    """Where each row starts in `_joined`."""
    return list(itertools.accumulate((len(row.ids) + 1 for row in rows[:-1]), initial=0))
