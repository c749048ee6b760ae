"""Each promise that an evaluator or scorer makes, and the trial that could break it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from casi.check.subject import Subject
from casi.errors import EvaluatorError
from casi.plugins.calls import Answers, join_answers
from casi.pools import Pool

Numbers = NDArray[np.float64]
Status = Literal["ok", "broken", "untested"]

_ASKED_ALONE = 6


@dataclass(frozen=True)
class TrialResult:
    promise: str
    status: Status
    detail: str


@dataclass
class CheckReport:
    name: str
    version: str
    kind: Literal["evaluator", "scorer"]
    findings: list[TrialResult] = field(default_factory=list)
    backends: list[str] = field(default_factory=list)
    seconds_in_a_batch: float | None = None
    """For one call, as is the next."""
    seconds_alone: float | None = None
    calls: int = 0

    @property
    def broken(self) -> list[str]:
        return [finding.promise for finding in self.findings if finding.status == "broken"]


def run_trials(subject: Subject, pools: Sequence[Pool]) -> CheckReport:
    info = subject.info
    report = CheckReport(info.name, subject.version, "scorer" if info.provides else "evaluator")
    try:
        report.findings.extend(_Trials(subject, pools, report).findings())
    except EvaluatorError as error:
        kept = [finding for finding in report.findings if finding.promise != "answers"]
        report.findings = [TrialResult("answers", "broken", f"It {error}"), *kept]
    report.calls = subject.calls
    return report


class _Trials:
    """Changes one thing at a time about the calls that a server would send, and compares."""

    def __init__(self, subject: Subject, pools: Sequence[Pool], report: CheckReport) -> None:
        self._subject = subject
        self._report = report
        self._info = subject.info
        self._whole = pools
        self._sent = [self._as_sent(pool) for pool in pools]
        self._first = subject.ask(self._sent)

    def findings(self) -> Iterator[TrialResult]:
        yield self._answers()
        repeat, self._report.seconds_in_a_batch = self._timed([self._sent])
        steady = self._compare(
            "deterministic",
            repeat,
            kept="The same calls got the same answers.",
            cause="Asking again",
            remedy="Seed it, or take a median with casi-server --repeats.",
        )
        yield steady
        alone, self._report.seconds_alone = self._timed([[p] for p in self._sent[:_ASKED_ALONE]])
        promises = ["batch", "uses_query", "uses_context"]
        if not self._info.provides:
            promises.insert(1, "depth")
        if steady.status == "broken":
            yield from (
                TrialResult(each, "untested", "Its noise would hide this.") for each in promises
            )
            return
        yield self._batch(alone)
        if "depth" in promises:
            yield self._depth()
        yield self._use_of("query", self._info.uses_query)
        yield self._use_of("context", self._info.uses_context)

    def _answers(self) -> TrialResult:
        if self._info.provides:
            gives, has_gains = "a " + " and a ".join(sorted(self._info.provides)), True
        else:
            has_gains = bool(self._first[:, 1].all())
            gives = "gains" if has_gains else "a total"
        self._report.backends = ["pr_filter", "pr_rerun"] if has_gains else ["pr_rerun"]
        detail = f"It gave {gives} for each of {len(self._sent)} calls."
        if len(self._first) > 1 and (self._first == self._first[0]).all():
            detail += " All were the same, so these calls show little."
        if "value" in self._info.provides and self._first[:, 1].min() < 0:
            detail += (
                " Some values are below 0, so finding nothing is worth more than finding them."
            )
        return TrialResult("answers", "ok", detail)

    def _batch(self, alone: Numbers) -> TrialResult:
        backwards = self._subject.ask(self._sent[::-1])[::-1]
        return self._compare(
            "batch",
            max(alone, backwards, key=self._change),
            kept="Answers were the same alone, and in another order.",
            cause="Asking alone or in another order",
            remedy="No answer may depend on the other calls, since it is cached without them.",
        )

    def _depth(self) -> TrialResult:
        depth = self._info.depth
        if not depth:
            return TrialResult("depth", "ok", "It declares none, and is sent whole pools.")
        if all(len(pool.keys) <= depth for pool in self._whole):
            return TrialResult(
                "depth", "untested", f"No pool was longer than its depth of {depth}."
            )
        uncut = [self._as_sent(pool, cut=False) for pool in self._whole]
        try:
            answers = self._subject.ask(uncut)
        except EvaluatorError as error:
            return TrialResult("depth", "untested", f"On pools longer than {depth}, it {error}")
        return self._compare(
            "depth",
            answers,
            kept=f"Candidates past the first {depth} changed nothing.",
            cause=f"Sending the candidates past the first {depth}",
            remedy="A server cuts them off, so raise `depth` or remove it.",
        )

    def _use_of(self, name: str, used: bool) -> TrialResult:
        promise = f"uses_{name}"
        if not any(getattr(pool, name) for pool in self._whole):
            return TrialResult(promise, "untested", f"The groups have no {name}.")
        if used:
            return TrialResult(promise, "ok", f"It is sent the {name}, and cached by it.")
        told = [
            dataclasses.replace(sent, **{name: getattr(whole, name)})
            for sent, whole in zip(self._sent, self._whole, strict=True)
        ]
        return self._compare(
            promise,
            self._subject.ask(told),
            kept=f"The {name} changed nothing, as it declares.",
            cause=f"Sending the {name}",
            remedy=f"A server leaves it blank, so set `{promise}` to True.",
        )

    def _as_sent(self, pool: Pool, *, cut: bool = True) -> Pool:
        end = self._info.depth if cut else None
        whole = pool.keys, pool.rank_scores, pool.values, pool.texts, pool.payloads
        columns: list[Any] = [None if column is None else column[:end] for column in whole]
        return Pool(
            pool.query if self._info.uses_query else "",
            pool.context if self._info.uses_context else {},
            *columns,
        )

    def _timed(self, batches: Sequence[Sequence[Pool]]) -> tuple[Numbers, float]:
        before = self._subject.seconds
        numbers = _stacked([self._subject.ask(batch) for batch in batches])
        return numbers, (self._subject.seconds - before) / len(numbers)

    def _change(self, answers: Numbers) -> float:
        """The largest difference from the first answers, as a share of the largest magnitude."""
        both = _stacked([self._first, answers])
        differences = np.abs(both[: len(answers)] - both[len(self._first) :])
        if self._info.provides:  # a rank_score and a value each have their own scale
            scale = np.abs(both).max(axis=0)
        else:
            scale = np.abs(np.delete(both, 1, axis=1)).max()
            differences = np.delete(differences, 1, axis=1)
        return float((differences / np.where(scale, scale, 1)).max())

    def _compare(
        self, promise: str, answers: Numbers, *, kept: str, cause: str, remedy: str
    ) -> TrialResult:
        change, tolerance = self._change(answers), self._info.tolerance
        if change <= max(tolerance, 1e-14):
            return TrialResult(promise, "ok", kept)
        if change < 0.02:
            remedy = f"If that is rounding, raise its `tolerance` from {tolerance:g}. {remedy}"
        detail = f"{cause} moved an answer by {change:.2g} of the largest. {remedy}"
        return TrialResult(promise, "broken", detail)


def _stacked(parts: Sequence[Numbers]) -> Numbers:
    return join_answers(list(map(Answers, parts))).numbers
