"""Asks the service for every rule's credits.

Groups go a chunk at a time and rule by rule: the server computes neighbours with the same options
together, and what the first rule paid for is still in its cache for the others.
"""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from casi import limits
from casi.audit.games import Floats
from casi.audit.study import Study
from casi.client import Client
from casi.errors import CasiError, UnavailableError
from casi.files import Entry
from casi.groups import Group
from casi.results import Result

_CHUNK_GROUPS = 256
_CHUNK_BYTES = 64 * 2**20
_ALWAYS_SAMPLED = 1000


@dataclass
class Case:
    """A group, and what the service has said of it."""

    group: Group
    number: int
    place: str
    progress: int
    reference: dict[int, Floats] = field(default_factory=dict)
    """By rollout: the user's subset values, each the median of its replays."""
    results: dict[str, Result] = field(default_factory=dict)
    """By rule."""
    by_kappa: dict[float, Result] = field(default_factory=dict)


@dataclass
class Passes:
    client: Client
    study: Study
    set_done: Callable[[int], None]
    errors: list[str]
    """One for each group that is left out."""
    uncompared: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """By rule, the errors of groups that are kept without it: an evaluator may have no gains."""
    evaluator_calls: int = 0

    def answer(self, cases: list[Case]) -> list[Case]:
        """The cases that the service accepts, with their results."""
        study, errors = self.study, self.errors
        for rule in ("shapley", "singleton", "loo"):
            cases = self._assign(cases, rule, errors)
        for kappa in study.kappas:
            if kappa != study.kappa:
                cases = self._assign(cases, "shapley", errors, kappa)
        sample = [case for case in cases if _in_sample(case.number)]
        self._assign(sample, "permutation", self.uncompared["permutation"])
        self._assign(cases, study.other_backend, self.uncompared[study.other_backend])
        return cases

    def _plan(self, cases: list[Case], rule: str) -> list[int | CasiError]:
        groups = [self.study.under(rule, case.group) for case in cases]
        return list(self.client.stream_plans(groups, return_exceptions=True))

    def most_calls(self, cases: list[Case]) -> list[int]:
        """For each accepted case, the most evaluator calls that `answer` would make."""
        study, most = self.study, []
        plans = zip(*(self._plan(cases, rule) for rule in study.rules), strict=True)
        for case, plan in zip(cases, plans, strict=True):
            self.set_done(case.progress)
            if isinstance(plan[0], CasiError):
                self.errors.append(f"{case.place}: {plan[0]}")
                continue
            calls = [each for each in plan if isinstance(each, int)]
            # Once every pool or candidate is paid for, each other rule finds its own cached.
            shared = study.has_scorer or (study.has_evaluator and study.has_tables(case.group))
            most.append(max(calls) if shared else sum(calls))
        return most

    def _assign(
        self, cases: list[Case], rule: str, errors: list[str], kappa: float | None = None
    ) -> list[Case]:
        """Adds a result to each case, and returns those that got one."""
        groups = [self.study.under(rule, case.group, kappa) for case in cases]
        outcomes = self.client.stream(groups, return_exceptions=True)
        answered = []
        for case, outcome in zip(cases, outcomes, strict=True):
            if not case.results:  # the first rule takes the time, as it pays for the calls
                self.set_done(case.progress)
            if isinstance(outcome, UnavailableError):
                raise outcome
            if isinstance(outcome, CasiError):
                errors.append(f"{case.place}: {outcome}")
                continue
            self.evaluator_calls += outcome.evaluator_calls
            if kappa is None:
                case.results[rule] = outcome
            if rule == "shapley":
                case.by_kappa[kappa or self.study.kappa] = outcome
            answered.append(case)
        return answered


def chunks(entries: Iterable[Entry], errors: list[str]) -> Iterator[list[Case]]:
    """The readable groups, in lists of bounded size. The errors of the rest go to `errors`."""
    chunk: list[Case] = []
    size = 0
    for number, entry in enumerate(entries):
        if isinstance(entry.content, CasiError):
            errors.append(str(entry.content))
            continue
        for rollout in entry.content.rollouts:
            if rollout.advantage is None:  # an audit may come before any training
                rollout.advantage = 0.0
        chunk.append(Case(entry.content, number, entry.place, entry.progress))
        size += _rough_bytes(entry.content)
        if len(chunk) == _CHUNK_GROUPS or size > _CHUNK_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _in_sample(number: int) -> bool:
    """`permutation` takes the server longer than the other rules together, and varies little."""
    return number < _ALWAYS_SAMPLED or random.Random(number).random() < 0.1


def _rough_bytes(group: Group) -> int:
    """What the group, its subset values and the work on them take in memory."""
    size = 0
    for rollout in group.rollouts:
        size += 256 * 2 ** min(len(rollout.actions), limits.MAX_EXACT_ACTIONS)
        for action in rollout.actions:
            size += 160 * len(action.keys)
            for column in (action.texts, action.payloads):
                if column is not None:
                    size += sum(map(len, filter(None, column)))
    return size
