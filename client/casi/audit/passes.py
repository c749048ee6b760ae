"""Asks the server for every rule's credits, one piece of the input at a time.

The first pass over a piece is Shapley, which pays for the subset values. Later passes that need no
others are sent with `cached_only`, so an audit cannot spend more than `most_calls` said.
"""

from __future__ import annotations

import dataclasses
import functools
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from casi import limits
from casi.client import Client
from casi.credit.methods import Shapley
from casi.credit.rules import DEFAULTS, Rules
from casi.credit.subsets import Floats, Turn, split_turns
from casi.errors import BudgetError, CasiError, UnavailableError
from casi.files import Entry
from casi.groups import Group
from casi.options import Backend, Method, Options
from casi.results import Result, ServerInfo
from casi.tokens.pools import KEEP_ALL

EXACT_METHODS: tuple[Method, ...] = ("shapley", "loo", "banzhaf", "singleton")
RULES = (*EXACT_METHODS, "permutation", "pr_filter", "pr_rerun")
"""A backend stands for Shapley under it, where the methods are under the other one."""

_PIECE_GROUPS = 256
_PIECE_BYTES = 64 * 2**20
_ALWAYS_SAMPLED = 250
_SAMPLED_SHARE = 0.02

T = TypeVar("T")


@dataclass
class Case:
    """A group, and what the server has said of it."""

    group: Group
    number: int
    entry: Entry
    reference: dict[int, Floats]
    """By rollout: the user's subset values, each the median of its replays."""
    results: dict[str, Result] = field(default_factory=dict)
    costs: dict[str, int] = field(default_factory=dict)
    """By rule: the group's calls in training, with nothing cached. Only in the sample."""

    def __post_init__(self) -> None:
        numbers = [tuple(each.turn for each in rollout.actions) for rollout in self.group.rollouts]
        self.turns: list[tuple[Turn, ...]] = [split_turns(len(each), each) for each in numbers]
        self.has_turns = any(each and each[0] is not None for each in numbers)
        self.widest_turn = max((turn.size for turns in self.turns for turn in turns), default=0)

    @functools.cached_property
    def is_sampled(self) -> bool:
        """Figures that take long, and vary little, come from a seeded sample."""
        return self.number < _ALWAYS_SAMPLED or random.Random(self.number).random() < _SAMPLED_SHARE


