"""Everything besides the snapshots that decides a group's credit."""

from __future__ import annotations

from dataclasses import dataclass

from casi import limits
from casi.credit.games import BACKENDS, Game
from casi.options import DECLARATIONS, Backend, Baseline, Discount, Fusion, Method, Options

BUILT_IN_TOLERANCE = 1e-12
BUILT_IN_OPTIONS = ("top_k", "discount")


class OptionsInForce(Options):
    """Options with none left unset, except perhaps the evaluator's name."""

    backend: Backend
    method: Method
    fusion: Fusion
    top_k: int
    discount: Discount
    beta: float
    kappa: float
    max_evaluations: int
    permutations: int
    seed: int
    return_subset_values: bool
    baseline: Baseline


DEFAULTS = OptionsInForce(**{name: each.default for name, each in DECLARATIONS.items()})


@dataclass(frozen=True)
class Rules:
    options: OptionsInForce
    built_in: bool
    """Whether the built-in evaluator values the pools."""
    depth: int | None
    """How many of a pool's first candidates the evaluator sees."""
    tolerance: float
    """A spread below this share of the values is rounding."""

    @property
    def backend(self) -> type[Game]:
        return BACKENDS[self.options.backend]

    @property
    def max_listed_pools(self) -> int:
        """The most pools that an exact method may value for a turn. Built-in ones are cheap."""
        return 2**limits.MAX_EXACT_ACTIONS if self.built_in else self.options.max_evaluations

    @property
    def sees_scores(self) -> bool:
        """Whether two pools in the same order can differ in value by their scores."""
        return not self.built_in
