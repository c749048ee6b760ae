"""Carries a rollout's snapshot from verl's reward function to its trainer."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from casi.errors import InvalidInputError
from casi.files import group_to_json
from casi.files.schema import group_from_json
from casi.groups import Action, Group, Rollout
from casi.labels import HoldsAnswer, labelled, paid_by
from casi.retrieval import sendable
from casi.trainers.shaper import Shaper

KEY = "casi"


def reward(
    score: float,
    snapshot: Sequence[Action],
    *,
    query: str = "",
    context: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """What a reward function returns. Call it for every rollout, with or without actions."""
    group = _alone(snapshot, query, context)
    if labels := paid_by(snapshot):  # the trainer pays them again, once it knows the turns
        group.context = {"answers": json.dumps(labels.answers)}
    # A string, because verl's validation takes the mean of any other extra.
    return {"score": float(score), KEY: group_to_json(group).decode()}


def value_reward(
    shaper: Shaper,
    snapshot: Sequence[Action],
    *,
    query: str = "",
    context: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """As `reward`, with the snapshot's v(all) as the score."""
    [value] = shaper.values([_alone(snapshot, query, context)])
    return reward(value, snapshot, query=query, context=context)


def carried_group(extra_fields: Mapping[str, Any], row: str) -> Group:
    """The group of one rollout that `reward` left in a row's extra fields."""
    packed = extra_fields.get("reward_extra_info", {}).get(KEY)
    if not isinstance(packed, str):
        raise InvalidInputError(
            f"row {row!r} has no snapshot; the reward function must return "
            "casi.trainers.verl.reward(...) or value_reward(...) for every rollout"
        )
    group = group_from_json(packed)
    if group is None or len(group.rollouts) != 1:
        raise InvalidInputError(
            f"row {row!r}: the reward extra {KEY!r} is not a snapshot with finite numbers"
        )
    if "answers" in group.context:
        [rollout], labels = group.rollouts, HoldsAnswer(json.loads(group.context["answers"]))
        rollout.actions = labelled(rollout.actions, labels)
    return group


def _alone(snapshot: Sequence[Action], query: str, context: Mapping[str, str] | None) -> Group:
    return sendable(Group([Rollout(snapshot, context=context or {})], query=query))
