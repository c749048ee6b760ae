"""Runs an audit. `Report` is its result, and the shape of `casi audit --json`."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from casi.audit import measures
from casi.audit.bootstrap import Interval
from casi.audit.explanation import Explainer, Explanation
from casi.audit.interactions import Interactions, InteractionSurvey
from casi.audit.measures import ActionKinds, Agreement, Shaping, Signal
from casi.audit.no_signal import SignalCheck
from casi.audit.passes import RULES, Case, Passes, readable_cases
from casi.audit.recommendation import BEST, PAPER, Recommendation, Run, recommend
from casi.audit.reference import Reference
from casi.audit.rollouts import Rollouts
from casi.audit.samples import Samples
from casi.check.noise import check_noise, most_noise_calls
from casi.client import Client
from casi.errors import InvalidInputError
from casi.files import Entry
from casi.files.trec import Collection
from casi.groups import Group
from casi.options import Options

SET_BY_THE_AUDIT = ("method", "return_subset_values")
_BETAS = (0.2, 0.5, 1.0, 2.0)


@dataclass(frozen=True)
class Report:
    recommendation: Recommendation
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
    agreement: dict[str, Agreement]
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
        set_done: Callable[[int], None],
    ) -> None:
        errors: list[str] = []
        cases = readable_cases(entries, errors)
        if (first := next(cases, None)) is None:
            raise _nothing_to_audit(errors)
        kappa = flags.kappa or (PAPER if flags.backend == "pr_filter" else BEST).kappa or 1
        kappas = kappa / 2, kappa, kappa * 2
        self._betas = sorted({*_BETAS, flags.beta or _BETAS[0]})
        self._passes = Passes(client, flags.backend or "pr_rerun", kappas, set_done, errors)
        self._pieces = self._passes.pieces(itertools.chain([first], cases))
        self._topics, self._evaluator = topics, self._passes.evaluator(first)
        self._evaluator_name = first.group.options.evaluator
        self._samples = Samples()
        self._actions = measures.ActionSurvey(self._samples)
        self._interactions = InteractionSurvey(self._samples)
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

    def run(self, run: Run, reference: Reference, explainer: Explainer) -> Report:
        passes, samples = self._passes, self._samples
        check = SignalCheck(self._evaluator.kind == "builtin")
        remark = None
        for number, piece in enumerate(self._pieces):
            cases = passes.answer(reference.attach(piece, passes.errors))
            if number == 0 and self._evaluator.kind == "evaluator":
                remark = check_noise(passes.client, [case.group for case in piece]).remark
            self._measure_groups(cases)
            self._measure_against_ideal(cases)
            if any(case.widest_turn for case in cases):
                rollouts = Rollouts(cases)
                measures.measure_rules(rollouts, samples)
                measures.measure_shaping(rollouts, samples, passes.kappas, self._betas)
                self._actions.measure(rollouts)
                self._interactions.measure(rollouts)
                check.look_at(rollouts)
                explainer.consider(rollouts, passes.client)
        if self._options is None or ("cosine", "shapley") not in samples:
            raise _nothing_to_audit(passes.errors)
        check.refuse_if_none()
        notes = [*filter(None, [remark]), *self._notes(reference, explainer)]
        return self._report(_stated(self._options), run, explainer.example, notes)

    def _report(
        self, options: dict[str, Any], run: Run, example: Explanation | None, notes: list[str]
    ) -> Report:
        passes, samples, counts = self._passes, self._samples, self._counts
        rules = [r for r in RULES if ("cosine", r) in samples and ("calls", r) in samples]
        signal = {rule: measures.summarise_signal(samples, rule) for rule in rules}
        costs = {rule: samples.mean(("calls", rule)).estimate for rule in rules}
        if ("cosine", "reference") in samples:
            rules.append("reference")
        # A name that the user did not give may mean nothing to the server that they train with.
        in_force = options | {"evaluator": self._evaluator_name}
        has_turns, size = (
            2 * counts["turns"] > counts["groups"],
            counts["rollouts"] / counts["groups"],
        )
        recommendation = recommend(in_force, has_turns, signal, costs, run, size)
        method = recommendation.options["method"]
        return Report(
            recommendation,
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
            {rule: measures.summarise_agreement(samples, rule) for rule in rules},
            self._interactions.summarise(),
            self._actions.overall(),
            self._actions.by_position(),
            self._actions.by_turn(),
            measures.summarise_shaping(samples, method, passes.kappas, self._betas),
            example,
            notes,
            passes.errors,
        )

    def _measure_groups(self, cases: list[Case]) -> None:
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
            counts["without reward"] += not any(values)
            counts["without actions"] += case.turns.count((0,))
            counts["estimated"] += sum(not rollout.exact for rollout in result.rollouts)
            counts["without tables"] += not (result.options.return_subset_values or case.has_turns)
            if not case.has_turns:  # an agent is rewarded for its answer, so it is no fault there
                counts["other rewards"] += sum(
                    rollout.reward is not None
                    and not math.isclose(rollout.reward, value, rel_tol=1e-6, abs_tol=1e-12)
                    for rollout, value in zip(case.group.rollouts, values, strict=True)
                )
            if result.options is not self._options:
                counts["other options"] += _stated(result.options) != _stated(self._options)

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

    def _notes(self, reference: Reference, explainer: Explainer) -> Iterator[str]:
        if self._topics:
            yield from self._topics.gaps()
        counts = self._counts
        for count, note in (
            (counts["without actions"], "Rollouts with no action, which count only by value"),
            (counts["estimated"], "Rollouts where Shapley itself is an estimate"),
            (counts["without tables"], "Groups with too many subsets to measure interactions"),
            (counts["other options"], "Groups whose options are not those of the first"),
            (counts["other rewards"], "Rollouts whose reward is not the value of all actions"),
            (counts["turns"] % counts["groups"], "Groups that have turns, though others do not"),
            (len(reference.replays) - len(reference.used), "Reference ids that match no group"),
        ):
            if count:
                yield f"{note}: {count:,}."
        for rule, errors in self._passes.uncompared.items():
            yield f"Groups refused for {rule}: {len(errors):,}. The first: {errors[0]}"
        if explainer.example is None:
            yield f"No rollout is explained: {explainer.failure}"


def _stated(options: Options) -> dict[str, Any]:
    return {name: value for name, value in options.given().items() if name not in SET_BY_THE_AUDIT}


def _nothing_to_audit(errors: list[str]) -> InvalidInputError:
    if not errors:
        return InvalidInputError("nothing to audit: the input has no rollout with an action")
    return InvalidInputError(f"nothing to audit: {len(errors):,} refused. The first: {errors[0]}")
