"""Makes an agent's pool what it read: every passage once, in order, with no cut-off."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from casi.groups import Action, Group
from casi.keys import key_strings
from casi.options import Options

KEEP_ALL = Options(fusion="none", top_k=2**31 - 1, discount="none")
_UNFUSED = Options(fusion="none")


def as_read(group: Group, takes_top_k: bool, *, keep_scores: bool = False) -> Group:
    """Unless the job chose a `fusion`, a pool has each passage once, in the order first read.

    So a repeated search leaves the pool as it was, and the tool need not return scores. With
    `keep_scores`, a rollout that gives them all keeps them. A user's evaluator takes no `top_k`.
    """
    rollouts = []
    for rollout in group.rollouts:
        actions = _with_distinct_snippets(rollout.actions)
        scored = keep_scores and all(a.rank_scores is not None for a in actions if len(a.keys))
        actions = actions if group.options.fusion or scored else _in_reading_order(actions)
        rollouts.append(dataclasses.replace(rollout, actions=actions))
    options = group.options.over(KEEP_ALL if takes_top_k else _UNFUSED)
    return dataclasses.replace(group, rollouts=rollouts, options=options)


def _in_reading_order(actions: Sequence[Action]) -> list[Action]:
    keys = [key_strings(action.keys) for action in actions]
    first_read = dict.fromkeys(itertools.chain.from_iterable(keys))
    score = dict(zip(first_read, itertools.count(-1.0, -1.0))).__getitem__
    return [
        Action(a.key, each, list(map(score, each)), a.values, a.texts, a.payloads, a.turn)
        for a, each in zip(actions, keys, strict=True)
    ]


def _with_distinct_snippets(actions: Sequence[Action]) -> list[Action]:
    """Search engines cut a document's text to suit the query, but a key may have only one text.

    A further snippet becomes the candidate `KEY#2`, worth what it adds to the earlier ones' value.
    """
    columns = [list(zip(key_strings(a.keys), _texts(a), _values(a), strict=True)) for a in actions]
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
