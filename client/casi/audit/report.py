"""Runs an audit. `AuditReport` is its result, and the shape of `casi audit --json`."""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from casi.audit import measures
from casi.audit.bootstrap import Interval
from casi.audit.explanation import Explainer, Explanation
from casi.audit.interactions import Interactions, InteractionSurvey
from casi.audit.measurements import Measurements
from casi.audit.measures import ActionKinds, Shaping, Signal, Similarity
from casi.audit.no_signal import why_no_signal
from casi.audit.passes import EXACT_METHODS, RULES, Case, Passes
from casi.audit.recommendation import PAPER, Findings, Recommendation, Run, recommend
from casi.audit.reference import Reference
from casi.audit.rewards import RewardEvidence, RewardSurvey
from casi.audit.rollouts import Rollouts
from casi.audit.waste import WastefulRollout, action_kinds, most_wasteful
from casi.check.noise import check_noise, most_noise_calls
from casi.client import Client
from casi.errors import InvalidInputError
from casi.files import Entry
from casi.files.transcripts import standardised
from casi.files.trec import Collection
from casi.groups import Group
from casi.options import Options
from casi.trainers.trust import TRAINER_DEFAULTS

SET_BY_THE_AUDIT = ("method", "return_subset_values")
_BETAS = (0.2, 0.5, 1.0, 2.0)


@dataclass(frozen=True)
class AuditReport:
    recommendation: Recommendation
    wasted_share: float
    """Of the actions, those that added nothing."""
    most_wasteful: list[WastefulRollout]
    agreement: list[float] | None
    """By turn, the mean over groups. None unless rewards differ in some group."""
    rewards: RewardEvidence | None
    evaluator: str
    options: dict[str, Any]
    """Those in force for the first group."""
    groups: int
    rollouts: int
    groups_without_reward: int
    evaluator_calls: int
    """Spent on the audit."""
    mean_value: Interval
    mean_normalised_value: Interval | None
    """For TREC runs, over the value of each topic's ideal ranking: with `dcg`, this is nDCG."""
    calls_per_rollout: dict[str, float]
    signal: dict[str, Signal]
    similarity: dict[str, Similarity]
    """To Shapley. With one search per turn all methods are the same, and are left out."""
    interactions: Interactions
    actions: ActionKinds
    actions_by_position: list[ActionKinds]
    actions_by_turn: list[ActionKinds]
    shaping: list[Shaping]
    """Under the recommended method."""
    example: Explanation | None
    notes: list[str]
    errors: list[str]
    """One for each group that was left out."""


@dataclass(frozen=True)
class DryRun:
    evaluator: str
    groups: int
    most_evaluator_calls: int
    errors: list[str]


