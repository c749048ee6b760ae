"""Puts verl's rows back into rollouts and groups, and their credit back into rows."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from casi.groups import Group, Rollout
from casi.results import RolloutResult
from casi.tokens import Completion, CompletionReader, batch_advantages
from casi.trainers.shaper import Shaper
from casi.trainers.verl.rewards import carried_group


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


def shape_rows(
    shaper: Shaper, reader: CompletionReader, rows: Sequence[Row], step: int
) -> tuple[dict[str, NDArray[np.float32]], dict[str, float]]:
    """Each row's token advantages, by key, and the step's metrics. Rows may be in any order."""
    by_uid = _rollouts_by_uid(rows)
    groups = [_group(f"train-{step}/{uid}", each) for uid, each in by_uid.items()]
    rollouts = [rollout for each in by_uid.values() for rollout in each]
    shaped = shaper.shape(groups, [_read(reader, rollout) for rollout in rollouts])
    advantages = {}
    for rollout, result, owners in zip(rollouts, shaped.rollouts, shaped.owners, strict=True):
        advantages.update(_spread(rollout, result, owners))
    return advantages, shaped.metrics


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


def _group(label: str, rollouts: list[list[Row]]) -> Group:
    # A rollout's reward, and its snapshot with it, belongs to its last row.
    carried = [carried_group(rows[-1].extra_fields, rows[-1].key) for rows in rollouts]
    sent = [_scored(each.rollouts[0], rows) for each, rows in zip(carried, rollouts, strict=True)]
    return Group(sent, id=label, query=carried[0].query)


def _scored(rollout: Rollout, rows: list[Row]) -> Rollout:
    # verl keeps the advantage only on the tokens that train. With none, it has no effect.
    kept = np.concatenate([row.advantages[row.trained == 1] for row in rows])
    advantage = float(kept[0]) if len(kept) else 0.0
    return dataclasses.replace(rollout, advantage=advantage, reward=rows[-1].reward)


def _read(reader: CompletionReader, rows: list[Row]) -> Completion:
    return reader.read(_joined([row.ids for row in rows]), _joined([row.written for row in rows]))


def _spread(
    rows: list[Row], result: RolloutResult | float, owners: NDArray[np.int64]
) -> dict[str, NDArray[np.float32]]:
    [joined] = batch_advantages([result], [owners], [_joined([row.trained for row in rows])])
    parts = np.split(joined, np.cumsum([len(row.ids) + 1 for row in rows[:-1]], dtype=int))
    return {row.key: part[:-1] for row, part in zip(rows, parts, strict=True)}


def _joined(columns: list[NDArray[np.int64]]) -> NDArray[np.int64]:
    """A rollout's rows as one, each followed by a masked token, so that no action straddles two."""
    return np.concatenate([np.append(column, 0) for column in columns])
