"""Stops a job that would train as plain GRPO without its owner knowing."""

from __future__ import annotations

import functools
import logging
from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from casi.errors import InvalidInputError
from casi.groups import Action
from casi.results import RolloutResult
from casi.tokens import SHARED, Completion

_logger = logging.getLogger(__name__)

_FINDER_ADVICE = "check that the finder matches what the policy writes"
_TOOL_ADVICE = (
    "mark the search tool with @casi.search_tool, and in a loop of your own call it inside "
    "`with calls.after(completion_ids)`, on the thread that enters that block"
)


@functools.cache
def warn_of_dropped_groups(setting: str) -> None:
    """For an adapter whose trainer has this setting on. Each setting is logged once."""
    _logger.warning(
        "With %s, groups whose rewards are all equal are dropped before casi sees them. GRPO "
        "learns nothing from those, but casi could tell their actions apart; to train on them, "
        "turn the setting off",
        setting,
    )


class Guard:
    """A sure sign of wrong wiring raises at once. A likely one warns, and raises if it lasts."""

    def __init__(self, patience: int) -> None:
        if patience < 1:
            raise InvalidInputError(f"patience must be at least 1 step, not {patience}")
        self._patience = patience
        self._has_worked = False
        self._has_met_unexplained_output = False
        self._unshaped_steps = 0
        self._streaks: Counter[str] = Counter()
        self._once_absent: set[str] = set()

    def check_wiring(
        self,
        completions: Sequence[Completion],
        snapshots: Sequence[Sequence[Action]],
        owners: Sequence[NDArray[np.int64]],
        has_finder: bool,
    ) -> None:
        """Once an action has reached its tokens the wiring is right, and a miss is only counted."""
        self._has_worked = self._has_worked or any((each != SHARED).any() for each in owners)
        if self._has_worked:
            if not has_finder:
                self._warn_of_unexplained_output(completions)
            return
        for completion, snapshot in zip(completions, snapshots, strict=True):
            if problem := _miswired(completion, snapshot, has_finder):
                raise InvalidInputError(problem + _showing(completion))

    def check_actions(
        self, completions: Sequence[Completion], snapshots: Sequence[Sequence[Action]]
    ) -> None:
        idle = bool(completions) and not any(map(len, snapshots))
        self._count("no rollout had an action", idle and _showing(completions[0]))

    def check_values(
        self, rollouts: Sequence[RolloutResult | float], snapshots: Sequence[Sequence[Action]]
    ) -> None:
        """A step with no actions, or whose groups all fell back, says nothing about the labels."""
        credited = [r for r in rollouts if isinstance(r, RolloutResult) and len(r.credits)]
        if credited:
            worthless = not any(each.value or each.credits.any() for each in credited)
            problem = "no candidate matched a label, or had any value"
            self._count(problem, worthless and _showing_keys(snapshots))

    def check_shaping(self, shaped_rollouts: float) -> None:
        """Only a warning, since a policy that has converged may well search alike every time."""
        self._unshaped_steps = 0 if shaped_rollouts else self._unshaped_steps + 1
        if self._unshaped_steps == self._patience:
            _logger.warning(
                "For %d steps no advantage has moved, so the job is training as plain GRPO. An "
                "action moves only if its credit differs from those that it is compared with",
                self._patience,
            )

    def _warn_of_unexplained_output(self, completions: Sequence[Completion]) -> None:
        count = sum(each.unexplained_outputs for each in completions)
        if count and not self._has_met_unexplained_output:
            self._has_met_unexplained_output = True
            _logger.warning(
                "%d turns were followed by output for which no search was recorded, and get no "
                "credit; casi/unexplained_outputs counts later ones. If they were searches, %s",
                count,
                _TOOL_ADVICE,
            )

    def _count(self, problem: str, evidence: str | bool) -> None:
        streak = self._streaks[problem] = self._streaks[problem] + 1 if evidence is not False else 0
        if streak >= self._patience:
            raise InvalidInputError(
                f"for {streak} steps {problem}, so the job was training as plain GRPO{evidence}. "
                "If that is expected, raise the Shaper's `patience`"
            )
        if not streak:
            self._once_absent.add(problem)
        # Labels can be sparse, so after one good step a single bad one is no news.
        elif problem not in self._once_absent or 2 * streak >= self._patience:
            message = "In this step %s, so it is plain GRPO; %d more in a row will stop the job%s"
            _logger.warning(message, problem, self._patience - streak, evidence)


def _miswired(completion: Completion, snapshot: Sequence[Action], has_finder: bool) -> str | None:
    if len(snapshot):
        return "no action of any snapshot was found in its completion; " + (
            f"an action's key, such as {snapshot[0].key!r:.80}, must be the text that `find` gives "
            "for it"
            if has_finder
            else f"{snapshot[0].key!r:.80} is not in the turn before its output. A search returns "
            "one casi.Action of all its passages, or one for each query, with that as its key"
        )
    if completion.actions:
        return (
            f"the generated ids hold actions, such as {completion.actions[0]!r:.80}, but their "
            "snapshot has none; if it was made from decoded text, check that the decoding keeps "
            "special tokens"
        )
    if completion.unexplained_outputs:
        advice = _FINDER_ADVICE if has_finder else _TOOL_ADVICE
        return f"tools ran, but no action was found; {advice}"
    return None


def _showing(completion: Completion) -> str:
    return f". A sample completion: {completion.sample!r}" if completion.sample else ""


def _showing_keys(snapshots: Sequence[Sequence[Action]]) -> str:
    for snapshot in snapshots:
        for action in snapshot:
            if len(action.keys):
                return f". For example, {action.key!r:.80} found {list(action.keys[:3])!r:.200}"
    return ". Every search failed, or found nothing that the policy was shown"
