"""Asks the server for every rule's credits, one piece of the input at a time.

The first pass over a piece is Shapley, which pays for the subset values. Later passes that need no
others are sent with `cached_only`, so an audit cannot spend more than `most_calls` said.
"""

from __future__ import annotations

import dataclasses
import functools
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from casi import limits
from casi.audit.games import Floats
from casi.client import Client
from casi.errors import BudgetError, CasiError, InvalidInputError, UnavailableError
from casi.files import Entry
from casi.groups import Group, Rollout
from casi.options import Backend, Options
from casi.results import EvaluatorKind, Result, ServerInfo

METHODS = ("shapley", "loo", "banzhaf", "singleton", "permutation")
RULES = (*METHODS, "pr_filter", "pr_rerun")
"""A backend stands for Shapley under it, where the methods are under the other one."""
SHAPED_METHODS = ("loo", "shapley")
"""Those that can be recommended, and so are tried at several values of kappa."""

_PIECE_GROUPS = 256
_PIECE_BYTES = 64 * 2**20
_PIECE_CACHED_BYTES = 16 * 2**20  # a quarter of a server's default cache
_ALWAYS_SAMPLED = 250
_SAMPLED_SHARE = 0.02

Pass = str | tuple[str, float]
"""A rule, or a method and a kappa."""


class Request(NamedTuple):
    options: Options
    cached_only: bool = False


@dataclass
class Case:
    """A group, and what the server has said of it."""

    group: Group
    number: int
    place: str
    progress: int
    reference: dict[int, Floats] = field(default_factory=dict)
    """By rollout: the user's subset values, each the median of its replays."""
    results: dict[Pass, Result] = field(default_factory=dict)
    costs: dict[str, int] = field(default_factory=dict)
    """By rule: the group's calls in training, with nothing cached. Only in the sample."""

    @functools.cached_property
    def turns(self) -> list[tuple[int, ...]]:
        """For each rollout, how many actions each of its turns has."""
        return list(map(_turn_sizes, self.group.rollouts))

    @functools.cached_property
    def has_turns(self) -> bool:
        rollouts = self.group.rollouts
        return any(each.actions[0].turn is not None for each in rollouts if each.actions)

    @property
    def is_sampled(self) -> bool:
        """Figures that need many passes, and vary little, come from a seeded sample."""
        return self.number < _ALWAYS_SAMPLED or random.Random(self.number).random() < _SAMPLED_SHARE


