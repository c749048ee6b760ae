"""Puts a trainer's rows of token ids into episodes and groups, and their credit back into rows."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from casi.errors import InvalidInputError
from casi.groups import Action, Group, Rollout
from casi.labels import HoldsAnswer, Labels, float_type, is_missing, labelled
from casi.limits import MAX_ACTIONS
from casi.options import Options
from casi.results import RolloutResult
from casi.tokens import SHARED, Completion
from casi.tokens.advantages import in_form_of, rows_of
from casi.tokens.turns import TokenRow, in_order_written
from casi.trainers.prompts import as_strings
from casi.trainers.record import CreditedAction

Episode = list[int]
"""Its rows' numbers, in the order written."""


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class Shaped:
    """A step's credit: what `batch_advantages` takes, and what the trainer's logs should show."""

    rollouts: list[RolloutResult | float]
    """For all groups, in order. A rollout whose group fell back has just its plain advantage."""
    owners: list[NDArray[np.int64]]
    metrics: dict[str, float]
    actions: list[list[CreditedAction]]
    advantages: Any = None
    """From `shape_tokens`: one for each token, in the mask's form. The lists then go by row."""


class TokenBatch:
    """A step's rows, checked. Each argument has one entry for each row."""

    def __init__(self, ids: Any, mask: Any, advantages: Any, groups: Any, rollouts: Any) -> None:
        self._mask = mask
        ids = list(rows_of(ids))  # a data frame's column is indexed by label
        self._count = len(ids)
        masks = self.column("mask", rows_of(mask))
        self.rows, self._advantages = [], []
        for row, advantage in enumerate(self.column("advantages", advantages)):
            with naming(row):
                self.rows.append(TokenRow.checked(ids[row], masks[row]))
                self._advantages.append(_number(advantage, "the advantage"))
        names = self.column("rollouts", range(len(ids)) if rollouts is None else rollouts)
        by_group: dict[str, dict[Any, Episode]] = defaultdict(lambda: defaultdict(list))
        for row, group in enumerate(self.column("groups", groups)):
            if is_missing(group):
                raise InvalidInputError(f"row {row} has no group")
            by_group[str(_plain(group))][_plain(names[row])].append(row)
        self._groups = {
            name: list(map(self._in_order, each.values())) for name, each in by_group.items()
        }
        self.episodes = [episode for each in self._groups.values() for episode in each]

    def column(self, name: str, given: Any) -> list[Any]:
        """One entry for each row, which is None if the whole column is."""
        if given is None:
            return [None] * self._count
        if isinstance(given, str | Mapping) or not hasattr(given, "__len__"):
            raise InvalidInputError(f"{name} needs an entry for each row, not {given!r:.80}")
        if len(given) != self._count:
            raise InvalidInputError(f"{name} has {len(given)} entries, for {self._count} rows")
        return list(rows_of(given))

    def read(self, read: Callable[[list[TokenRow], Episode], Completion]) -> list[Completion]:
        """Each episode's completion. `read` is given its rows, and their numbers."""
        completions = []
        for episode in self.episodes:
            with naming(episode[-1]):
                completions.append(read([self.rows[row] for row in episode], episode))
        return completions

    def with_values(
        self, completions: Sequence[Completion], labels_of: Callable[[int], Labels]
    ) -> list[Completion]:
        """An episode has the labels of its last row."""
        valued = []
        for completion, (*_, row) in zip(completions, self.episodes, strict=True):
            with naming(row):
                valued.append(with_values(completion, labels_of(row)))
        return valued

    def groups(
        self,
        completions: Sequence[Completion],
        query_of: Callable[[int], str],
        context_of: Callable[[int], Mapping[str, Any] | None],
        options: Options,
        rewards: Sequence[float] | None = None,
    ) -> list[Group]:
        """An episode has the advantage, context and reward of its last row."""
        snapshots = (completion.snapshot for completion in completions)
        groups = []
        for name, episodes in self._groups.items():
            rollouts = []
            for *_, row in episodes:
                with naming(row):
                    context = as_strings(context_of(row) or {})
                advantage, reward = self._advantages[row], rewards[row] if rewards else None
                rollouts.append(Rollout(next(snapshots), advantage, context=context, reward=reward))
            groups.append(group_of(rollouts, name, query_of(episodes[0][0]), options))
        return groups

    def by_row(self, shaped: Shaped) -> Shaped:
        """The credit of the episodes, row by row, and with an advantage for each token."""
        places: list[tuple[int, int, tuple[int, int]]] = []
        for index, episode in enumerate(self.episodes):
            edges = itertools.accumulate((len(self.rows[row].ids) for row in episode), initial=0)
            places += zip(episode, itertools.repeat(index), itertools.pairwise(edges))
        places.sort()
        results = [shaped.rollouts[index] for _, index, _ in places]
        actions = [shaped.actions[index] for _, index, _ in places]
        owners = [shaped.owners[index][start:end] for _, index, (start, end) in places]
        by_token = list(map(self._by_token, range(self._count), results, owners))
        return Shaped(results, owners, shaped.metrics, actions, in_form_of(self._mask, by_token))

    def _by_token(
        self, row: int, result: RolloutResult | float, owners: NDArray[np.int64]
    ) -> NDArray[np.float32]:
        """A row keeps its own advantage, to which its actions' shifts are added."""
        kept, advantages = self.rows[row].kept, np.zeros(len(owners), np.float32)
        plain: Any = self._advantages[row]
        if isinstance(result, RolloutResult):  # SHARED indexes the last entry
            shifts = [each - result.base_advantage for each in result.advantages.tolist()]
            plain = plain + np.array([*shifts, 0.0])[owners[kept]]
        advantages[kept] = plain
        return advantages

    def _in_order(self, rows: Episode) -> Episode:
        if len(rows) == 1:
            return rows
        return [rows[index] for index in in_order_written([self.rows[row] for row in rows])]


