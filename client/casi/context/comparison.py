"""Plans side by side, over the same questions."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from casi.audit.bootstrap import Interval, mean_interval
from casi.context import measures
from casi.context.questions import Question
from casi.context.rounds import Plan, Round

MEASURES: dict[str, Callable[[Question, Sequence[Round]], float]] = {
    "PR@T": lambda question, rounds: measures.portfolio_recall(rounds, question.answers),
    "ECR": lambda question, rounds: measures.effective_context_ratio(rounds),
    "passages": lambda question, rounds: measures.distinct_passages(rounds),
    "seconds": lambda question, rounds: math.fsum(each.seconds for each in rounds),
}


@dataclass(frozen=True)
class Summary:
    """A plan's measures by name, as means over the questions with 95% intervals."""

    plan: Plan
    means: dict[str, Interval]
    differences: dict[str, Interval]
    """This plan less the first, paired by question. Empty for the first."""


def compare(
    plans: Sequence[Plan], results: Iterable[tuple[Question, Mapping[Plan, Sequence[Round]]]]
) -> list[Summary]:
    """Summarises each plan, from each question's rounds under all of them."""
    rows = [
        [[measure(question, rounds[plan]) for measure in MEASURES.values()] for plan in plans]
        for question, rounds in results
    ]
    by_plan = np.reshape(rows, (len(rows), len(plans), len(MEASURES))).transpose(1, 2, 0)

    def intervals(values: Iterable[Sequence[float]]) -> dict[str, Interval]:
        return dict(zip(MEASURES, map(mean_interval, values), strict=True))

    return [
        Summary(plan, intervals(values), intervals(values - by_plan[0]) if i else {})
        for i, (plan, values) in enumerate(zip(plans, by_plan, strict=True))
    ]