class _Pass(NamedTuple):
    rule: str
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
    set_done: Callable[[int], None]
    errors: list[str]
    """One for each group that is left out."""
    uncompared: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """By rule, the errors of groups that are kept without it: an evaluator may have no gains."""

    def __post_init__(self) -> None:
        self._server = self.client.describe()
        self._most_groups = _PIECE_GROUPS

    def evaluator(self, group: Group) -> ServerInfo:
        """The one that the group names, or the default. The server refuses a name that it lacks."""
        return self._server.evaluators.get(group.options.evaluator or "", self._server)

    def pieces(self, cases: Iterable[Case]) -> Iterator[list[Case]]:
        """Lists that fit in memory. They shrink if the server's cache drops values too soon."""
        piece: list[Case] = []
        size = 0
        for case in cases:
            piece.append(case)
            size += _rough_bytes(case)
            if len(piece) >= self._most_groups or size > _PIECE_BYTES:
                yield piece
                piece, size = [], 0
        if piece:
            yield piece

    def answer(self, cases: list[Case]) -> list[Case]:
        """The cases that the server accepts, with their results and, in the sample, their costs."""
        passes = defaultdict(list)
        for case in cases:
            for each in self._passes(case):
                passes[each.rule, each.cached_only].append(each)
        for (rule, cached_only), alike in passes.items():
            asked = [each for each in alike if rule == "shapley" or each.case.results]
            groups = (each.group for each in asked)
            replies = self.client.stream(groups, return_exceptions=True, cached_only=cached_only)
            for (_, case, *_), reply in self._paired(asked, replies):
                if isinstance(reply, Result):
                    case.results[rule] = reply
                elif rule != "shapley":
                    self.uncompared[rule].append(case.entry.locate(reply))
                    if cached_only and isinstance(reply, BudgetError):
                        self._most_groups = len(cases) // 4
        cases = [case for case in cases if case.results]
        priced = [case for case in cases if case.is_sampled] or cases[:1]
        training = [_Pass(r, case, own) for case in priced for r, own in self._rules(case).items()]
        for (rule, case, *_), calls in zip(training, self._plans(training), strict=True):
            if isinstance(calls, int):
                case.costs[rule] = calls
        return cases

    def most_calls(self, cases: list[Case]) -> list[int]:
        """For each accepted case, the most calls that `answer` makes, whatever the cache keeps."""
        most: dict[int, int] = {}
        paying = [each for case in cases for each in self._passes(case) if not each.cached_only]
        for (rule, case, *_), calls in self._paired(paying, self._plans(paying)):
            if isinstance(calls, int) and (rule == "shapley" or case.number in most):
                most[case.number] = most.get(case.number, 0) + calls
        return list(most.values())

    def _rules(self, case: Case) -> dict[str, Options]:
        """The options of each rule that can be compared on a case. Shapley is first."""
        own = _changed(case.group.options, backend=self.backend, return_subset_values=False)
        methods = (each for each in RULES[:-2] if each != "banzhaf" or self._is_exact(case))
        other = "pr_filter" if self.backend == "pr_rerun" else "pr_rerun"
        rules = {method: _changed(own, method=method) for method in methods}
        if KEEP_ALL.given().items() <= own.given().items():
            return rules  # no candidate is ever pushed out, so the backends are one game
        return rules | {other: _changed(own, method="shapley", backend=other)}

    def _passes(self, case: Case) -> Iterator[_Pass]:
        """All that the audit asks about a case."""
        is_builtin, is_exact = self.evaluator(case.group).kind == "builtin", self._is_exact(case)
        # With several turns, a table would hold subsets that no rule needs, each of them a call.
        has_tables = is_exact and 0 < _subsets(case) <= limits.MAX_RETURNED_SUBSETS
        # The built-in evaluator caches whole snapshots, and the others each pool or candidate.
        is_paid_for = has_tables or (is_exact and not is_builtin)
        # On a turn of one action every method is Shapley. The exact ones can be read off a table.
        known = RULES if case.widest_turn == 1 else EXACT_METHODS if has_tables else ()
        for rule, given in self._rules(case).items():
            options = _changed(given, return_subset_values=has_tables)
            if rule == "shapley":
                yield _Pass(rule, case, options)
            elif rule == options.backend:
                yield _Pass(rule, case, options, rule == "pr_filter" and not is_builtin)
            elif rule not in known and (rule != "permutation" or case.is_sampled):
                yield _Pass(rule, case, options, is_paid_for)

    def _is_exact(self, case: Case) -> bool:
        server = self.evaluator(case.group)
        rules = _rerun_rules(case.group.options, server.defaults, server.kind != "evaluator")
        return Shapley.is_exact(case.widest_turn, rules)

    def _plans(self, passes: list[_Pass]) -> Iterator[int | CasiError]:
        groups = (each.group for each in passes)
        return self.client.stream_plans(groups, return_exceptions=True, cached=False)

    def _paired(self, passes: list[_Pass], replies: Iterable[T]) -> Iterator[tuple[_Pass, T]]:
        """A case whose first pass is refused is left out."""
        for each, reply in zip(passes, replies, strict=True):
            if isinstance(reply, UnavailableError):
                raise reply
            if each.rule == "shapley":
                self.set_done(each.case.entry.progress)
                if isinstance(reply, CasiError):
                    self.errors.append(each.case.entry.locate(reply))
            yield each, reply


@functools.lru_cache(maxsize=1024)  # building options checks every one of them
def _changed(options: Options, **changes: object) -> Options:
    return Options.from_mapping(options.given() | changes)


@functools.lru_cache(maxsize=64)
def _rerun_rules(options: Options, defaults: Options, built_in: bool) -> Rules:
    in_force = _changed(options, backend="pr_rerun").over(defaults).over(DEFAULTS)
    return Rules(in_force, built_in, depth=None, tolerance=0.0)


def _subsets(case: Case) -> int:
    """Of all the rollouts together, or 0 if one has several turns."""
    is_flat = all(len(turns) == 1 for turns in case.turns)
    return sum(1 << turns[0].size for turns in case.turns) if is_flat else 0


def _rough_bytes(case: Case) -> int:
    """What the group, its subset values and the work on them take in memory."""
    actions = [action for rollout in case.group.rollouts for action in rollout.actions]
    columns = [each for a in actions for each in (a.texts, a.payloads) if each is not None]
    texts = sum(len(text) for column in columns for text in column if text)
    subsets = min(_subsets(case), len(case.turns) << limits.MAX_EXACT_ACTIONS)
    return 256 * subsets + 160 * sum(len(action.keys) for action in actions) + texts
