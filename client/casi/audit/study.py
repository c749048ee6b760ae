"""What an audit compares, and the options with which it asks for each."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

from casi import limits
from casi.groups import Group
from casi.options import Backend
from casi.results import ServerInfo

CHEAPER_METHODS = ("singleton", "loo", "permutation")
REFERENCE = "reference"
SET_BY_THE_AUDIT = ("method", "return_subset_values")
_BETAS = (0.05, 0.1, 0.2, 0.5, 1.0)


def is_builtin(server: ServerInfo) -> bool:
    return server.evaluator.startswith("builtin@")


@dataclass(frozen=True)
class Study:
    """Shapley under `backend`, against every other rule and at other values of beta and kappa."""

    server: ServerInfo
    options: dict[str, Any]
    """Those in force for the first group."""
    backend: Backend
    beta: float
    kappa: float

    @classmethod
    def of(cls, server: ServerInfo, first: Group) -> Study:
        options = _in_force(server, first)
        return cls(server, options, options["backend"], options["beta"], options["kappa"])

    def has_options_of(self, group: Group) -> bool:
        return _in_force(self.server, group) == self.options

    @property
    def other_backend(self) -> Backend:
        return "pr_filter" if self.backend == "pr_rerun" else "pr_rerun"

    @property
    def rules(self) -> tuple[str, ...]:
        return ("shapley", *CHEAPER_METHODS, self.other_backend)

    @property
    def kappas(self) -> tuple[float, ...]:
        return (self.kappa / 2, self.kappa, self.kappa * 2)

    @property
    def betas(self) -> list[float]:
        return sorted({*_BETAS, self.beta})

    @property
    def has_evaluator(self) -> bool:
        """Whether pools go to a user's evaluator. With a scorer they go to the built-in one."""
        return self.server.defaults.top_k is None

    @property
    def has_scorer(self) -> bool:
        return not self.has_evaluator and not is_builtin(self.server)

    @property
    def tolerance(self) -> float:
        """Below this share of a rollout's largest number, a difference is rounding."""
        return 1e-6 if self.has_evaluator else 1e-9

    def has_tables(self, group: Group) -> bool:
        """Whether the server will value every subset of the group."""
        sizes = [2 ** len(rollout.actions) for rollout in group.rollouts]
        most: int = 2**limits.MAX_EXACT_ACTIONS
        if self.has_evaluator:
            most = min(most, _in_force(self.server, group)["max_evaluations"] + 1)
        return max(sizes, default=0) <= most and sum(sizes) <= limits.MAX_RETURNED_SUBSETS

    def under(self, rule: str, group: Group, kappa: float | None = None) -> Group:
        """The group as it is sent for a rule. With beta at 1, an advantage is base plus offset."""
        is_method = rule in CHEAPER_METHODS
        changes: dict[str, Any] = {
            "method": rule if is_method else "shapley",
            "backend": rule if rule == self.other_backend else self.backend,
            "return_subset_values": not is_method and kappa is None and self.has_tables(group),
            "beta": 1.0,
            "kappa": kappa or self.kappa,
        }
        return dataclasses.replace(group, options=dataclasses.replace(group.options, **changes))


def _in_force(server: ServerInfo, group: Group) -> dict[str, Any]:
    options = server.defaults.given() | group.options.given()
    return {name: value for name, value in options.items() if name not in SET_BY_THE_AUDIT}
