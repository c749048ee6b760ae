"""Which options to train with, and why.

A `Shaper`'s defaults trained best, so they stand unless the data speaks against them. Likeness to
Shapley plays no part: it did not predict training, and `singleton`, often alike, did worst.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from casi.audit.measures import Signal
from casi.audit.rewards import TurnEvidence
from casi.credit.rules import DEFAULTS
from casi.options import Options
from casi.tokens.pools import KEEP_ALL
from casi.trainers.trust import TRAINER_DEFAULTS, with_trainer_defaults

AVERAGED = Options(method="shapley", beta=1.0, kappa=3.0)
"""For data on which `loo` sees too little, or does not follow the reference."""
PAPER = Options(method=DEFAULTS.method, beta=DEFAULTS.beta, kappa=DEFAULTS.kappa)
PLAIN_GRPO = Options(method="broadcast")

LEAST_REACH = 0.5
"""`loo` must move this share of the groups that Shapley moves."""
LEAST_COSINE = 0.25
"""A method's mean cosine with the same method on the reference values must reach this."""
OPPOSED = -0.05
"""Agreement below this contradicts a turn's credit, however few groups show it."""
LEAST_SHARE = 0.1
"""Of the shifts: the rewards must support this much, and may not contradict a turn that has it."""

_FROM_THE_DATA = ("evaluator", "backend", "fusion", "top_k", "discount", "baseline")
_FEW_GROUPS = 20


@dataclass(frozen=True)
class Run:
    steps: int
    groups_per_step: int


@dataclass(frozen=True)
class Recommendation:
    options: dict[str, Any]
    """For `casi.Options(**options)`."""
    code: str
    """The `Shaper` to make, which needs only some of the options. Empty for plain GRPO."""
    headline: str
    reasons: list[str]
    calls_per_rollout: float
    run: Run
    run_calls: int
    """What a run of that size would cost, with nothing cached."""


class Findings(NamedTuple):
    """What the advice rests on."""

    options: Mapping[str, Any]
    """Those in force for the audited groups."""
    has_turns: bool
    group_size: float
    signal: Mapping[str, Signal]
    costs: Mapping[str, float]
    """Each rule's calls per rollout."""
    turns: list[TurnEvidence]


def recommend(found: Findings, run: Run, server_flags: Options) -> Recommendation:
    setting, headline, reason = _choose(found)
    given = {name: found.options.get(name) for name in _FROM_THE_DATA}
    implied: dict[str, Any] = {"baseline": "auto"}
    if found.has_turns and given["top_k"] in (None, KEEP_ALL.top_k):
        implied |= KEEP_ALL.given()  # a Shaper gives these to an agent
    own = {name: value for name, value in given.items() if value not in (None, implied.get(name))}
    options = own | setting.given()
    if setting is PLAIN_GRPO:
        return Recommendation(options, "", headline, [reason], 0.0, run, 0)
    del own["backend"]
    is_default = with_trainer_defaults(Options(**own), server_flags) == Options(**options)
    named = ", ".join(f"{k}={v!r}" for k, v in (own if is_default else options).items())
    arguments = [
        "client",
        "find" * (not found.has_turns),
        named and f"options=casi.Options({named})",
    ]
    code, cost = f"Shaper({', '.join(filter(None, arguments))})", found.costs[options["method"]]
    reasons = [reason, *_evidence(options["method"], found)]
    run_calls = round(cost * found.group_size * run.groups_per_step * run.steps)
    return Recommendation(options, code, headline, reasons, cost, run, run_calls)