class Audit:
    """Reads the entries once, and holds only a piece of them at a time.

    `topics` is where they came from, if they are TREC runs. `flags` are the options that the user
    asked for, and `set_done` gets each entry's progress.
    """

    def __init__(
        self,
        client: Client,
        entries: Iterable[Entry],
        topics: Collection | None,
        flags: Options,
        reference: Reference,
        set_done: Callable[[int], None],
    ) -> None:
        errors: list[str] = []
        self._remarks: Counter[str] = Counter()
        cases = _readable_cases(entries, reference, errors, self._remarks)
        if (first := next(cases, None)) is None:
            raise _nothing_to_audit(errors)
        kappa = (
            flags.kappa or (PAPER if flags.backend == "pr_filter" else TRAINER_DEFAULTS).kappa or 1
        )
        self._kappas = kappa / 2, kappa, kappa * 2
        self._betas = sorted({*_BETAS, flags.beta or _BETAS[0]})
        self._passes = Passes(client, flags.backend or "pr_rerun", set_done, errors)
        self._pieces = self._passes.pieces(itertools.chain([first], cases))
        self._reference = reference
        self._topics, self._evaluator = topics, self._passes.evaluator(first.group)
        self._evaluator_name = first.group.options.evaluator
        self._samples = Measurements()
        self._actions = measures.ActionSurvey(self._samples)
        self._interactions = InteractionSurvey(self._samples)
        self._rewards = RewardSurvey()
        self._wasteful: list[WastefulRollout] = []
        self._counts: Counter[str] = Counter()
        self._options: Options | None = None  # those in force for the first group

    def dry_run(self) -> DryRun:
        """The most that `run` would spend. Spends nothing."""
        passes, groups, calls = self._passes, 0, 0
        for number, piece in enumerate(self._pieces):
            if number == 0 and self._evaluator.kind == "evaluator":
                calls += most_noise_calls(passes.client, [case.group for case in piece])
            most = passes.most_calls(piece)
            groups, calls = groups + len(most), calls + sum(most) + len(self._ideals(piece))
        return DryRun(self._evaluator.evaluator, groups, calls, passes.errors)

    def run(self, run: Run, explainer: Explainer) -> AuditReport:
        passes, remark, causes = self._passes, None, []
        for number, piece in enumerate(self._pieces):
            cases = passes.answer(piece)
            if number == 0 and self._evaluator.kind == "evaluator":
                remark = check_noise(passes.client, [case.group for case in piece])
            self._measure_groups(cases)
            self._measure_against_ideal(cases)
            if any(case.widest_turn for case in cases):
                rollouts = Rollouts(cases)
                self._measure_rollouts(rollouts, explainer)
                causes.append(why_no_signal(rollouts, self._evaluator.kind == "builtin"))
        if self._options is None or not causes:
            raise _nothing_to_audit(passes.errors)
        if all(causes):
            raise InvalidInputError(f"the data carries no signal: {causes[0]}")
        notes = [*filter(None, [remark]), *self._notes(explainer)]
        return self._report(_stated(self._options), run, explainer.example, notes)

    def _report(
        self, options: dict[str, Any], run: Run, example: Explanation | None, notes: list[str]
    ) -> AuditReport:
        passes, samples, counts = self._passes, self._samples, self._counts
        rules = [r for r in RULES if ("cosine", r) in samples and ("calls", r) in samples]
        signal = {rule: measures.summarise_signal(samples, rule) for rule in rules}
        costs = {rule: samples.mean(("calls", rule)).estimate for rule in rules}
        rewards, actions = self._rewards.summarise(), self._actions.overall()
        turns = rewards.by_turn if rewards else []
        has_turns = 2 * counts["turns"] > counts["groups"]
        size = counts["rollouts"] / counts["groups"]
        # A name that the user did not give may mean nothing to the server that they train with.
        in_force = options | {"evaluator": self._evaluator_name}
        findings = Findings(in_force, has_turns, size, signal, costs, turns)
        recommendation = recommend(findings, run, self._evaluator.flags)
        compared = [*rules, "reference"] if ("cosine", "reference") in samples else rules
        if has_turns and not counts["parallel"]:
            compared = [rule for rule in compared if rule not in EXACT_METHODS]
        method = recommendation.options["method"]
        return AuditReport(
            recommendation,
            actions.wasted.estimate,
            self._wasteful,
            [each.agreement.estimate for each in turns] or None,
            rewards,
            self._evaluator.evaluator,
            options,
            counts["groups"],
            counts["rollouts"],
            counts["without reward"],
            passes.client.evaluator_calls,
            samples.mean("value"),
            samples.mean("normalised value") if "normalised value" in samples else None,
            costs,
            signal,
            {rule: measures.summarise_similarity(samples, rule) for rule in compared},
            self._interactions.summarise(),
            actions,
            self._actions.by_position(),
            self._actions.by_turn(),
            measures.summarise_shaping(samples, method, self._kappas, self._betas),
            example,
            notes,
            passes.errors,
        )

    def _measure_rollouts(self, rollouts: Rollouts, explainer: Explainer) -> None:
        kinds = action_kinds(rollouts)
        measures.measure_rules(rollouts, self._samples)
        measures.measure_shaping(rollouts, self._samples, self._kappas, self._betas)
        self._actions.measure(rollouts, kinds)
        self._interactions.measure(rollouts)
        self._rewards.measure_shifts(rollouts)
        self._wasteful = most_wasteful(rollouts, kinds["wasted"], self._wasteful)
        explainer.consider(rollouts, kinds, self._passes.client)

    def _measure_groups(self, cases: list[Case]) -> None:
        self._rewards.measure_groups(cases)
        samples, counts = self._samples, self._counts
        for case in cases:
            result, number = case.results["shapley"], np.array([case.number])
            self._options = self._options or result.options
            values = [rollout.value for rollout in result.rollouts]
            samples.add("value", number, values)
            for rule, calls in case.costs.items():
                samples.add(("calls", rule), number, [calls / len(values)] * len(values))
            counts["groups"] += 1
            counts["rollouts"] += len(values)
            counts["turns"] += case.has_turns
            counts["parallel"] += case.widest_turn > 1
            counts["without reward"] += not any(values)
            self._remarks.update(dict(_remarks(case, self._options)))

    def _ideals(self, cases: list[Case]) -> list[tuple[Case, Group]]:
        """Each judged topic, and its ideal ranking."""
        if not (self._topics and self._evaluator.kind == "builtin"):
            return []
        judged = [case for case in cases if case.group.id in self._topics.grades]
        return [(case, self._topics.ideal(case.group)) for case in judged]

    def _measure_against_ideal(self, cases: list[Case]) -> None:
        judged = self._ideals(cases)
        ideals = self._passes.client.stream_values(group for _, group in judged)
        for (case, _), (ideal,) in zip(judged, ideals, strict=True):
            value = case.results["shapley"].rollouts[0].value / ideal if ideal else 0
            self._samples.add("normalised value", np.array([case.number]), value)

    def _notes(self, explainer: Explainer) -> Iterator[str]:
        if self._topics:
            yield from self._topics.gaps()
        mixed = self._counts["turns"] % self._counts["groups"]
        self._remarks["Groups that have turns, though others do not"] = mixed
        self._remarks["Reference ids that match no group"] = len(self._reference.unused)
        yield from (f"{note}: {count:,}." for note, count in self._remarks.items() if count)
        for rule, errors in self._passes.uncompared.items():
            yield f"Groups refused for {rule}: {len(errors):,}. The first: {errors[0]}"
        if explainer.example is None:
            yield f"No rollout is explained: {explainer.failure}"