def scored(rows: Sequence[TokenRow], scores: Any) -> Completion:
    """An episode whose turns each find one candidate, worth the user's number for that turn.

    A turn whose number is None, or that comes after the last number, is no action.
    """
    owners = np.full(sum(len(row.ids) for row in rows), SHARED, np.int64)
    snapshot: list[Action] = []
    offset = turn = 0
    for row, given in zip(rows, scores, strict=True):
        numbers = _numbers(given, len(row.runs))
        for (start, end), number in itertools.zip_longest(row.runs, numbers):
            if number is not None and len(snapshot) < MAX_ACTIONS:
                owners[offset + start : offset + end] = len(snapshot)
                snapshot.append(Action(f"turn {turn}", [turn], [0.0], number, turn=turn))
            turn += 1
        offset += len(row.ids)
    return Completion([each.key for each in snapshot], owners, snapshot=snapshot, origin="scores")


def with_values(completion: Completion, labels: Labels) -> Completion:
    """With its snapshot labelled."""
    if completion.origin == "outputs" and not (labels is None or isinstance(labels, HoldsAnswer)):
        raise InvalidInputError(
            f"the labels {labels!r:.80} cannot match a tool's output, which has no keys. For gold "
            "answers give casi.HoldsAnswer(answers). For labels by key, pass `split`, or mark the "
            "tool with @casi.search_tool"
        )
    return dataclasses.replace(completion, snapshot=labelled(completion.snapshot, labels))


def group_of(rollouts: list[Rollout], name: str, query: str, options: Options) -> Group:
    """A context that all rollouts have becomes the group's, and is sent once."""
    context = rollouts[0].context
    if any(each.context != context for each in rollouts):
        context = {}
    elif context:
        rollouts = [dataclasses.replace(each, context={}) for each in rollouts]
    return Group(rollouts, id=name, query=query, context=context, options=options)


@contextlib.contextmanager
def naming(row: int) -> Iterator[None]:
    try:
        yield
    except InvalidInputError as error:
        raise InvalidInputError(f"row {row}: {error}") from None


def _numbers(scores: Any, turns: int) -> list[Any]:
    """Each as a column of one, in the type that tells the service how coarsely it was rounded."""
    if scores is None:
        return []
    if not hasattr(scores, "__len__") or isinstance(scores, str | Mapping):
        raise InvalidInputError(f"scores has a list of numbers for each row, not {scores!r:.80}")
    given = list(map(_plain, scores))
    if not all(map(is_missing, given[turns:])):
        raise InvalidInputError(
            f"{len(given)} scores, for {turns} turns; a turn is a run of ones in the mask, and "
            "scores are padded with NaN or None"
        )
    while given and is_missing(given[-1]):
        given.pop()
    dtype = float_type([each for each in scores if each is not None])
    return [
        None if each is None else np.array([_number(each, f"the score of turn {turn}")], dtype)
        for turn, each in enumerate(given)
    ]


def _number(given: Any, name: str) -> float:
    with contextlib.suppress(TypeError, ValueError):
        if math.isfinite(number := float(_plain(given))):
            return number
    raise InvalidInputError(f"{name} must be one finite number, not {given!r:.80}")


def _plain(entry: Any) -> Any:
    """A tensor is hashed by its identity, and a long array is printed without its middle."""
    if not hasattr(entry, "item"):
        return entry
    return entry.item() if math.prod(entry.shape) == 1 else tuple(entry.ravel().tolist())
