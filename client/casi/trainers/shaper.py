"""What every trainer does with a step's groups: check, record and credit them, and count."""

from __future__ import annotations

import dataclasses
import itertools
import logging
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from casi.client import Client
from casi.errors import CasiError, InvalidInputError
from casi.groups import Action, Group
from casi.options import Options
from casi.results import Result, RolloutResult
from casi.tokens import Completion, Finder
from casi.trainers.agents import AgentPools, has_turns, with_turns
from casi.trainers.budget import BudgetWait
from casi.trainers.guard import Guard
from casi.trainers.record import CreditedAction, Record
from casi.trainers.scale import scaled, units_of_advantage
from casi.trainers.statistics import credit_statistics, token_statistics
from casi.trainers.trust import Trust, with_trainer_defaults

_logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True, eq=False)
class Shaped:
    """A step's credit: what `batch_advantages` takes, and what the trainer's logs should show."""

    rollouts: list[RolloutResult | float]
    """For all groups, in order. A rollout whose group fell back has just its plain advantage."""
    owners: list[NDArray[np.int64]]
    metrics: dict[str, float]
    actions: list[list[CreditedAction]]


class Shaper:
    """How a training job gets its credit."""

    def __init__(
        self,
        client: Client,
        find: Finder | None = None,
        *,
        options: Options | None = None,
        trust: float | None = None,
        fall_back_on: type[CasiError] | tuple[type[CasiError], ...] = (),
        wait_for_budget: float = 0.0,
        patience: int = 10,
        record: str | os.PathLike[str] | None = None,
    ) -> None:
        """
        Args:
            client: Its timeout is how long a step waits for a service that is unreachable.
            find: Finds the actions in a completion's text. Leave it out for an agent, whose actions
                are the calls of its `casi.search_tool`, and whose pool is all that it read.
            options: These apply where a group does not set its own. Unless they, or the
                server's flags, name a `backend` or a `method`, the rule that trains best is used.
            trust: The share of the shifts to apply, from 0 to 1. By default it follows, for each
                turn, how well what that turn added has lately predicted the reward.
            fall_back_on: A group that fails with one of these errors keeps its plain advantages,
                and is counted. Any other failure is raised.
            wait_for_budget: Seconds to wait for a spent budget to be raised, before failing.
            patience: The job stops after this many steps in a row with no action, or none of value.
            record: A JSON Lines file to which every group is appended, for `casi audit`.
        """
        self.client = client
        self.find = find
        self.record = None if record is None else Record(record)
        self._options = options or Options()
        self._fall_back_on = fall_back_on
        self._budget = BudgetWait(wait_for_budget, client.run)
        self._pools = AgentPools(client)
        self._guard = Guard(patience)
        self._trust = Trust(trust, patience)
        self._with_defaults: dict[Options, Options] = {}
        self._calls_reported = client.evaluator_calls
        self._rewards_are_values = False

    def values(self, groups: Sequence[Group]) -> list[float]:
        """Every rollout's v(all), in order. A reward has nothing to fall back on, so it raises."""
        self._rewards_are_values = True
        values: list[float] = []
        groups = self._prepared(groups)
        replies = self._budget.ask(self.client.stream_values, groups)
        for group, reply in zip(groups, replies, strict=True):
            if isinstance(reply, CasiError):
                raise _naming(group, reply)
            values.extend(reply.tolist())
        return values

    def shape(
        self,
        groups: Sequence[Group],
        completions: Sequence[Completion],
        *,
        standardised: bool = True,
        training: bool = True,
    ) -> Shaped:
        """Credits a step's groups. `completions` has one entry for each rollout, in order.

        Pass `standardised=False` if the advantages were not divided by a standard deviation, so
        that the shifts take their unit. Pass `training=False` for a batch of an evaluation.
        """
        started = time.perf_counter()
        groups = list(map(with_turns, groups, _by_group(completions, groups)))
        snapshots = [rollout.actions for group in groups for rollout in group.rollouts]
        owners = list(map(Completion.owners_in, completions, snapshots))
        self._guard.check_wiring(completions, snapshots, owners, self.find is not None)
        if training:
            self._guard.check_actions(completions, snapshots)
        results, offsets = self._credited(groups)
        if training:
            self._trust.update([result for result in results if result])
        results, trust = self._trusted(groups, results, standardised)
        rollouts: list[RolloutResult | float] = []
        for group, result in zip(groups, results, strict=True):
            rollouts.extend(result.rollouts if result else _plain_advantages(group))
        actions = list(map(_credited_actions, snapshots, rollouts))
        if self.record:
            self.record.add_credit(groups, offsets, actions)
        statistics = {
            **credit_statistics(results),
            **token_statistics(rollouts, owners, completions),
            "trust": trust,
            "evaluator_calls": self._new_calls(),
            "seconds": time.perf_counter() - started,
        }
        if training:
            self._guard.check_values(rollouts, snapshots)
            self._trust.warn_if_lost(trust)
            if trust:
                self._guard.check_shaping(statistics["shaped_rollouts"])
        metrics = {f"casi/{name}": number for name, number in statistics.items()}
        return Shaped(rollouts, owners, metrics, actions)

    def _credited(self, groups: list[Group]) -> tuple[list[Result | None], list[int]]:
        """The groups' results (None to fall back), and their places in the record."""
        replies: list[Result | CasiError] = []
        try:
            groups = self._prepared(groups)
        except CasiError as error:  # the service was asked about its evaluator
            replies = [error] * len(groups)
        # Recorded first, so that a group that fails can be looked at.
        offsets = self.record.add_groups(groups) if self.record else []
        groups = list(map(self._without_unrelated_rewards, groups))
        replies = replies or self._budget.ask(self.client.stream, groups)
        for group, reply in zip(groups, replies, strict=True):
            if isinstance(reply, Result):
                self._pools.warn_if_cut_off(group, reply)
            elif not isinstance(reply, self._fall_back_on):
                raise _naming(group, reply)
        if failures := [reply for reply in replies if isinstance(reply, CasiError)]:
            message = "%d of %d groups keep their plain advantages: %r"
            _logger.warning(message, len(failures), len(groups), failures[-1])
        return [each if isinstance(each, Result) else None for each in replies], offsets

    def _trusted(
        self, groups: Sequence[Group], results: Sequence[Result | None], standardised: bool
    ) -> tuple[list[Result | None], float]:
        """The results with the shifts that the trainer applies, and the actions' mean trust."""
        by_turn = self._trust.by_turn()
        trusts = [
            [
                by_turn.take([a.turn or 0 for a in each.actions], mode="clip")
                for each in group.rollouts
            ]
            for group in groups
        ]
        advantages = list(map(_plain_advantages, groups))
        units = [1.0] * len(groups) if standardised else units_of_advantage(advantages)
        every = np.concatenate([[], *itertools.chain.from_iterable(trusts)])
        return [
            result and scaled(result, *factors)
            for result, *factors in zip(results, trusts, units, strict=True)
        ], float(every.mean() if len(every) else by_turn[0])

    def _in_force(self, given: Options) -> Options:
        if given not in self._with_defaults:
            options = given.over(self._options)
            if not (options.backend or options.method):
                options = with_trainer_defaults(options, self.client.describe().flags)
            self._with_defaults[given] = options
        return self._with_defaults[given]

    def _prepared(self, groups: Sequence[Group]) -> list[Group]:
        groups = [dataclasses.replace(g, options=self._in_force(g.options)) for g in groups]
        return groups if self.find else list(map(self._pools.as_read, groups))

    def _without_unrelated_rewards(self, group: Group) -> Group:
        """An agent is rewarded for its answer, so a reward that is not v(all) is no mismatch."""
        if self._rewards_are_values or (self.find and not has_turns(group)):
            return group
        rollouts = [dataclasses.replace(rollout, reward=None) for rollout in group.rollouts]
        return dataclasses.replace(group, rollouts=rollouts)

    def _new_calls(self) -> int:
        """Since the last step. The client counts those for `values` too, which are often all."""
        before, self._calls_reported = self._calls_reported, self.client.evaluator_calls
        return self._calls_reported - before


