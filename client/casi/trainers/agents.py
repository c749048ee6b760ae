"""Matches an agent's snapshots to their transcripts: the turns, and what each one showed."""

from __future__ import annotations

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Sequence

from casi.errors import InvalidInputError
from casi.groups import Action, Group
from casi.labels import labelled, paid_by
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

    Its own turns are kept. An action with no tokens joins the one listed before it. Answers that
    were paid before all this was known are paid again.
    """
    if completion.turns is None:
        return actions
    has_own = _has_turns(actions)
    if has_own and not completion.shown:
        return actions
    written = dict(zip(completion.places_in(actions), completion.turns, strict=True))
    turn, by_turn = 0, defaultdict(list)
    for index, action in enumerate(actions):
        turn = written.get(index, turn)
        by_turn[turn].append(action if has_own else dataclasses.replace(action, turn=turn))
    shown = dict(enumerate(completion.shown))
    played = [a for n in sorted(by_turn) for a in retrieved_as_shown(by_turn[n], shown.get(n, ""))]
    played.sort(key=lambda action: action.turn or 0)
    labels = paid_by(actions)
    return labelled(played, labels) if labels else played


def has_turns(group: Group) -> bool:
    return any(_has_turns(rollout.actions) for rollout in group.rollouts)


def _with_turns(group: Group, completions: Sequence[Completion]) -> Group:
    if all(completion.turns is None for completion in completions):
        return group
    rollouts = []
    for rollout, completion in zip(group.rollouts, completions, strict=True):
        actions = as_played(rollout.actions, completion)
        if not _has_turns(actions):
            actions = [dataclasses.replace(action, turn=0) for action in actions]
        is_same = actions is rollout.actions
        rollouts.append(rollout if is_same else dataclasses.replace(rollout, actions=actions))
    return dataclasses.replace(group, rollouts=rollouts)


def _has_turns(actions: Sequence[Action]) -> bool:
    return any(action.turn is not None for action in actions)
