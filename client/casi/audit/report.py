"""Runs an audit. `Report` is its result, and the shape of `casi audit --json`."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from casi.audit.actions import ActionKinds, ActionSurvey
from casi.audit.agreement import Agreement, measure_agreement, summarise_agreement
from casi.audit.batches import batches
from casi.audit.costs import mean_costs, measure_costs
from casi.audit.explanation import Chooser, Explanation, explain
from casi.audit.interactions import Interactions, InteractionSurvey
from casi.audit.passes import Case, Passes, chunks
from casi.audit.reference import Reference
from casi.audit.samples import Samples
from casi.audit.shaping import Shaping, measure_shaping, summarise_shaping
from casi.audit.study import REFERENCE, Study, is_builtin
from casi.audit.verdict import Verdict, decide
from casi.bootstrap import Interval
from casi.client import Client
from casi.errors import CasiError, InvalidInputError
from casi.files import Entry

if TYPE_CHECKING:
    from casi.files.trec import Collection


@dataclass(frozen=True)
class Report:
    verdict: Verdict
    evaluator: str
    options: dict[str, Any]
    groups: int
    rollouts: int
    groups_without_reward: int
    evaluator_calls: int
    """Spent on the audit."""
    mean_value: Interval
    mean_normalised_value: Interval | None
    """For TREC runs, over the value of each topic's ideal ranking: with `dcg`, this is nDCG."""
    calls_per_rollout: dict[str, float]
    agreement: dict[str, Agreement]
    interactions: Interactions
    actions: ActionKinds
    actions_by_position: list[ActionKinds]
    shaping: list[Shaping]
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


def dry_run(client: Client, entries: Iterable[Entry], set_done: Callable[[int], None]) -> DryRun:
    """The most that `run_audit` would spend on these groups. Spends nothing."""
    passes, all_cases = _begin(client, entries, set_done)
    groups = calls = 0
    for cases in all_cases:
        planned = passes.most_calls(cases)
        groups, calls = groups + len(planned), calls + sum(planned)
    return DryRun(passes.study.server.evaluator, groups, calls, passes.errors)


def run_audit(
    client: Client,
    entries: Iterable[Entry],
    set_done: Callable[[int], None],
    reference: Reference,
    chooser: Chooser,
    collection: Collection | None = None,
) -> Report:
    """Audits under the first group's backend, holding only a chunk of groups at a time.

    `set_done` gets each entry's progress. `collection` is where the entries came from, if TREC.
    """
    passes, all_cases = _begin(client, entries, set_done)
    survey = _Survey(passes, reference, chooser, collection)
    for cases in all_cases:
        survey.measure(passes.answer(reference.attach(cases, passes.errors)))
    return survey.report()


def _begin(
    client: Client, entries: Iterable[Entry], set_done: Callable[[int], None]
) -> tuple[Passes, Iterator[list[Case]]]:
    errors: list[str] = []
    all_cases = chunks(entries, errors)
    first = next(all_cases, None)
    if first is None:
        raise _nothing_to_audit(errors)
    study = Study.of(client.describe(), first[0].group)
    return Passes(client, study, set_done, errors), itertools.chain([first], all_cases)


def _nothing_to_audit(errors: list[str]) -> InvalidInputError:
    if not errors:
        return InvalidInputError("nothing to audit: the input has no rollout with an action")
    return InvalidInputError(f"nothing to audit: {len(errors):,} refused. The first: {errors[0]}")


