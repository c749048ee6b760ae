"""What every trainer does with a step's groups: record them, have them credited, and count."""

from __future__ import annotations

import dataclasses
import logging
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from casi.client import Client
from casi.errors import CasiError, InvalidInputError
from casi.files import group_to_json
from casi.groups import Group
from casi.options import Options
from casi.results import Result, RolloutResult
from casi.tokens import SHARED, Completion, Finder
from casi.trainers.statistics import credit_statistics, token_statistics

_logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True, eq=False)
class Shaped:
    """A step's credit: what `batch_advantages` takes, and statistics for the trainer's logger."""

    rollouts: list[RolloutResult | float]
    """For all groups, in order. A rollout whose group fell back has just its plain advantage."""
    owners: list[NDArray[np.int64]]
    metrics: dict[str, float]


class Shaper:
    """How a training job gets its credit."""

    def __init__(
        self,
        client: Client,
        find: Finder,
        *,
        options: Options | None = None,
        fall_back_on: type[CasiError] | tuple[type[CasiError], ...] = (),
        record: str | os.PathLike[str] | None = None,
    ) -> None:
        """
        Args:
            client: Its timeout is how long a step waits for a service that is unreachable.
            find: Finds the actions in a completion's text.
            options: These apply where a group does not set its own.
            fall_back_on: A group that fails with one of these errors keeps its plain advantages,
                and is counted. Any other failure is raised.
            record: A JSON Lines file to which every group is appended, for `casi audit`.
        """
        self.client = client
        self.find = find
        self._options = options or Options()
        self._fall_back_on = fall_back_on
        self._record = record
        self._calls_reported = client.evaluator_calls
        self._has_found_tokens = False

    def values(self, groups: Sequence[Group]) -> list[float]:
        """Every rollout's v(all), in order. A reward has nothing to fall back on, so it raises."""
        values: list[float] = []
        replies = self.client.stream_values(self._with_options(groups), return_exceptions=True)
        for group, reply in zip(groups, replies, strict=True):
            if isinstance(reply, CasiError):
                raise _naming(group, reply)
            values.extend(reply.tolist())
        return values

    def shape(self, groups: Sequence[Group], completions: Sequence[Completion]) -> Shaped:
        """Credits a step's groups. `completions` has one entry for each rollout, in order."""
        started = time.perf_counter()
        groups = self._with_options(groups)
        owners = self._owners(groups, completions)
        self._append_to_record(groups)  # first, so that a group that fails can be looked at
        results = self._results(groups)
        rollouts: list[RolloutResult | float] = []
        for group, result in zip(groups, results, strict=True):
            rollouts.extend(result.rollouts if result else _plain_advantages(group))
        statistics = {
            **credit_statistics(groups, results),
            **token_statistics(rollouts, owners, completions),
            "evaluator_calls": self._new_calls(),
            "seconds": time.perf_counter() - started,
        }
        return Shaped(rollouts, owners, {f"casi/{name}": n for name, n in statistics.items()})

    def _with_options(self, groups: Sequence[Group]) -> list[Group]:
        return [dataclasses.replace(g, options=g.options.over(self._options)) for g in groups]

    def _owners(
        self, groups: Sequence[Group], completions: Sequence[Completion]
    ) -> list[NDArray[np.int64]]:
        snapshots = [rollout.actions for group in groups for rollout in group.rollouts]
        if len(snapshots) != len(completions):
            raise InvalidInputError(
                f"{len(completions)} completions, for {len(snapshots)} rollouts"
            )
        pairs = list(zip(completions, snapshots, strict=True))
        owners = [completion.owners_in(snapshot) for completion, snapshot in pairs]
        # The wrong finder would train as plain GRPO. Once it has worked, a miss is only counted.
        self._has_found_tokens |= any((each != SHARED).any() for each in owners)
        if not self._has_found_tokens and any(each.aligned and actions for each, actions in pairs):
            raise InvalidInputError(
                "no action of any snapshot was found in its completion; an action's key must be "
                "the text that `find` gives for it"
            )
        return owners

    def _append_to_record(self, groups: Sequence[Group]) -> None:
        if self._record is None:
            return
        os.makedirs(os.path.dirname(self._record) or ".", exist_ok=True)
        with open(self._record, "ab") as file:
            file.writelines(group_to_json(group) + b"\n" for group in groups)

    def _results(self, groups: Sequence[Group]) -> list[Result | None]:
        """None stands for a group that falls back."""
        results: list[Result | None] = []
        failure = None
        replies = self.client.stream(groups, return_exceptions=True)
        for group, reply in zip(groups, replies, strict=True):
            if isinstance(reply, CasiError):
                if not isinstance(reply, self._fall_back_on):
                    raise _naming(group, reply)
                failure = reply
            results.append(reply if isinstance(reply, Result) else None)
        if failure:
            message = "%d of %d groups keep their plain advantages: %r"
            _logger.warning(message, results.count(None), len(groups), failure)
        return results

    def _new_calls(self) -> int:
        """Since the last step. The client counts those for `values` too, which are often all."""
        before, self._calls_reported = self._calls_reported, self.client.evaluator_calls
        return self._calls_reported - before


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
