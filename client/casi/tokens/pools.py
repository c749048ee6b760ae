"""Makes an agent's pool what it read: every passage once, in order, with no cut-off."""

from __future__ import annotations

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from casi.groups import Action, Group, Rollout
from casi.keys import key_strings
from casi.options import Options
from casi.retrieval import texts_of

KEEP_ALL = Options(fusion="none", top_k=2**31 - 1, discount="none")
_UNFUSED = Options(fusion="none")


def as_read(group: Group, takes_top_k: bool, *, keep_scores: bool = False) -> Group:
    """Unless the job chose a `fusion`, a pool has each passage once, in the order first read.

    So a repeated search leaves the pool as it was, and the tool need not return scores. With
    `keep_scores`, a rollout that gives them all keeps them. A user's evaluator takes no `top_k`.
    The rollouts and actions are copies.
    """
    rollouts = []
    for rollout in group.rollouts:
        actions = _with_distinct_snippets(rollout.actions)
        scored = keep_scores and all(a.rank_scores is not None for a in actions if len(a.keys))
        if not (group.options.fusion or scored):
            _rank_as_read(actions)
        rollouts.append(
            Rollout(actions, rollout.advantage, context=rollout.context, reward=rollout.reward)
        )
    options = group.options.over(KEEP_ALL if takes_top_k else _UNFUSED)
    return dataclasses.replace(group, rollouts=rollouts, options=options)


def _rank_as_read(actions: list[Action]) -> None:
    scores: dict[Any, float] = defaultdict(itertools.count(-1.0, -1.0).__next__)
    for action in actions:
        action.rank_scores = list(map(scores.__getitem__, action.keys))


def _with_distinct_snippets(given: Sequence[Action]) -> list[Action]:
    """Copies in which a key has one text, though search engines cut a text to suit the query.

    A further snippet becomes the candidate `KEY#2`, worth what it adds to the earlier ones' value.
    """
    actions = [
        Action(a.key, key_strings(a.keys), a.rank_scores, a.values, a.texts, a.payloads, a.turn)
        for a in given
    ]
    keys = [key for action in actions for key in action.keys]
    if (distinct := len(set(keys))) == len(keys):
        return actions
    columns = [list(zip(a.keys, texts_of(a), _values(a), strict=True)) for a in actions]
    candidates = dict.fromkeys(itertools.chain.from_iterable(columns))
    if distinct == len(candidates):
        return actions
    earlier: dict[Any, list[float]] = {}
    renamed = {}
    for key, text, value in candidates:
        values = earlier.setdefault(key, [])
        further = (f"{key}#{len(values) + 1}", max(value - max(values), 0.0)) if values else None
        renamed[key, text, value] = further or (key, value)
        values.append(value)
    for action, column in zip(actions, columns, strict=True):
        action.keys = [renamed[each][0] for each in column]
        action.values = None if action.values is None else [renamed[each][1] for each in column]
    return actions


def _values(action: Action) -> Any:
    values: Any = [0.0] * len(action.keys) if action.values is None else action.values
    return values.tolist() if isinstance(values, np.ndarray) else map(float, values)