def _readable_cases(
    entries: Iterable[Entry], reference: Reference, errors: list[str], remarks: Counter[str]
) -> Iterator[Case]:
    """The errors of the other entries go to `errors`."""
    for number, entry in enumerate(entries):
        if not entry.is_judged:
            remarks["Questions left out, as no passage can hold an answer such as yes or no"] += 1
            continue
        try:
            if isinstance(group := entry.content, InvalidInputError):
                raise group
            if not any(each.advantage for each in group.rollouts):  # it may come before training
                group = dataclasses.replace(group, rollouts=standardised(group.rollouts))
            for rollout in group.rollouts:
                rollout.advantage = rollout.advantage or 0.0
            yield Case(group, number, entry, reference.medians(group))
        except InvalidInputError as error:
            errors.append(entry.locate(error))


def _remarks(case: Case, first: Options) -> Iterator[tuple[str, int]]:
    """What the notes count."""
    result = case.results["shapley"]
    rollouts, options = result.rollouts, result.options
    idle = sum(not len(each.credits) for each in rollouts)
    yield "Rollouts with no action, which count only by value", idle
    yield "Rollouts where Shapley itself is an estimate", sum(not each.exact for each in rollouts)
    differs = options is not first and _stated(options) != _stated(first)
    yield "Groups whose options are not those of the first", differs
    if not case.has_turns:  # an agent is rewarded for its answer, so that is no fault there
        has_tables = options.return_subset_values
        yield "Groups with too many subsets to measure interactions", not has_tables
        yield "Rollouts whose reward is not the value of all actions", result.reward_mismatches


def _stated(options: Options) -> dict[str, Any]:
    return {name: value for name, value in options.given().items() if name not in SET_BY_THE_AUDIT}


def _nothing_to_audit(errors: list[str]) -> InvalidInputError:
    if not errors:
        return InvalidInputError(
            "nothing to audit: no rollout has an action. In a log, that is a turn with tool output "
            "after it, for a question whose answer a passage can hold"
        )
    cause = f"{len(errors):,} refused. The first: {errors[0]}"
    if "needs a value" in errors[0]:
        cause += ". For a job's record, give its --evaluator, --scorer or --server"
    return InvalidInputError(f"nothing to audit: {cause}")
