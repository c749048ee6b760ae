"""Asks the server for every rule's credits, one piece of the input at a time.

The first pass over a piece is Shapley, which pays for the subset values. Later passes that need no
others are sent with `cached_only`, so an audit cannot spend more than `most_calls` said.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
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

EXACT_METHODS = ("shapley", "loo", "banzhaf", "singleton")
METHODS = (*EXACT_METHODS, "permutation")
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
    def widest_turn(self) -> int:
        return max(map(max, self.turns), default=0)

    @functools.cached_property
    def is_sampled(self) -> bool:
        """Figures that need many passes, and vary little, come from a seeded sample."""
        return self.number < _ALWAYS_SAMPLED or random.Random(self.number).random() < _SAMPLED_SHARE


class Request(NamedTuple):
    name: Pass
    case: Case
    options: Options
    cached_only: bool = False

    @property
    def group(self) -> Group:
        return dataclasses.replace(self.case.group, options=self.options)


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
        self._other_backend = "pr_filter" if self.backend == "pr_rerun" else "pr_rerun"
        self._most_cached = _PIECE_CACHED_BYTES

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
        """The cases that the server accepts, with their results and, in the sample, their costs."""
        passes = defaultdict(list)
        for request in itertools.chain.from_iterable(map(self._requests, cases)):
            passes[request.name, request.cached_only].append(request)
        self._ask(passes.pop(("shapley", False), []))
        # The passes at other values of kappa repeat earlier ones, so they come last.
        for key in sorted(passes, key=lambda key: isinstance(key[0], tuple)):
            if self._ask([request for request in passes[key] if request.case.results]):
                sizes = (_rough_cached_bytes(case, self.evaluator(case).kind) for case in cases)
                self._most_cached = sum(sizes) // 4
        cases = [case for case in cases if case.results]
        priced = [case for case in cases if case.is_sampled] or cases[:1]
        for request, calls in self._plan(map(self._requests_in_training, priced)):
            if isinstance(calls, int):
                request.case.costs[str(request.name)] = calls
        return cases

    def most_calls(self, cases: list[Case]) -> list[int]:
        """For each accepted case, the most calls that `answer` makes, whatever the cache keeps."""
        most: dict[int, int] = {}
        paying = ([each for each in self._requests(case) if not each.cached_only] for case in cases)
        for (name, case, *_), calls in self._plan(paying):
            self.set_done(case.progress)
            if isinstance(calls, int) and (name == "shapley" or case.number in most):
                most[case.number] = most.get(case.number, 0) + calls
            elif name == "shapley":
                self.errors.append(f"{case.place}: {calls}")
        return list(most.values())

    def _requests(self, case: Case) -> Iterator[Request]:
        """All that the audit asks about a case. Shapley is first."""
        is_builtin, is_exact = self.evaluator(case).kind == "builtin", self._is_exact(case)
        # With several turns, a table would hold subsets that no rule needs, each of them a call.
        has_tables = (
            is_exact
            and all(len(turns) == 1 for turns in case.turns)
            and sum(2 ** turns[0] for turns in case.turns) <= limits.MAX_RETURNED_SUBSETS
        )
        own = _changed(case.group.options, backend=self.backend, return_subset_values=has_tables)
        yield Request("shapley", case, _changed(own, method="shapley"))
        # These can be read off a table, and they equal Shapley on a turn of one action.
        known = EXACT_METHODS if has_tables or case.widest_turn == 1 else ["shapley"]
        # The built-in evaluator caches whole snapshots, and the others each pool or candidate.
        is_paid_for = has_tables or (is_exact and not is_builtin)
        for method in self._methods(case):
            if method not in known and (method != "permutation" or case.is_sampled):
                yield Request(method, case, _changed(own, method=method), is_paid_for)
        other = _changed(own, method="shapley", backend=self._other_backend)
        yield Request(
            self._other_backend, case, other, self.backend == "pr_rerun" and not is_builtin
        )
        kappas = self.kappas if case.is_sampled else ()
        for method, kappa in itertools.product(SHAPED_METHODS, kappas):
            # With beta at 1, an advantage is its base plus its offset.
            shaped = _changed(own, method=method, beta=1.0, kappa=kappa)
            yield Request((method, kappa), case, shaped, cached_only=True)

    def _requests_in_training(self, case: Case) -> Iterator[Request]:
        own = _changed(case.group.options, backend=self.backend, return_subset_values=False)
        for method in self._methods(case):
            yield Request(method, case, _changed(own, method=method))
        other = _changed(own, method="shapley", backend=self._other_backend)
        yield Request(self._other_backend, case, other)

    def _methods(self, case: Case) -> list[str]:
        return [method for method in METHODS if method != "banzhaf" or self._is_exact(case)]

    def _is_exact(self, case: Case) -> bool:
        """Whether the server will value every subset of each turn."""
        evaluator, most = self.evaluator(case), 1 << limits.MAX_EXACT_ACTIONS
        if evaluator.kind == "evaluator":
            options = case.group.options
            most = options.max_evaluations or evaluator.defaults.max_evaluations or most
        return (1 << case.widest_turn) - 1 <= most

    def _ask(self, requests: list[Request]) -> bool:
        """Adds one pass's results to its cases. Returns whether the cache had lost some values."""
        cached_only, evicted = any(each.cached_only for each in requests), False
        groups = (each.group for each in requests)
        outcomes = self.client.stream(groups, return_exceptions=True, cached_only=cached_only)
        for (name, case, *_), outcome in zip(requests, outcomes, strict=True):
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

    def _plan(
        self, by_case: Iterable[Iterable[Request]]
    ) -> Iterator[tuple[Request, int | CasiError]]:
        requests = list(itertools.chain.from_iterable(by_case))
        groups = (each.group for each in requests)
        plans = self.client.stream_plans(groups, return_exceptions=True, cached=False)
        for request, plan in zip(requests, plans, strict=True):
            if isinstance(plan, UnavailableError):
                raise plan
            yield request, plan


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