def _by_group(completions: Sequence[Completion], groups: Sequence[Group]) -> list[list[Completion]]:
    sizes = [len(group.rollouts) for group in groups]
    if sum(sizes) != len(completions):
        raise InvalidInputError(f"{len(completions)} completions, for {sum(sizes)} rollouts")
    each = iter(completions)
    return [list(itertools.islice(each, size)) for size in sizes]


def _credited_actions(
    snapshot: Sequence[Action], rollout: RolloutResult | float
) -> list[CreditedAction]:
    if not isinstance(rollout, RolloutResult):
        return [
            CreditedAction(str(each.key), _turn(each), None, float(rollout)) for each in snapshot
        ]
    rows = zip(snapshot, rollout.credits.tolist(), rollout.advantages.tolist(), strict=True)
    return [CreditedAction(str(each.key), _turn(each), *numbers) for each, *numbers in rows]


def _turn(action: Action) -> int | None:
    return None if action.turn is None else int(action.turn)


def _naming(group: Group, error: CasiError) -> CasiError:
    """The same error, saying which of the step's groups it is about."""
    if group.id:
        error.args = (f"group {group.id!r:.80}: {error}",)
    return error


def _plain_advantages(group: Group) -> list[float]:
    given = [rollout.advantage for rollout in group.rollouts if rollout.advantage is not None]
    if len(given) < len(group.rollouts):
        raise InvalidInputError(f"group {group.id!r:.80} has a rollout with no advantage")
    return given