def _choose(found: Findings) -> tuple[Options, str, str]:
    """The setting, a headline and the deciding reason."""
    shapley, loo = found.signal["shapley"], found.signal.get("loo")
    rules = [each for each in (shapley, loo) if each]
    if objection := _objection_of_rewards(found):
        return PLAIN_GRPO, "Train with plain GRPO until credit agrees with your reward.", objection
    if all(map(_strays, rules)):
        return (
            PLAIN_GRPO,
            "Train with plain GRPO until the evaluator is closer to your reference.",
            f"Credit from the evaluator has little to do with credit from your reference: the mean "
            f"cosine is {_cosine(loo)} for loo and {_cosine(shapley)} for shapley, and one of them "
            f"must reach {LEAST_COSINE}.",
        )
    if not (any(each.groups_moved.estimate for each in rules) or _lacks_peers(found)):
        return (
            PLAIN_GRPO,
            "Train with plain GRPO: no rule would shift any action here.",
            "Each action has the same credit as those that it is compared with, or there are none "
            "to compare it with, as in a rollout of one action.",
        )
    if found.options["backend"] == "pr_filter":
        return (
            PAPER,
            "Under pr_filter, train with the paper's rule.",
            "It needs one call per rollout. Rules under pr_rerun trained better in casi's "
            "benchmark, so audit without --backend too, if you can afford a few more calls.",
        )
    if not loo:
        return AVERAGED, "Train with Shapley credit.", "The server refused loo for every group."
    if _strays(loo):
        return (
            AVERAGED,
            "Train with Shapley credit.",
            "The evaluator is unreliable on what an action adds to all the others, which is all "
            f"that loo reads: its mean cosine with your reference is {_cosine(loo)}, under "
            f"{LEAST_COSINE}. Shapley also reads smaller subsets, and has {_cosine(shapley)}.",
        )
    if loo.groups_moved.estimate < LEAST_REACH * shapley.groups_moved.estimate:
        return (
            AVERAGED,
            "Train with Shapley credit.",
            "Your actions overlap so much that dropping one seldom changes the value, so loo would "
            f"shift advantages in only {loo.groups_moved.estimate:.0%} of groups.",
        )
    return (
        TRAINER_DEFAULTS,
        "Train with casi's defaults.",
        "Each search is credited with what it adds to the earlier ones, turn by turn."
        if found.has_turns
        else "Each action is credited with what the rollout would lose without it (loo).",
    )


def _objection_of_rewards(found: Findings) -> str | None:
    """One turn is enough to object, because a policy learns first what pays soonest."""
    turns = [each for each in found.turns if each.agreement.groups]
    advice = (
        "Check that your labels or evaluator measure what is rewarded: look for a result that "
        "earns credit without helping, such as a page that lists every answer."
    )
    for each in turns:
        is_opposed = each.agreement.estimate < OPPOSED or each.agreement.high < 0
        if is_opposed and each.share_of_shifts >= LEAST_SHARE:
            return (
                f"{f'In turn {each.turn}, r' if found.has_turns else 'R'}ollouts whose actions "
                f"added more value got lower rewards: agreement is {each.agreement.estimate:.2f} "
                f"over {each.agreement.groups:,} groups. Shifts would train against your reward. "
                + advice
            )
    if turns and _applied(found) < LEAST_SHARE:
        return (
            "Actions that add value do not go with higher rewards, so a Shaper would apply only "
            f"{_applied(found):.0%} of its shifts. {advice}"
        )
    return None


def _evidence(method: str, found: Findings) -> Iterator[str]:
    own, shapley, costs = found.signal[method], found.signal["shapley"], found.costs
    moved = f"This shifts advantages in {own.groups_moved.estimate:.0%} of your groups"
    if _lacks_peers(found):
        yield (
            "casi compares a search with those of the question's other rollouts, and most here "
            "have none. Train with several, and audit those to check credit against reward."
        )
    elif costs["shapley"] == costs[method]:
        yield f"{moved}."
    else:
        yield (
            f"{moved}. Shapley would in {shapley.groups_moved.estimate:.0%}, for "
            f"{calls(costs['shapley'])} per rollout."
        )
    if any(each.agreement.groups for each in found.turns):
        yield f"Given your rewards, a Shaper would apply {_applied(found):.0%} of the shifts."
    elif own.reference_cosine is None and not _lacks_peers(found):
        yield (
            "This takes the values at their word, since no rewards could be compared with them. "
            "Audit groups with rewards, or check a stand-in evaluator with --reference."
        )
    if own.reference_cosine and not _strays(own):
        yield f"Its credit follows your reference, with a mean cosine of {_cosine(own)}."
    if own.groups_moved.groups < _FEW_GROUPS:
        yield f"With fewer than {_FEW_GROUPS} groups, take this as a hint."


def calls(count: float) -> str:
    return f"{count:,.1f}".removesuffix(".0") + (" call" if count == 1 else " calls")


def _lacks_peers(found: Findings) -> bool:
    return found.has_turns and found.group_size < 2


def _applied(found: Findings) -> float:
    """The share of the shifts that a `Shaper` would trust."""
    return 1 - sum(each.share_of_shifts * (1 - each.trust) for each in found.turns)


def _strays(rule: Signal) -> bool:
    return rule.reference_cosine is not None and rule.reference_cosine.estimate < LEAST_COSINE


def _cosine(rule: Signal | None) -> str:
    return f"{rule.reference_cosine.estimate:.2f}" if rule and rule.reference_cosine else "unknown"