class _Survey:
    """Measures chunk after chunk, then summarises."""

    def __init__(
        self, passes: Passes, reference: Reference, chooser: Chooser, collection: Collection | None
    ) -> None:
        self._passes, self._study = passes, passes.study
        self._reference, self._chooser = reference, chooser
        self._collection = collection
        self._samples = Samples()
        self._actions = ActionSurvey(self._samples, self._study.tolerance)
        self._interactions = InteractionSurvey(self._samples, self._study.tolerance)
        self._counts: Counter[str] = Counter()

    def measure(self, cases: list[Case]) -> None:
        samples = self._samples
        for case in cases:
            self._measure_values(case)
        if self._collection and is_builtin(self._study.server):
            self._measure_against_ideal(cases, self._collection)
        for batch in batches(cases):
            measure_agreement(batch, samples, self._study.tolerance)
            measure_costs(batch, samples, self._study)
            measure_shaping(batch, samples, self._study)
            self._interactions.measure(batch)
            self._actions.measure(batch)
            self._chooser.consider(batch)

    def report(self) -> Report:
        samples, study, passes = self._samples, self._study, self._passes
        if ("cosine", "shapley") not in samples:
            raise _nothing_to_audit(passes.errors)
        rules = [rule for rule in (*study.rules, REFERENCE) if ("cosine", rule) in samples]
        agreement = {rule: summarise_agreement(samples, rule) for rule in rules}
        costs, interactions = mean_costs(samples, study), self._interactions.summarise()
        notes = list(self._notes())
        return Report(
            decide(study, agreement, costs, interactions),
            study.server.evaluator,
            study.options,
            self._counts["groups"],
            self._counts["rollouts"],
            self._counts["groups without reward"],
            passes.evaluator_calls,
            samples.mean("value"),
            samples.mean("normalised value") if "normalised value" in samples else None,
            costs,
            agreement,
            interactions,
            self._actions.overall(),
            self._actions.by_position(),
            summarise_shaping(samples, study),
            self._example(notes),
            notes,
            passes.errors,
        )

    def _measure_values(self, case: Case) -> None:
        result, counts = case.results["shapley"], self._counts
        values = [rollout.value for rollout in result.rollouts]
        self._samples.add("value", np.array([case.number]), values)
        counts["groups"] += 1
        counts["without actions"] += sum(not each.actions for each in case.group.rollouts)
        counts["without permutation"] += "permutation" not in case.results
        counts["rollouts"] += len(values)
        counts["groups without reward"] += not any(values)
        counts["estimated"] += sum(not rollout.exact for rollout in result.rollouts)
        counts["without tables"] += not result.options.return_subset_values
        counts["other options"] += not self._study.has_options_of(case.group)
        counts["other rewards"] += sum(
            rollout.reward is not None
            and not math.isclose(rollout.reward, value, rel_tol=1e-6, abs_tol=1e-12)
            for rollout, value in zip(case.group.rollouts, values, strict=True)
        )

    def _measure_against_ideal(self, cases: list[Case], topics: Collection) -> None:
        judged = [case for case in cases if case.group.id in topics.grades]
        ideals = self._passes.client.stream_values([topics.ideal(case.group) for case in judged])
        for case, (ideal,) in zip(judged, ideals, strict=True):
            value = case.results["shapley"].rollouts[0].value / ideal if ideal else 0
            self._samples.add("normalised value", np.array([case.number]), value)

    def _notes(self) -> Iterator[str]:
        if self._collection:
            yield from self._collection.gaps()
        counts = self._counts
        unused = len(self._reference.replays) - len(self._reference.used)
        for count, note in (
            (counts["without actions"], "Rollouts with no action, which count only by value"),
            (counts["without permutation"], "Groups not sampled for permutation, or refused"),
            (counts["estimated"], "Rollouts where Shapley itself is an estimate"),
            (counts["without tables"], "Groups with too many subsets to measure interactions"),
            (counts["other options"], "Groups whose options are not those of the first"),
            (counts["other rewards"], "Rollouts whose reward is not the value of all actions"),
            (unused, "Reference ids that match no group"),
        ):
            if count:
                yield f"{note}: {count:,}."
        for rule, errors in self._passes.uncompared.items():
            if errors:
                yield f"Groups refused for {rule}: {len(errors):,}. The first: {errors[0]}"

    def _example(self, notes: list[str]) -> Explanation | None:
        """Hours of calls are not lost for want of an example: the reason goes to `notes`."""
        try:
            if self._chooser.row is None:
                raise InvalidInputError("none with an action has that group id and index")
            return explain(self._passes.client, self._study, self._chooser.row)
        except CasiError as error:
            notes.append(f"No rollout is explained: {error}")
            return None
