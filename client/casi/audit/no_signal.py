"""Refuses data in which no action makes any difference, and names the likely cause."""

from __future__ import annotations

import numpy as np

from casi.audit.rollouts import Rollouts
from casi.errors import InvalidInputError


class SignalCheck:
    """Gathers clues only until it has seen some signal."""

    def __init__(self, is_builtin: bool) -> None:
        self._is_builtin = is_builtin
        self._has_signal = self._has_value = self._has_label = self._has_variety = False
        self._found: tuple[str, str] | None = None  # a group's id, and a key that it found

    def look_at(self, rollouts: Rollouts) -> None:
        if self._has_signal:
            return
        credits, tolerance = rollouts.credits, rollouts.tolerance[:, None]
        moved = any(rollouts.direction(credits[rule]).any() for rule in ("shapley", "singleton"))
        self._has_signal = moved or bool((np.abs(credits["loo"]) > tolerance).any())
        self._has_value |= any(rollouts.column("shapley", "value"))
        for row in rollouts.rows:
            self._has_variety |= len({frozenset(action.keys) for action in row.actions}) > 1
            for action in row.actions:
                self._has_label |= action.values is not None and bool(np.any(action.values))
                if len(action.keys) and self._found is None:
                    self._found = row.case.group.id, str(action.keys[0])

    def refuse_if_none(self) -> None:
        if not self._has_signal:
            raise InvalidInputError(f"the data carries no signal: {self._cause()}")

    def _cause(self) -> str:
        if self._found is None:
            return "no action found any candidate. Check that the searches' results were recorded"
        group, key = self._found
        if self._has_value and not self._has_variety:
            return (
                "all the actions of a rollout found the same candidates. Check that each action "
                "has its own results, and that the policy writes different ones"
            )
        if self._has_value:
            return (
                "any one action is worth as much as all of them together. Check that the values "
                "differ between candidates, and that top_k is not too small to show it"
            )
        if not self._is_builtin:
            return "your evaluator or scorer valued everything at 0. Try it with `casi check`"
        if self._has_label:
            return (
                "some candidates have a value, but none of them is ever among the top_k that are "
                "kept. Check that a higher rank score is better, and that top_k is large enough"
            )
        return (
            "every candidate has a value of 0. The labels may use other ids than the candidates' "
            f"keys, such as {key!r:.80} in group {group!r:.80}"
        )
