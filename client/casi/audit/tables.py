"""A report as tables of text, for the terminal and the page alike."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from casi.audit.bootstrap import Interval
from casi.audit.interactions import Pair
from casi.audit.measures import AGREEING_COSINE
from casi.audit.recommendation import Recommendation, calls
from casi.audit.report import AuditReport
from casi.tokens.pools import KEEP_ALL

_ERRORS_SHOWN = 10
_ROWS_SHOWN = 12  # of turns; the JSON has them all
_KINDS = {
    "wasted": "Added nothing",
    "late": "After the last gain",
    "duplicate": "Duplicate",
    "empty": "Empty",
    "harmful": "Harmful",
}
_MEANINGS = {
    "shapley": "what it adds, averaged over all orders",
    "loo": "what is lost without it",
    "banzhaf": "what it adds, averaged over all subsets",
    "singleton": "what it is worth alone",
    "permutation": "shapley, from a sample of orders",
    "pr_filter": "shapley, without ranking subsets again",
    "pr_rerun": "shapley, ranking each subset again",
}


@dataclass(frozen=True)
class Figure:
    """A number and its interval, as text."""

    estimate: str
    ends: tuple[str, ...] = ()


@dataclass(frozen=True)
class ReportTable:
    title: str
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str | Figure]]


def number(interval: Interval, spec: str = ".4f") -> Figure:
    if math.isnan(interval.estimate):
        return Figure("-")
    low, high = format(interval.low, spec), format(interval.high, spec)
    return Figure(format(interval.estimate, spec), () if low == high else (low, high))


def share(interval: Interval) -> Figure:
    return number(interval, ".1%")


def amount(interval: Interval, digits: int = 4) -> Figure:
    """In the unit of value, which may be far from 1."""
    is_ordinary = interval.estimate == 0 or 1e-3 <= abs(interval.estimate) < 1e6
    return number(interval, f".{digits}f" if is_ordinary else f".{digits - 1}e")


def rule_name(rule: str) -> str:
    if rule == "reference":
        return "shapley, your reference"
    return f"shapley, {rule}" if rule.startswith("pr_") else rule


def scope(report: AuditReport) -> str:
    options = ", ".join(
        f"{name} {report.options[name]}"
        for name in ("backend", "fusion", "top_k", "discount")
        if name in report.options
    ).replace(str(KEEP_ALL.top_k), "all")
    worthless = f"No rollout is worth anything in {report.groups_without_reward:,} of the groups. "
    return (
        f"Audited {report.groups:,} groups with {report.rollouts:,} rollouts, in "
        f"{report.evaluator_calls:,} calls to the evaluator {report.evaluator}. Options: "
        f"{options}. {worthless if report.groups_without_reward else ''}A range in brackets is a "
        "95% interval."
    )


def advice(recommendation: Recommendation) -> list[str]:
    """The reasons, and the price."""
    run = recommendation.run
    price = (
        f"Cost: {calls(recommendation.calls_per_rollout)} to the evaluator per rollout, on "
        f"average. A run of {run.steps:,} steps of {run.groups_per_step:,} groups would make about "
        f"{recommendation.run_calls:,}, less what the cache saves. Give your run's size with "
        "--steps and --groups-per-step."
    )
    return [*recommendation.reasons, price] if recommendation.code else recommendation.reasons


def findings(report: AuditReport) -> Iterator[str]:
    """What a team learns before it changes its training."""
    actions, rewards = report.actions, report.rewards
    if report.actions_by_turn:
        yield (
            f"{report.wasted_share:.0%} of searches added nothing. {actions.late.estimate:.0%} "
            f"came after the last gain, and {actions.duplicate.estimate:.0%} were duplicates."
        )
    else:
        yield f"{report.wasted_share:.0%} of actions added nothing to the others."
    if 2 * report.groups_without_reward > report.groups:
        yield (
            "In most groups nothing of value was found. Check that the labels fit, and that "
            "answers are short enough to appear in a result."
        )
    if rewards is None:
        if report.rollouts >= 2 * report.groups:
            yield "No rewards were found. If they have another name, give --column reward=NAME."
        return
    figures = [
        f"{each.agreement.estimate:.2f}" + f" in turn {each.turn}" * bool(report.actions_by_turn)
        for each in rewards.by_turn
        if each.agreement.groups
    ]
    agreement = ", ".join(figures[:4]) or "unknown, as no group of three or more differs in both"
    yield f"The agreement of credit with your reward, from -1 to 1, is {agreement}."
    if rewards.equal_groups:
        yield (
            f"Rewards are all equal in {rewards.equal_groups:,} of {report.groups:,} groups, where "
            f"GRPO learns nothing. casi gives {rewards.equal_groups_moved:,} of those a signal."
        )


def refusals(errors: list[str]) -> list[str]:
    lines = [f"Left out: {error}" for error in errors[:_ERRORS_SHOWN]]
    if more := len(errors) - len(lines):
        lines.append(f"{more:,} more were left out; --json lists them all.")
    return lines


def tables(report: AuditReport) -> dict[str, ReportTable]:
    """By name, in the order of reading. Those with no rows are left out."""
    every = {
        "actions": _actions(report),
        "waste": _waste(report),
        "rewards": _rewards(report),
        "walk": _walk(report),
        "rules": _rules(report),
        "reference": _reference(report),
        "similarity": _similarity(report),
        "games": _games(report),
        "shaping": _shaping(report),
        "pairs": _pairs(report),
        "sizes": _sizes(report),
    }
    return {name: table for name, table in every.items() if table.rows}


def _rules(report: AuditReport) -> ReportTable:
    costs = report.calls_per_rollout
    return ReportTable(
        "What each rule gives training",
        "A rule gives each action a credit, and moves a rollout if that shifts the advantage of "
        "any of its actions. Where it moves nothing, training is plain GRPO. Calls are the mean "
        "number of evaluator calls per rollout.",
        ["Rule", "An action's credit", "Calls", "Groups moved", "Rollouts moved"],
        [
            [
                rule_name(rule),
                _MEANINGS[rule],
                Figure(f"{costs[rule]:,.1f}"),
                share(each.groups_moved),
                share(each.rollouts_moved),
            ]
            for rule, each in report.signal.items()
            if rule in report.similarity or (rule == "loo" and report.similarity)
        ],
    )


def _reference(report: AuditReport) -> ReportTable:
    return ReportTable(
        "How closely the evaluator follows your reference",
        "Each rule is applied to the evaluator's values and to your reference values. The cosine "
        "is 1 if both favour the same actions in the same proportion, 0 if they are unrelated, and "
        "-1 if they are opposite.",
        ["Rule", "Mean cosine"],
        [
            [rule, number(each.reference_cosine, ".2f")]
            for rule, each in report.signal.items()
            if each.reference_cosine
        ],
    )


def _similarity(report: AuditReport) -> ReportTable:
    return ReportTable(
        "How closely each rule follows Shapley",
        "The cosine is 1 if a rule favours the same actions of a rollout as Shapley, in the same "
        f"proportion, and -1 if it does the opposite. They are alike at {AGREEING_COSINE} or more. "
        "A rollout that one of them does not move has no cosine. Following Shapley does not make "
        "a rule train well.",
        ["Rule", "Median cosine", "Rollouts that are alike", "Rollouts with no cosine"],
        [
            [
                rule_name(rule),
                number(each.median_cosine),
                share(each.agreeing),
                Figure(f"{each.undefined_rollouts:,}"),
            ]
            for rule, each in report.similarity.items()
            if rule != "shapley"
        ],
    )


def _sizes(report: AuditReport) -> ReportTable:
    columns = [each.by_size for each in report.similarity.values()]
    return ReportTable(
        "Which subsets each rule listens to",
        "The median cosine between a rule's credits and what each action adds to a given number of "
        "other actions. With none, that is singleton, and with all the others it is loo. The other "
        "backend and your reference are compared at the same number of actions.",
        ["Other actions", *map(rule_name, report.similarity)],
        [
            [
                str(size),
                *(number(c[size], ".2f") if size < len(c) else Figure("-") for c in columns),
            ]
            for size in range(max(map(len, columns), default=0))
        ],
    )


def _games(report: AuditReport) -> ReportTable:
    found, normalised = report.interactions, report.mean_normalised_value
    rows: list[list[str | Figure]] = [
        ["Mean value of all of a rollout's actions together", amount(report.mean_value, 5)]
    ]
    if normalised:
        rows.append(["The same over the ideal ranking's (nDCG)", number(normalised, ".5f")])
    caption = "The value of some actions is what the evaluator gives their merged candidates."
    if found.additive_rollouts.groups:
        caption += " Actions add up if each is worth the same whichever others are there."
        rows += [
            ["Rollouts whose actions add up", share(found.additive_rollouts)],
            ["Variance in value that adding up misses, median", share(found.interaction_share)],
            ["Pairs worth less together than apart (substitutes)", share(found.substitute_pairs)],
            ["Pairs worth more together than apart (complements)", share(found.complement_pairs)],
        ]
    return ReportTable("What the actions are worth together", caption, ["Measure", ""], rows)


def _pairs(report: AuditReport) -> ReportTable:
    def row(kind: str, pair: Pair) -> list[str | Figure]:
        index = Figure(f"{pair.interaction_index:+.4g}")
        return [kind, *pair.actions, f"{pair.group}, rollout {pair.rollout}", index]

    found = report.interactions
    return ReportTable(
        "The pairs that interact most",
        "The Shapley interaction index is how much more two actions are worth together than apart, "
        "averaged over the other actions that may be there.",
        ["Kind", "Action", "With", "Group", "Index"],
        [row("substitutes", pair) for pair in found.strongest_substitutes]
        + [row("complements", pair) for pair in found.strongest_complements],
    )


def _actions(report: AuditReport) -> ReportTable:
    kinds = [name for name in _KINDS if getattr(report.actions, name).estimate or name == "wasted"]
    places = report.actions_by_turn or report.actions_by_position
    return ReportTable(
        "Which actions earn credit",
        "An action added nothing if its rollout is worth as much without it, given the earlier "
        "turns. With only answers for labels, that includes one that found a stepping stone. A "
        "duplicate found the same as an earlier action, and a harmful one has negative credit.",
        ["Action", "Mean Shapley credit", *(_KINDS[name] for name in kinds)],
        [
            [each.label, amount(each.mean_credit), *(share(getattr(each, k)) for k in kinds)]
            for each in (*places[:_ROWS_SHOWN], report.actions)
        ],
    )


def _waste(report: AuditReport) -> ReportTable:
    return ReportTable(
        "The rollouts that waste most",
        "Each is the worst of its group.",
        ["Question", "Rollout", "Wasted", "The actions that added nothing"],
        [
            [
                _question(each.query or each.group),
                each.rollout,
                Figure(f"{sum(each.wasted)} of {len(each.wasted)}"),
                _brief("; ".join(itertools.compress(each.actions, each.wasted)), 240),
            ]
            for each in report.most_wasteful
            if report.actions_by_turn
        ],
    )


def _rewards(report: AuditReport) -> ReportTable:
    turns = report.rewards.by_turn if report.rewards else []
    known = [each for each in turns if each.agreement.groups]
    return ReportTable(
        "Whether credit agrees with your reward",
        "Agreement is 1 if the rollouts whose turn added more got higher rewards in proportion, 0 "
        "if the two are unrelated, and -1 if they got lower ones. It needs a group in which both "
        "differ. Trust is the share of a turn's shifts that a Shaper may come to apply.",
        ["Turn", "Agreement", "Groups", "Share of shifts", "Trust"],
        [
            [
                str(each.turn),
                number(each.agreement, ".2f"),
                Figure(f"{each.agreement.groups:,}"),
                Figure(f"{each.share_of_shifts:.0%}"),
                Figure(f"{each.trust:.0%}"),
            ]
            for each in known[:_ROWS_SHOWN]
        ],
    )


def _walk(report: AuditReport) -> ReportTable:
    if not (example := report.example) or not example.turns:
        return ReportTable("", "", [], [])
    credits = example.credits.get("loo", example.credits["shapley"])
    return ReportTable(
        f"One rollout: {_question(example.query or example.group)}",
        f"Under GRPO each of its searches has the advantage {example.advantage:+.2f}. casi "
        "compares a search's credit with that of the same turn in the question's other rollouts, "
        "and with full trust gives it the advantage below.",
        ["Turn", "Search", "Found", "Outcome", "Credit", "Advantage"],
        [
            [
                str(turn),
                _brief(label),
                _brief(each.found),
                _KINDS[each.kinds[-1]].lower() if each.kinds else "added value",
                Figure(f"{credit:.3g}"),
                Figure(f"{each.advantage:+.2f}"),
            ]
            for turn, label, each, credit in zip(
                example.turns, example.actions, example.walk, credits, strict=True
            )
        ],
    )


def _question(text: str) -> str:
    """A long prompt ends with its question."""
    return _brief(text[::-1])[::-1]


def _brief(text: str, length: int = 100) -> str:
    line = " ".join(text.split())
    return line if len(line) <= length else line[: length - 3] + "..."


def _shaping(report: AuditReport) -> ReportTable:
    columns = report.shaping
    rows: list[list[str | Figure]] = []
    if columns:
        rows.append(["Offsets cut off at kappa", *(share(c.at_bound) for c in columns)])
        rows += [
            [f"Advantages that change sign at beta {beta}"]
            + [share(c.sign_changes[beta]) for c in columns]
            for beta, changes in columns[0].sign_changes.items()
            if changes.groups
        ]
    return ReportTable(
        f"What beta and kappa do under {report.recommendation.options['method']}",
        "An action's advantage is its rollout's plus beta times its offset. The offset is its "
        "credit less that of the actions it is compared with, in standard deviations, and is cut "
        "off at kappa.",
        ["Share of", *(f"kappa {each.kappa:g}" for each in columns)],
        rows,
    )
