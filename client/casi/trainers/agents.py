"""Gives an agent's actions the turns in which they were written."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence

from casi.errors import InvalidInputError
from casi.groups import Action, Group
from casi.tokens import Completion


def with_turns(groups: Sequence[Group], completions: Sequence[Completion]) -> list[Group]:
    """Where any of a group's rollouts has tool output, all of its actions are given turns."""
    rollouts = sum(len(group.rollouts) for group in groups)
    if rollouts != len(completions):
        raise InvalidInputError(f"{len(completions)} completions, for {rollouts} rollouts")
    each = iter(completions)
    return [_with_turns(g, list(itertools.islice(each, len(g.rollouts)))) for g in groups]


def has_turns(group: Group) -> bool:
    return any(each.turn is not None for rollout in group.rollouts for each in rollout.actions)


def _with_turns(group: Group, completions: Sequence[Completion]) -> Group:
    if all(completion.turns is None for completion in completions):
        return group
    rollouts = [
        dataclasses.replace(rollout, actions=_in_turns(rollout.actions, completion))
        for rollout, completion in zip(group.rollouts, completions, strict=True)
    ]
    return dataclasses.replace(group, rollouts=rollouts)


def _in_turns(actions: Sequence[Action], completion: Completion) -> Sequence[Action]:
    """A snapshot's own turns are kept. An action with no tokens joins the one listed before it."""
    if any(action.turn is not None for action in actions):
        return actions
    written = dict(zip(completion.places_in(actions), completion.turns or itertools.repeat(0)))  # noqa: B905
    turn, placed = 0, []
    for index, action in enumerate(actions):
        turn = written.get(index, turn)
        placed.append(dataclasses.replace(action, turn=turn))
    return sorted(placed, key=lambda action: action.turn or 0)