@dataclass
class Passes:
    client: Client
    backend: Backend
    kappas: tuple[float, ...]
    set_done: Callable[[int], None]
    errors: list[str]
    """One for each group that is left out."""
    uncompared: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """By rule, the errors of groups that are kept without it: an evaluator may have no gains."""

    def __post_init__(self) -> None:
        self._server = self.client.describe()
        self._most_cached = _PIECE_CACHED_BYTES

    @property
    def other_backend(self) -> Backend:
        return "pr_filter" if self.backend == "pr_rerun" else "pr_rerun"

    def evaluator(self, case: Case) -> ServerInfo:
        """The one that the case names, or the first. The server refuses a name that it lacks."""
        return self._server.evaluators.get(case.group.options.evaluator or "", self._server)

    def pieces(self, cases: Iterable[Case]) -> Iterator[list[Case]]:
        """Lists small enough for our memory, and for the server's cache to hold their values."""
        piece: list[Case] = []
        size = cached = 0
        for case in cases:
            piece.append(case)
            size += _rough_bytes(case.group)
            cached += _rough_cached_bytes(case, self.evaluator(case).kind)
            if len(piece) == _PIECE_GROUPS or size > _PIECE_BYTES or cached > self._most_cached:
                yield piece
                piece, size, cached = [], 0, 0
        if piece:
            yield piece

    def answer(self, cases: list[Case]) -> list[Case]:
        """The cases that the server accepts, with their results and costs."""
        passes = defaultdict(list)
        for case in cases:
            for name, (options, cached_only) in self.requests(case).items():
                passes[name, cached_only].append((case, options))
        evicted = False
        # The passes at other values of kappa repeat earlier ones, so they come last.
        for name, cached_only in sorted(passes, key=lambda each: isinstance(each[0], tuple)):
            wanted = [
                each for each in passes[name, cached_only] if each[0].results or name == "shapley"
            ]
            evicted |= self._ask(name, wanted, cached_only)
        if evicted:
            sizes = (_rough_cached_bytes(case, self.evaluator(case).kind) for case in cases)
            self._most_cached = sum(sizes) // 4
        cases = [case for case in cases if case.results]
        self._price([case for case in cases if case.is_sampled])
        return cases

    def most_calls(self, cases: list[Case]) -> list[int]:
        """For each accepted case, the most calls that `answer` makes, whatever the cache keeps."""
        paying = [
            [each.options for each in self.requests(case).values() if not each.cached_only]
            for case in cases
        ]
        plans = self._plans(
            (case, each) for case, options in zip(cases, paying, strict=True) for each in options
        )
        most = []
        for case, options in zip(cases, paying, strict=True):
            self.set_done(case.progress)
            calls = [next(plans) for _ in options]
            if isinstance(calls[0], CasiError):
                self.errors.append(f"{case.place}: {calls[0]}")
            else:
                most.append(sum(each for each in calls if isinstance(each, int)))
        return most

    def requests(self, case: Case) -> dict[Pass, Request]:
        """What each pass sends with the case. Shapley is first."""
        own, evaluator = case.group.options, self.evaluator(case)
        is_builtin = evaluator.kind == "builtin"
        widest = max(map(max, case.turns), default=0)
        every_subset = widest <= limits.MAX_EXACT_ACTIONS
        if evaluator.kind == "evaluator":
            every_subset &= 2**widest - 1 <= (own.over(evaluator.defaults).max_evaluations or 0)
        # With turns, a table would hold subsets that no rule needs, each of them a call.
        has_tables = (
            every_subset
            and all(len(turns) == 1 for turns in case.turns)
            and sum(2 ** turns[0] for turns in case.turns) <= limits.MAX_RETURNED_SUBSETS
        )
        paid_for = has_tables or (every_subset and not is_builtin)
        first = _changed(own, backend=self.backend, return_subset_values=has_tables)
        passes: dict[Pass, Request] = {"shapley": Request(_changed(first, method="shapley"))}
        # The audit reads the other methods off a table, and they agree on a turn of one action.
        others = [] if has_tables or widest == 1 else ["loo", "singleton"]
        others += ["banzhaf"] * (bool(others) and every_subset) + ["permutation"] * case.is_sampled
        for method in others:
            passes[method] = Request(_changed(first, method=method), paid_for)
        passes[self.other_backend] = Request(
            _changed(first, method="shapley", backend=self.other_backend),
            cached_only=self.backend == "pr_rerun" and not is_builtin,
        )
        for method in SHAPED_METHODS if case.is_sampled else ():
            for kappa in self.kappas:  # with beta at 1, an advantage is its base plus its offset
                passes[method, kappa] = Request(
                    _changed(first, method=method, beta=1.0, kappa=kappa),
                    cached_only=True,
                )
        return passes

    def _ask(self, name: Pass, requests: list[tuple[Case, Options]], cached_only: bool) -> bool:
        """Adds the results to the cases. Returns whether the cache had lost some values."""
        groups = (dataclasses.replace(case.group, options=options) for case, options in requests)
        outcomes = self.client.stream(groups, return_exceptions=True, cached_only=cached_only)
        evicted = False
        for (case, _), outcome in zip(requests, outcomes, strict=True):
            if isinstance(outcome, UnavailableError):
                raise outcome
            if isinstance(outcome, Result):
                case.results[name] = outcome
            elif name == "shapley":
                self.errors.append(f"{case.place}: {outcome}")
            else:
                evicted |= cached_only and isinstance(outcome, BudgetError)
                rule = name if isinstance(name, str) else "the figures on beta and kappa"
                self.uncompared[rule].append(f"{case.place}: {outcome}")
            if name == "shapley":
                self.set_done(case.progress)
        return evicted

    def _price(self, cases: list[Case]) -> None:
        rules = {method: {"method": method, "backend": self.backend} for method in METHODS}
        rules[self.other_backend] = {"method": "shapley", "backend": self.other_backend}
        for rule, changes in rules.items():
            # Banzhaf's limit is known here, and a needless refusal would count in the metrics.
            priced = [case for case in cases if rule != "banzhaf" or _has_banzhaf(case)]
            plans = self._plans(
                (case, _changed(case.group.options, return_subset_values=False, **changes))
                for case in priced
            )
            for case, calls in zip(priced, plans, strict=True):
                if isinstance(calls, int):
                    case.costs[rule] = calls

    def _plans(self, requests: Iterable[tuple[Case, Options]]) -> Iterator[int | CasiError]:
        groups = (dataclasses.replace(case.group, options=options) for case, options in requests)
        for plan in self.client.stream_plans(groups, return_exceptions=True, cached=False):
            if isinstance(plan, UnavailableError):
                raise plan
            yield plan


def readable_cases(entries: Iterable[Entry], errors: list[str]) -> Iterator[Case]:
    """The errors of the other entries go to `errors`."""
    for number, entry in enumerate(entries):
        if isinstance(entry.content, InvalidInputError):
            errors.append(str(entry.content))
            continue
        for rollout in entry.content.rollouts:
            if rollout.advantage is None:  # an audit may come before any training
                rollout.advantage = 0.0
        yield Case(entry.content, number, entry.place, entry.progress)


def _has_banzhaf(case: Case) -> bool:
    has_tables = case.results["shapley"].options.return_subset_values
    return has_tables or "banzhaf" in case.results or max(map(max, case.turns)) == 1


def _turn_sizes(rollout: Rollout) -> tuple[int, ...]:
    actions = rollout.actions
    if not actions or actions[0].turn is None:
        return (len(actions),)
    return tuple(Counter(action.turn for action in actions).values())


@functools.lru_cache(maxsize=1024)  # building options checks every one of them
def _changed(options: Options, **changes: object) -> Options:
    return Options.from_mapping(options.given() | changes)


def _rough_cached_bytes(case: Case, kind: EvaluatorKind | None) -> int:
    """The cache holds a few numbers for each call, and for a user's evaluator the pool's gains."""
    size = 0
    for rollout, turns in zip(case.group.rollouts, case.turns, strict=True):
        candidates = sum(len(action.keys) for action in rollout.actions)
        pools = sum(2 ** min(actions, limits.MAX_EXACT_ACTIONS) for actions in turns)
        size += 8 * pools * (4 + candidates * (kind == "evaluator"))
        size += 32 * candidates * (kind == "scorer")
    return size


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
