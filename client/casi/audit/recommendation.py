"""Which options to train with, and why.

The settings are those that trained best in the training benchmark. Agreement with Shapley plays no
part, since it did not predict training, and `singleton`, which often agrees, trained worst.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from casi.audit.measures import Signal
from casi.options import Options

BEST = Options(method="loo", beta=2.0, kappa=3.0)
"""For actions written together, and for turns."""
AVERAGED = Options(method="shapley", beta=1.0, kappa=3.0)
"""For data on which `loo` sees too little, or cannot be trusted."""
PAPER = Options(method="shapley", beta=0.2, kappa=1.0)

LEAST_REACH = 0.5
"""`loo` must move this share of the groups that Shapley moves."""
LEAST_TRUST = 0.25
"""A method's mean cosine with the same method on the reference values must reach this."""

_FROM_THE_DATA = ("evaluator", "backend", "fusion", "top_k", "discount")
_FEW_GROUPS = 20


@dataclass(frozen=True)
class Run:
    steps: int
    groups_per_step: int


@dataclass(frozen=True)
class Recommendation:
    options: dict[str, Any]
    """For `casi.Options(**options)`."""
    headline: str
    reasons: list[str]
    calls_per_rollout: float
    run: Run
    run_calls: int
    """What a run of that size would cost, with nothing cached."""

    @property
    def code(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.options.items())
        return f"casi.Options({arguments})"


def recommend(
    in_force: Mapping[str, Any],
    has_turns: bool,
    signal: Mapping[str, Signal],
    costs: Mapping[str, float],
    run: Run,
    group_size: float,
) -> Recommendation:
    """`in_force` has the audited groups' options, and `costs` each rule's calls for a rollout."""
    setting, headline, reason = _choose(in_force["backend"], has_turns, signal)
    options = {name: in_force[name] for name in _FROM_THE_DATA if in_force.get(name)}
    if in_force["baseline"] != "auto":
        options["baseline"] = in_force["baseline"]
    method = setting.method or ""
    cost = 0.0 if method == "broadcast" else costs[method]
    reasons = [reason]
    if method in signal:
        reasons += _evidence(method, signal, costs)
    run_calls = round(cost * group_size * run.groups_per_step * run.steps)
    return Recommendation(options | setting.given(), headline, reasons, cost, run, run_calls)


def _choose(
    backend: str, has_turns: bool, signal: Mapping[str, Signal]
) -> tuple[Options, str, str]:
    """The setting, a headline and the deciding reason."""
    shapley = signal["shapley"]
    if not (loo := signal.get("loo")):
        return AVERAGED, "Train with Shapley credit.", "The server refused loo for every group."
    if not any(each.groups_moved.estimate for each in (shapley, loo)):
        return (
            Options(method="broadcast"),
            "Train with plain GRPO: no rule would shift any action here.",
            "Each action has the same credit as those that it is compared with, or there are none "
            "to compare it with, as in a rollout of one action.",
        )
    if _is_distrusted(shapley) and _is_distrusted(loo):
        return (
            Options(method="broadcast"),
            "Train with plain GRPO until the evaluator is closer to your reference.",
            f"Credit from the evaluator has little to do with credit from your reference: the mean "
            f"cosine is {_trust(loo)} for loo and {_trust(shapley)} for shapley, and one of them "
            f"must reach {LEAST_TRUST}.",
        )
    if backend == "pr_filter":
        return (
            PAPER,
            "Under pr_filter, train with the paper's rule.",
            "It needs one call a rollout. Rules under pr_rerun trained better in casi's benchmark, "
            "so audit without --backend too, if you can afford a few more calls.",
        )
    if _is_distrusted(loo):
        return (
            AVERAGED,
            "Train with Shapley credit.",
            "The evaluator is unreliable on what an action adds to all the others, which is all "
            f"that loo reads: its mean cosine with your reference is {_trust(loo)}, under "
            f"{LEAST_TRUST}. Shapley also reads smaller subsets, and has {_trust(shapley)}.",
        )
    if loo.groups_moved.estimate < LEAST_REACH * shapley.groups_moved.estimate:
        return (
            AVERAGED,
            "Train with Shapley credit.",
            "Your actions overlap so much that dropping one seldom changes the value, so loo would "
            f"shift advantages in only {loo.groups_moved.estimate:.0%} of groups.",
        )
    if has_turns:
        return (
            BEST,
            "Train with leave-one-out credit (loo), turn by turn.",
            "Each action is credited with what its turn would lose without it, given all the "
            "earlier turns. This trained best in casi's benchmark, which has one search a turn.",
        )
    return (
        BEST,
        "Train with leave-one-out credit (loo).",
        "Each action is credited with what the rollout would lose without it. For actions that are "
        "written together, this trained best in casi's benchmark.",
    )


def _evidence(
    method: str, signal: Mapping[str, Signal], costs: Mapping[str, float]
) -> Iterator[str]:
    own = signal[method]
    moved = f"It shifts advantages in {own.groups_moved.estimate:.0%} of your groups"
    if costs.get("shapley") in (None, costs.get(method)):
        yield f"{moved}."
    else:
        yield (
            f"{moved}. Shapley would in {signal['shapley'].groups_moved.estimate:.0%}, for "
            f"{calls(costs['shapley'])} a rollout."
        )
    if own.reference_cosine is None:
        yield (
            "This takes the evaluator at its word. If it only stands in for your real system, "
            "check it against that with --reference."
        )
    elif own.reference_cosine.estimate >= LEAST_TRUST:
        yield f"Its credit follows your reference, with a mean cosine of {_trust(own)}."
    if own.groups_moved.groups < _FEW_GROUPS:
        yield f"With fewer than {_FEW_GROUPS} groups, take this as a hint."


def calls(count: float) -> str:
    return f"{count:,.1f}".removesuffix(".0") + (" call" if count == 1 else " calls")


def _is_distrusted(rule: Signal) -> bool:
    return rule.reference_cosine is not None and rule.reference_cosine.estimate < LEAST_TRUST


def _trust(rule: Signal) -> str:
    return f"{rule.reference_cosine.estimate:.2f}" if rule.reference_cosine else "unknown"
