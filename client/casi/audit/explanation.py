"""One rollout in full: who found what, what was kept, and what each subset is worth."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

import numpy as np

from casi.audit.rollouts import CaseRollout, Rollouts
from casi.audit.waste import Kinds
from casi.client import Client
from casi.errors import CasiError
from casi.groups import Action
from casi.results import RankedPool
from casi.trainers.trust import TRAINER_DEFAULTS

READABLE_ACTIONS = 6  # more have too many subsets to show them all
_MOST_SHOWN = 30
_TEXT_SHOWN = 200
_SHOWN_PAST_THE_CUT = 4


@dataclass(frozen=True)
class PooledCandidate:
    key: str
    found_by: list[bool]
    value: float | None
    kept: bool | None
    """None if unknown. A user's evaluator is said to keep what it gives a gain."""
    gain: float | None


@dataclass(frozen=True)
class ExplainedAction:
    found: str
    """The start of its best candidate's text, or its candidates' keys."""
    kinds: list[str]
    """Those of `measures.ActionKinds` that it is."""
    advantage: float
    """Under a `Shaper`'s defaults, with full trust."""


@dataclass(frozen=True)
class Explanation:
    group: str
    query: str
    rollout: int
    actions: list[str]
    turns: list[int] | None
    walk: list[ExplainedAction]
    advantage: float
    value: float
    singleton_cosine: float
    """With Shapley."""
    credits: dict[str, list[float]]
    """By rule."""
    subset_values: list[float] | None
    candidates: list[PooledCandidate]
    """The first few, in the order of the pool of all actions."""
    candidate_count: int


class Explainer:
    """Explains the readable rollout where `singleton` is least like Shapley, of those asked for.

    For an agent they are the same, and it takes one that has both useful and wasted searches.
    """

    def __init__(self, group_id: str | None, index: int | None) -> None:
        self._group_id, self._index = group_id, index
        self._best: tuple[float, ...] = ()
        self.example: Explanation | None = None
        self.failure = "none with an action has that group id and index"

    def consider(self, rollouts: Rollouts, kinds: Kinds, client: Client) -> None:
        """The pool is fetched now, while the server's cache still has its gains."""
        shapley, singleton = (rollouts.credits[rule] for rule in ("shapley", "singleton"))
        cosines = rollouts.cosine(rollouts.direction(shapley), rollouts.direction(singleton))
        ranks = zip(
            ((rollouts.counts > 1) & (rollouts.counts <= READABLE_ACTIONS)).tolist(),
            np.nan_to_num(-cosines.round(6), nan=-2).tolist(),
            (rollouts.sums(kinds["wasted"]) * rollouts.sums(~kinds["wasted"])).tolist(),
            (rollouts.sums(np.abs(shapley)) * rollouts.scale).tolist(),
            strict=True,
        )
        wanted = [
            (rank, -number)
            for number, (row, rank) in enumerate(zip(rollouts.rows, ranks, strict=True))
            if self._group_id in (None, row.case.group.id) and self._index in (None, row.number)
        ]
        if wanted and (best := max(wanted))[0] > self._best:
            try:
                self.example = _explain(rollouts, kinds, -best[1], cosines[-best[1]], client)
                self._best = best[0]
            except CasiError as error:  # hours of calls are not lost for want of an example
                self.failure = str(error)


def _explain(
    rollouts: Rollouts, kinds: Kinds, number: int, cosine: float, client: Client
) -> Explanation:
    row = rollouts.rows[number]
    result = row.case.results["shapley"]
    group = row.case.group
    (pool,) = client.pools(dataclasses.replace(group, rollouts=[group.rollouts[row.number]]))
    rollout, count = result.rollouts[row.number], len(row.actions)
    credits = {
        rule: np.where(abs(own) > rollouts.tolerance[number], own * rollouts.scale[number], 0)
        for rule, each in rollouts.credits.items()
        if rule != "reference" and not math.isnan((own := each[rollouts.of_action == number])[0])
    }
    own_actions = np.flatnonzero(rollouts.of_action == number)
    offsets = rollouts.offsets("loo", TRAINER_DEFAULTS.kappa or 1)[own_actions]
    advantages = rollout.base_advantage + (TRAINER_DEFAULTS.beta or 0) * offsets
    walk = [
        ExplainedAction(_found(action), [name for name in kinds if kinds[name][i]], advantage)
        for action, i, advantage in zip(row.actions, own_actions, advantages.tolist(), strict=True)
    ]
    return Explanation(
        group.id,
        group.query,
        row.number,
        [row.label(position) for position in range(count)],
        [action.turn or 0 for action in row.actions] if row.case.has_turns else None,
        walk,
        rollout.base_advantage,
        rollout.value,
        float(cosine),
        {rule: each.tolist() for rule, each in credits.items()},
        None if rollout.subset_values is None else rollout.subset_values.tolist(),
        _findings(row, pool, result.options.top_k),
        len(pool.keys),
    )


def _found(action: Action) -> str:
    if action.texts is None or not len(action.keys):
        return ", ".join(map(str, action.keys))[:_TEXT_SHOWN]
    best = 0 if action.values is None else int(np.argmax(action.values))
    return (action.texts[best] or "")[:_TEXT_SHOWN]


def _findings(row: CaseRollout, pool: RankedPool, top_k: int | None) -> list[PooledCandidate]:
    found = [set(map(str, action.keys)) for action in row.actions]
    values = {
        str(key): float(value)
        for action in row.actions
        if action.values is not None
        for key, value in zip(action.keys, action.values, strict=True)
    }
    findings, shown = [], min((top_k or _MOST_SHOWN) + _SHOWN_PAST_THE_CUT, _MOST_SHOWN)
    for position, key in enumerate(pool.keys[:shown]):
        gain = None if pool.gains is None else float(pool.gains[position])
        kept = position < top_k if top_k else None if gain is None else gain != 0
        found_by = [key in each for each in found]
        findings.append(PooledCandidate(key, found_by, values.get(key), kept, gain))
    return findings
