"""One rollout in full: who found what, what was kept, and what each subset is worth.

A result does not list the kept candidates, so they are read from the service's answers to probes.
Pools are still built in one place only.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from casi import limits
from casi.audit.batches import Batch, Row
from casi.audit.study import Study, is_builtin
from casi.client import Client
from casi.groups import Action, Group
from casi.options import Options

READABLE_ACTIONS = 6  # more have too many subsets to show them all
_MOST_SHOWN = 30
_SHOWN_PAST_THE_CUT = 4
_MOST_PROBED = 1024


@dataclass(frozen=True)
class Finding:
    key: str
    found_by: list[bool]
    value: float | None
    kept: bool | None
    """None if unknown. A user's evaluator is said to keep what it gives a gain."""
    gain: float | None


@dataclass(frozen=True)
class Explanation:
    group: str
    query: str
    rollout: int
    actions: list[str]
    value: float
    credits: dict[str, list[float]]
    """By rule."""
    subset_values: list[float] | None
    candidates: list[Finding]
    """The first few: in the pool's order with the built-in evaluator, otherwise by gain."""
    candidate_count: int


class Chooser:
    """Keeps the readable rollout where `singleton` is furthest from Shapley, of those asked for."""

    def __init__(self, group_id: str | None, index: int | None) -> None:
        self.group_id, self.index = group_id, index
        self.row: Row | None = None
        self._best = (False, False, -1.0)

    def consider(self, batch: Batch) -> None:
        gaps = (batch.credits["shapley"] - batch.credits["singleton"]).std(axis=1)
        readable = 1 < len(batch.rows[0].actions) <= READABLE_ACTIONS
        for row, gap in zip(batch.rows, (gaps * batch.scale[:, 0]).tolist(), strict=True):
            asked_for = self.group_id in (None, row.case.group.id) and self.index in (
                None,
                row.index,
            )
            if asked_for and (rank := ("shapley" in batch.tables, readable, gap)) > self._best:
                self.row, self._best = row, rank


def explain(client: Client, study: Study, row: Row) -> Explanation:
    results = {rule: result.rollouts[row.index] for rule, result in row.case.results.items()}
    shapley, probe = results["shapley"], _Probe(client, study, row)
    return Explanation(
        row.case.group.id,
        row.case.group.query,
        row.index,
        [row.label(position) for position in range(len(row.actions))],
        shapley.value,
        {rule: result.credits.tolist() for rule, result in results.items()},
        None if shapley.subset_values is None else shapley.subset_values.tolist(),
        probe.findings(),
        len(probe.candidates),
    )


class _Probe:
    def __init__(self, client: Client, study: Study, row: Row) -> None:
        self._client, self._study, self._row = client, study, row
        self._options = row.case.results["shapley"].options
        self._found = [set(map(str, action.keys)) for action in row.actions]
        places = sorted(
            (place, position, str(key))
            for position, action in enumerate(row.actions)
            for place, key in enumerate(action.keys)
        )
        self.candidates: dict[str, Action] = {}
        """Each as an action that found nothing else, those high in a list first."""
        for place, position, key in places:
            if key not in self.candidates:
                self.candidates[key] = _only(row.actions[position], place)

    def findings(self) -> list[Finding]:
        if is_builtin(self._study.server):
            return self._by_position()
        has_gains = self._study.backend == "pr_filter" or "pr_filter" in self._row.case.results
        has_room = len(self._found) < limits.MAX_ACTIONS
        if has_gains and has_room and self._options.fusion != "rrf":
            return self._by_gain()
        return [self._finding(key, None, None) for key in list(self.candidates)[:_MOST_SHOWN]]

    def _by_position(self) -> list[Finding]:
        """From top_k = n - 1 to n, the value grows by the gain of the pool's nth candidate.

        With each candidate's number as its value and no discount, that names the candidate.
        """
        keys, top_k = list(self.candidates), self._options.top_k or 0
        numbers = {key: number for number, key in enumerate(keys)}
        numbered = [
            dataclasses.replace(action, values=[numbers[str(key)] for key in action.keys])
            for action in self._row.actions
        ]
        shown = min(len(keys), top_k + _SHOWN_PAST_THE_CUT, _MOST_SHOWN)

        def steps(group: Callable[[int], Group]) -> list[float]:
            totals = self._client.stream_values([group(n + 1) for n in range(shown)])
            return list(map(float, np.diff([0.0, *(total[0] for total in totals)])))

        order = steps(lambda n: self._group(numbered, Options(top_k=n, discount="none")))
        gains = steps(lambda n: self._group(self._row.actions, Options(top_k=min(n, top_k))))
        return [
            self._finding(keys[round(number)], position < top_k, gain)
            for position, (number, gain) in enumerate(zip(order, gains, strict=True))
        ]

    def _by_gain(self) -> list[Finding]:
        """Under `pr_filter`, an added action that found one candidate is worth that one's gain.

        Except under `rrf`, adding it leaves the pool as it was, so the gains are in the cache.
        """
        actions, keys = self._row.actions, list(self.candidates)[:_MOST_PROBED]
        room = limits.MAX_ACTIONS - len(actions)
        options = Options(backend="pr_filter", method="singleton", return_subset_values=False)
        groups = [
            self._group([*actions, *map(self.candidates.__getitem__, keys[i : i + room])], options)
            for i in range(0, len(keys), room)
        ]
        results = self._client.stream(groups)
        gains = [gain for each in results for gain in each.rollouts[0].credits[len(actions) :]]
        ranked = sorted(zip(keys, map(float, gains), strict=True), key=lambda each: -abs(each[1]))
        return [self._finding(key, gain != 0, gain) for key, gain in ranked[:_MOST_SHOWN]]

    def _group(self, actions: Sequence[Action], options: Options) -> Group:
        group = self._row.case.group
        rollout = dataclasses.replace(group.rollouts[self._row.index], actions=actions, reward=None)
        return dataclasses.replace(group, rollouts=[rollout], options=options.over(group.options))

    def _finding(self, key: str, kept: bool | None, gain: float | None) -> Finding:
        values = self.candidates[key].values
        value = None if values is None else float(values[0])
        return Finding(key, [key in found for found in self._found], value, kept, gain)


def _only(action: Action, place: int) -> Action:
    columns: Any = (action.keys, action.rank_scores, action.values, action.texts, action.payloads)
    cut: Any = [None if each is None else each[place : place + 1] for each in columns]
    return Action("", *cut)
