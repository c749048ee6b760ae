"""What the service returns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from casi.options import Options

EvaluatorKind = Literal["builtin", "scorer", "evaluator"]


@dataclass(frozen=True, slots=True, eq=False)
class RolloutResult:
    """One rollout's credit. The arrays have one entry for each action."""

    advantages: NDArray[np.float64]
    base_advantage: float
    credits: NDArray[np.float64]
    standard_errors: NDArray[np.float64]
    """All zero if the credits are exact."""
    exact: bool
    value: float
    """The value of all actions together."""
    subset_values: NDArray[np.float64] | None
    """By bit mask, where bit i is action i. None without `return_subset_values`."""
    fingerprint: str


@dataclass(frozen=True, slots=True, eq=False)
class Result:
    """One group's credit, with the options and the evaluator that it came from."""

    id: str
    rollouts: list[RolloutResult]
    group_std: float
    evaluator_calls: int
    options: Options
    evaluator: str
    tolerance: float = 0.0
    """Credits that differ by less than this share of the largest number were treated as equal."""
    agreement: NDArray[np.float64] = field(default_factory=lambda: np.empty(0))
    """By turn: how well what it added predicts the advantages, or NaN if the group cannot tell."""
    reward_mismatches: int = 0
    """The rollouts whose `reward` is not their `value`."""

    def wasted(self) -> list[NDArray[np.bool_]]:
        """For each rollout, which of its actions added nothing: they have no positive credit."""
        numbers = np.concatenate(
            [[r.value for r in self.rollouts], *(r.credits for r in self.rollouts)]
        )
        rounding = self.tolerance * np.abs(numbers).max()
        return [rollout.credits <= rounding for rollout in self.rollouts]


@dataclass(frozen=True, slots=True, eq=False)
class RankedPool:
    """The candidates of all of a rollout's actions, merged and in order, best first."""

    keys: list[str]
    gains: NDArray[np.float64] | None
    """Each candidate's part of the pool's value. None if the evaluator returns only a total."""


@dataclass(frozen=True, slots=True)
class ServerInfo:
    """What decides a server's results besides the group."""

    defaults: Options
    evaluator: str
    """As "name@version"."""
    kind: EvaluatorKind | None = field(default=None, compare=False)
    evaluators: Mapping[str, ServerInfo] = field(default_factory=dict, compare=False)
    """The same for each evaluator that `Options(evaluator=NAME)` can choose, by name."""
    flags: Options = field(default_factory=Options, compare=False)
    """Those of the defaults that the server's flags name."""


@dataclass(frozen=True, slots=True)
class Budget:
    """A run's allowance of evaluator calls. `total` is None if it has no budget."""

    run: str
    total: int | None
    spent: int = 0
    reserved: int = 0
    """Always 0, since a group pays for its calls at once."""

    @property
    def remaining(self) -> int | None:
        return None if self.total is None else max(self.total - self.spent, 0)
