"""Which method to use, in plain words."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from casi.audit.agreement import AGREEING_COSINE, Agreement
from casi.audit.interactions import Interactions
from casi.audit.study import CHEAPER_METHODS, REFERENCE, Study

REQUIRED_SHARE = 0.9


@dataclass(frozen=True)
class Verdict:
    method: str
    backend: str
    calls_per_rollout: float
    headline: str
    reasons: list[str]


def decide(
    study: Study,
    agreement: dict[str, Agreement],
    costs: dict[str, float],
    interactions: Interactions,
) -> Verdict:
    """The cheapest method that surely agrees with Shapley, or else Shapley."""
    if not agreement["shapley"].agreeing.groups:
        reason = "Shapley gives the actions of every rollout equal credit, so it changes nothing."
        return Verdict(
            "broadcast", study.backend, 1, "Use broadcast: credit adds nothing here.", [reason]
        )
    saves = [
        rule for rule in CHEAPER_METHODS if rule in agreement and costs[rule] < costs["shapley"]
    ]
    if interactions.additive_rollouts.estimate == 1:
        saves.insert(0, "singleton")
    method = next((rule for rule in saves if _agrees(agreement[rule])), "shapley")
    headline = f"Use {method} under {study.backend}: at most {_calls(costs[method])} a rollout"
    if method != "shapley":
        headline += f", against {_number(costs['shapley'])} for shapley"
    reasons = [
        *_on_additivity(interactions),
        *_on_methods(method, saves, agreement, costs),
        *_on_other_games(study, agreement, costs),
    ]
    return Verdict(method, study.backend, costs[method], f"{headline}.", reasons)


def _agrees(agreement: Agreement) -> bool:
    share = agreement.agreeing
    return (share.estimate if math.isnan(share.low) else share.low) >= REQUIRED_SHARE


def _on_additivity(interactions: Interactions) -> Iterator[str]:
    additive, share = interactions.additive_rollouts, interactions.interaction_share
    if additive.estimate == 1:
        yield "The actions add up: each is worth the same whichever others are there."
    elif additive.groups:
        yield (
            f"The actions add up in {additive.estimate:.0%} of rollouts. In the median rollout, "
            f"interactions make {share.estimate:.0%} of the variance in the subsets' values."
        )


def _on_methods(
    method: str, saves: list[str], agreement: dict[str, Agreement], costs: dict[str, float]
) -> Iterator[str]:
    if not saves:
        yield "No other method costs fewer calls here."
        return
    rule = method if method != "shapley" else _closest(saves, agreement, costs)
    yield (
        f"{rule} ({_calls(costs[rule])}) {_follows(agreement[rule])}. Agreeing means a cosine of "
        f"{AGREEING_COSINE} or more with shapley; replacing it takes at least {REQUIRED_SHARE:.0%}"
        ", at the interval's low end."
    )
    if not _agrees(agreement[rule]) and agreement[rule].agreeing.high >= REQUIRED_SHARE:
        yield f"More groups could show that {rule} is enough."
    if agreement[rule].agreeing.groups < 20:
        yield "With so few groups, treat this as a hint."


def _closest(rules: list[str], agreement: dict[str, Agreement], costs: dict[str, float]) -> str:
    return min(rules, key=lambda rule: (costs[rule], -agreement[rule].agreeing.estimate))


def _on_other_games(
    study: Study, agreement: dict[str, Agreement], costs: dict[str, float]
) -> Iterator[str]:
    if (other := agreement.get(study.other_backend)) and other.agreeing.groups:
        advice = "either backend will do" if _agrees(other) else "the backend changes the credit"
        yield (
            f"Shapley under {study.other_backend} ({_calls(costs[study.other_backend])}) "
            f"{_follows(other)}: {advice}."
        )
    if (reference := agreement.get(REFERENCE)) and reference.agreeing.groups:
        advice = "" if _agrees(reference) else ": check the evaluator before trusting any method"
        yield f"Shapley on your reference values {_follows(reference)}{advice}."


def _follows(agreement: Agreement) -> str:
    share = agreement.agreeing
    interval = "" if not share.low < share.high else f" ({share.low:.1%} to {share.high:.1%})"
    return f"agrees in {share.estimate:.1%}{interval} of rollouts"


def _calls(count: float) -> str:
    return f"{_number(count)} call{'' if count == 1 else 's'}"


def _number(count: float) -> str:
    return f"{count:,.1f}".removesuffix(".0")
