"""Everything besides the snapshots that decides a group's credit."""

from __future__ import annotations

from dataclasses import dataclass

from casi.options import Backend, Discount, Fusion, Method, Options

BUILT_IN_TOLERANCE = 1e-12


class OptionsInForce(Options):
    """Options with none left unset."""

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


@dataclass(frozen=True)
class Rules:
    options: OptionsInForce
    built_in: bool
    """Whether the built-in evaluator values the pools, so that listing them all is cheap."""
    depth: int | None
    """How many of a pool's first candidates the evaluator sees."""
    tolerance: float
    """A spread below this share of the values is rounding."""
