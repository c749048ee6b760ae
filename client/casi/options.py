"""The options of a group, declared once. Flags, variables and validation come from here."""

from __future__ import annotations

import dataclasses
import difflib
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, get_args

from casi.errors import InvalidInputError

Backend = Literal["pr_filter", "pr_rerun"]
Method = Literal["shapley", "permutation", "singleton", "loo", "banzhaf", "broadcast"]
Fusion = Literal["none", "max", "rrf"]
Discount = Literal["none", "dcg"]
Baseline = Literal["auto", "rollout", "group"]

Defaults = TypeVar("Defaults", bound="Options")


@dataclass(frozen=True)
class Declaration:
    """What one option means, and which values it takes."""

    type: type
    default: Any
    help: str
    allowed: str
    accepts: Callable[[Any], bool]
    choices: tuple[str, ...] = ()


def _option(*declaration: Any) -> Any:
    return dataclasses.field(default=None, metadata={"declaration": Declaration(*declaration)})


def _choice(literal: Any, help: str) -> Any:
    choices = get_args(literal)
    return _option(
        str, choices[0], help, f"one of {', '.join(choices)}", choices.__contains__, choices
    )


def _count(default: int, most: int, help: str) -> Any:
    return _option(int, default, help, f"an integer from 1 to {most:,}", lambda n: 1 <= n <= most)


@dataclass(frozen=True)
class Options:
    """How a group is credited. An option left as None takes the server's default."""

    backend: Backend | None = _choice(Backend, "How a subset's value comes from the evaluator.")
    method: Method | None = _choice(Method, "The credit rule.")
    fusion: Fusion | None = _choice(Fusion, "How the actions' scores merge into a pool's order.")
    top_k: int | None = _count(10, 2**31 - 1, "Candidates that the built-in evaluator keeps.")
    discount: Discount | None = _choice(Discount, "The built-in evaluator's discount by position.")
    beta: float | None = _option(
        float, 0.2, "The weight of the offsets.", "a number from 0 to 1e6", lambda x: 0 <= x <= 1e6
    )
    kappa: float | None = _option(
        float, 1.0, "The bound on an offset.", "a finite number above 0", lambda x: 0 < x < 1e308
    )
    max_evaluations: int | None = _count(
        256, 2**16, "Most distinct pools for one turn, with a user's evaluator or an estimate."
    )
    permutations: int | None = _count(64, 2**14, "Random orders for the permutation method.")
    seed: int | None = _option(
        int, 0, "Seeds every estimate; taken modulo 2**64.", "an integer", lambda _: True
    )
    return_subset_values: bool | None = _option(
        bool, False, "Return the value of every subset.", "true or false", lambda _: True
    )
    baseline: Baseline | None = _choice(
        Baseline,
        "What an action is compared with: its rollout's actions, or its group's of the same turn. "
        "auto is group if the actions have turns.",
    )
    evaluator: str | None = _option(
        str, None, "Which of the server's evaluators to use, if not its default.", "a name", bool
    )

    def __post_init__(self) -> None:
        for name, value in self.given().items():
            declared = DECLARATIONS[name]
            if not (_is_a(value, declared.type) and declared.accepts(value)):
                raise InvalidInputError(
                    f"option {name} must be {declared.allowed}, not {value!r:.80}"
                )
            object.__setattr__(self, name, declared.type(value))

    @classmethod
    def from_mapping(cls, options: Mapping[str, Any]) -> Options:
        """Builds options from names and values, refusing a name that is not an option."""
        if unknown := options.keys() - DECLARATIONS.keys():
            name = min(unknown)
            likely = difflib.get_close_matches(name, DECLARATIONS, n=1) or DECLARATIONS
            raise InvalidInputError(f"unknown option {name!r:.80}; use {', '.join(likely)}")
        return cls(**options)

    def given(self) -> dict[str, Any]:
        """The options that are set, by name."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def over(self, defaults: Defaults) -> Defaults:
        """These options, with the unset ones taken from `defaults`."""
        return dataclasses.replace(defaults, **self.given())


def _is_a(value: object, kind: type) -> bool:
    if isinstance(value, bool):
        return kind is bool
    abstract: dict[type, type] = {int: numbers.Integral, float: numbers.Real}
    return isinstance(value, abstract.get(kind, kind))


DECLARATIONS: dict[str, Declaration] = {
    field.name: field.metadata["declaration"] for field in dataclasses.fields(Options)
}
