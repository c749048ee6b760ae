"""How good a question's rounds were. A measure that is undefined is NaN."""

from __future__ import annotations

import math
from collections.abc import Sequence

from casi.answers import holds_answer, list_answers, normalize
from casi.context.rounds import Round


def portfolio_recall(rounds: Sequence[Round], units: Sequence[str | list[str]] | None) -> float:
    """PR@T: the share of gold answer units that some answer asserts, by holding an alias."""
    gold = [unit for unit in units or () if any(map(normalize, list_answers(unit)))]
    asserted = [any(holds_answer(each.answer, unit) for each in rounds) for unit in gold]
    return sum(asserted) / len(gold) if gold else math.nan


def effective_context_ratio(rounds: Sequence[Round]) -> float:
    """ECR: the share of the distinct passages offered that reached 0.1 of a round's top score."""
    effective = {
        id
        for each in rounds
        for id, share in zip(each.offered, each.shares, strict=True)
        if share > 0 and share >= 0.1 * max(each.shares)
    }
    offered = distinct_passages(rounds)
    return len(effective) / offered if offered else math.nan


def distinct_passages(rounds: Sequence[Round]) -> int:
    return len({id for each in rounds for id in each.offered})
