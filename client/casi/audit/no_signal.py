"""Tells data in which no action makes any difference, and names the likely cause."""

from __future__ import annotations

import numpy as np

from casi.audit.rollouts import Rollouts


def why_no_signal(rollouts: Rollouts, is_builtin: bool) -> str | None:
    """None if some action does make a difference."""
    loo, rows = rollouts.credits["loo"], rollouts.rows
    if (np.abs(loo) > rollouts.tolerance[rollouts.of_action]).any() or any(
        rollouts.moved(rule).any() for rule in ("shapley", "singleton")
    ):
        return None
    found = [(row.case.group.id, each) for row in rows for each in row.actions if len(each.keys)]
    if not found:
        return "no action found any candidate. Check that the searches' results were recorded"
    if any(rollouts.column("shapley", "value")):
        if all(len({frozenset(each.keys) for each in row.actions}) == 1 for row in rows):
            return (
                "all the actions of a rollout found the same candidates. Check that each action "
                "has its own results, and that the policy writes different ones"
            )
        return (
            "any one action is worth as much as all of them together. Check that the values "
            "differ between candidates, and that top_k is not too small to show it"
        )
    if not is_builtin:
        return "your evaluator or scorer valued everything at 0. Try it with `casi check`"
    if any(each.values is not None and np.any(each.values) for _, each in found):
        return (
            "some candidates have a value, but none of them is ever among the top_k that are "
            "kept. Check that a higher rank score is better, and that top_k is large enough"
        )
    group, action = found[0]
    if action.turn is not None and action.texts is not None:
        return (
            "no search found anything of value. Check that the answers or labels are those of each "
            f"question, and that they appear in output such as {action.texts[0]!r:.80}"
        )
    return (
        "every candidate has a value of 0. The labels may use other ids than the candidates' "
        f"keys, such as {str(action.keys[0])!r:.80} in group {group!r:.80}"
    )
