"""Matches an agent's snapshots to their transcripts: the turns, and what each one showed."""

from __future__ import annotations

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Sequence

from casi.errors import InvalidInputError
from casi.groups import Action, Group
from casi.tokens import Completion
from casi.tokens.shown import retrieved_as_shown


def with_turns(groups: Sequence[Group], completions: Sequence[Completion]) -> list[Group]:
    """Where any of a group's rollouts has tool output, all of its actions are given turns."""
    rollouts = sum(len(group.rollouts) for group in groups)
    if rollouts != len(completions):
        raise InvalidInputError(f"{len(completions)} completions, for {rollouts} rollouts")
    each = iter(completions)
    return [_with_turns(g, list(itertools.islice(each, len(g.rollouts)))) for g in groups]


def as_played(actions: Sequence[Action], completion: Completion) -> Sequence[Action]:
    """A snapshot in the order of its turns, with only what the policy was shown in each.

    Its own turns are kept. An action with no tokens joins the one listed before it.
    """
    if completion.turns is None:
        return actions
    has_own = any(action.turn is not None for action in actions)
    if has_own and not completion.shown:
        return actions
    written = dict(zip(completion.places_in(actions), completion.turns, strict=True))
    turn, by_turn = 0, defaultdict(list)
    for index, action in enumerate(actions):
        turn = written.get(index, turn)
        by_turn[turn].append(action if has_own else dataclasses.replace(action, turn=turn))
    shown = dict(enumerate(completion.shown))
    played = [a for n in sorted(by_turn) for a in retrieved_as_shown(by_turn[n], shown.get(n, ""))]
    return sorted(played, key=lambda action: action.turn or 0)


def has_turns(group: Group) -> bool:
    return any(each.turn is not None for rollout in group.rollouts for each in rollout.actions)


def _with_turns(group: Group, completions: Sequence[Completion]) -> Group:
    if all(completion.turns is None for completion in completions):
        return group
    rollouts = [
        dataclasses.replace(rollout, actions=_in_turns(as_played(rollout.actions, completion)))
        for rollout, completion in zip(group.rollouts, completions, strict=True)
    ]
    return dataclasses.replace(group, rollouts=rollouts)


def _in_turns(actions: Sequence[Action]) -> Sequence[Action]:
    if any(action.turn is not None for action in actions):
        return actions
    return [dataclasses.replace(action, turn=0) for action in actions]
