"""Prepares an agent's groups for the service: their turns, and pools of all that it read."""

from __future__ import annotations

import dataclasses
import itertools
import logging
from collections.abc import Sequence
from typing import Any

from casi.client import Client
from casi.errors import InvalidInputError
from casi.groups import Action, Group, Rollout
from casi.options import Options
from casi.results import Result
from casi.tokens import Completion

_logger = logging.getLogger(__name__)

_KEEP_ALL = Options(top_k=2**31 - 1, discount="none")


def with_turns(group: Group, completions: Sequence[Completion]) -> Group:
    """If any rollout has tool output, every action is given the turn in which it was written."""
    if all(completion.turns is None for completion in completions):
        return group
    rollouts = [
        dataclasses.replace(rollout, actions=_in_turns(rollout.actions, completion))
        for rollout, completion in zip(group.rollouts, completions, strict=True)
    ]
    return dataclasses.replace(group, rollouts=rollouts)


def has_turns(group: Group) -> bool:
    return any(each.turn is not None for rollout in group.rollouts for each in rollout.actions)


class AgentPools:
    """An agent reads every result of every call, so by default nothing is fused or cut off."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._filled: dict[Options, Options] = {}
        self._has_warned = False

    def as_read(self, group: Group) -> Group:
        """Unless the job chose a `fusion`, a pool has each passage once, in the order first read.

        So a repeated search leaves the pool as it was, and the tool need not return scores.
        """
        options, rollouts = group.options, []
        for rollout in group.rollouts:
            actions = _with_distinct_snippets(rollout.actions)
            actions = actions if options.fusion else _in_reading_order(actions)
            rollouts.append(dataclasses.replace(rollout, actions=actions))
        if options not in self._filled:
            cut_off = _KEEP_ALL if self._takes_top_k(options) else Options()
            self._filled[options] = options.over(dataclasses.replace(cut_off, fusion="none"))
        return dataclasses.replace(group, rollouts=rollouts, options=self._filled[options])

    def warn_if_cut_off(self, group: Group, result: Result) -> None:
        """For a job with a finder, whose `top_k` is the server's and may also define its reward."""
        top_k = result.options.top_k
        if self._has_warned or group.options.top_k or not top_k or not has_turns(group):
            return
        read = max(len({key for a in each.actions for key in a.keys}) for each in group.rollouts)
        self._has_warned = read > top_k
        if read > top_k and self._takes_top_k(group.options):
            message = "An agent read %d candidates, but only the best %d earn credit; set top_k"
            _logger.warning(message, read, top_k)

    def _takes_top_k(self, options: Options) -> bool:
        """Only the built-in evaluator does. A plan costs no call, and waits out an outage."""
        try:
            self._client.plan(Group([Rollout([], 0.0)], options=options.over(_KEEP_ALL)))
        except InvalidInputError:
            return False
        return True


def _in_reading_order(actions: Sequence[Action]) -> list[Action]:
    keys = [list(map(str, action.keys)) for action in actions]
    first_read = dict.fromkeys(itertools.chain.from_iterable(keys))
    score = dict(zip(first_read, itertools.count(-1.0, -1.0))).__getitem__
    return [
        dataclasses.replace(action, rank_scores=list(map(score, each)))
        for action, each in zip(actions, keys, strict=True)
    ]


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


def _with_distinct_snippets(actions: Sequence[Action]) -> list[Action]:
    """Search engines cut a document's text to suit the query, but a key may have only one text.

    A further snippet becomes the candidate `KEY#2`, worth what it adds to the earlier ones' value.
    """
    columns = [list(zip(map(str, a.keys), _texts(a), _values(a), strict=True)) for a in actions]
    candidates = dict.fromkeys(itertools.chain.from_iterable(columns))
    if len({key for key, _, _ in candidates}) == len(candidates):
        return list(actions)
    earlier: dict[str, list[float]] = {}
    renamed = {}
    for key, text, value in candidates:
        values = earlier.setdefault(key, [])
        further = (f"{key}#{len(values) + 1}", max(value - max(values), 0.0)) if values else None
        renamed[key, text, value] = further or (key, value)
        values.append(value)
    return [
        dataclasses.replace(
            action,
            keys=[renamed[each][0] for each in column],
            values=None if action.values is None else [renamed[each][1] for each in column],
        )
        for action, column in zip(actions, columns, strict=True)
    ]


def _texts(action: Action) -> Any:
    return [None] * len(action.keys) if action.texts is None else action.texts


def _values(action: Action) -> Any:
    return [0.0] * len(action.keys) if action.values is None else map(float, action.values)
