"""The credit rules under comparison, and the advantages that each gives a step's searches."""

import dataclasses
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import special

import casi
from benchmarks.training.policy import SEARCHES


@dataclass(frozen=True)
class Rule:
    options: casi.Options
    turns: bool = False
    """Whether each search is sent as a turn of its own."""
    control: Literal["bonus", "shuffled"] | None = None
    """Spoils the credit: its sum is added to the reward, or it goes to the wrong searches."""
    lean: float | None = None
    """Weighs subsets between Shapley's way, at 1, and leave-one-out's, at infinity."""

    @property
    def label(self) -> str:
        """Everything that is set, such as `backend=pr_rerun,method=loo,turns=True`."""
        given = {name: value for name, value in vars(self).items() if value and name != "options"}
        return ",".join(f"{name}={value}" for name, value in (self.options.given() | given).items())


def rerun(method: str, beta: float, kappa: float = 1, **others: str) -> casi.Options:
    return casi.Options(backend="pr_rerun", method=method, beta=beta, kappa=kappa, **others)


GRPO = Rule(casi.Options(method="broadcast"))
PARALLEL = Rule(rerun("loo", 2, 3))
BY_TURN = Rule(PARALLEL.options, turns=True)
COMPARED = {
    "grpo": GRPO,
    "default": Rule(casi.Options()),
    "shapley": Rule(rerun("shapley", 1, 3)),
    "banzhaf": Rule(rerun("banzhaf", 1, 3)),
    "singleton": Rule(rerun("singleton", 1, 3)),
    "loo": PARALLEL,
    "by-turn": BY_TURN,
}
BONUS = 0.25


def recommended(in_turns: bool) -> Rule:
    return BY_TURN if in_turns else PARALLEL


def with_controls(in_turns: bool) -> dict[str, Rule]:
    """The compared rules, and two ways to spoil the recommended one."""
    return COMPARED | {
        control: dataclasses.replace(recommended(in_turns), control=control)
        for control in ("bonus", "shuffled")
    }


def credit(client: casi.Client, rule: Rule, groups: list[casi.Group]) -> tuple[np.ndarray, ...]:
    """Values by (groups, rollouts), then credits and shifts by (groups, rollouts, searches).

    The groups go with advantages of 0, so that one trip gives both the reward and the shift that
    the service adds to whatever advantage comes of it.
    """
    if rule.lean:
        results = _leaning(client, rule.lean, groups)
    else:
        results = [result.rollouts for result in client.stream(groups)]
    return tuple(
        np.array([[getattr(rollout, name) for rollout in rollouts] for rollouts in results])
        for name in ("value", "credits", "advantages")
    )


def advantages(
    rule: Rule,
    rewards: np.ndarray,
    credits: np.ndarray,
    shifts: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """GRPO's standardised reward, plus each search's shift."""
    if rule.control == "bonus":
        rewards, shifts = rewards + BONUS * credits.sum(axis=2), np.zeros_like(shifts)
    if rule.control == "shuffled":
        shifts = rng.permuted(shifts.reshape(len(shifts), -1), axis=1).reshape(shifts.shape)
    return standardised(rewards)[..., None] + shifts


def standardised(rewards: np.ndarray) -> np.ndarray:
    """GRPO's advantages, for a group along the last axis."""
    centred = rewards - rewards.mean(axis=-1, keepdims=True)
    return centred / (centred.std(axis=-1, keepdims=True) + 1e-6)


def leaning_weights(lean: float) -> np.ndarray:
    """(subsets, searches). Each other search is present with one chance, drawn from Beta(lean, 1).

    This is Beta Shapley (Kwon and Zou, 2022).
    """
    members = np.arange(2**SEARCHES)[:, None] >> np.arange(SEARCHES) & 1
    others = members.sum(axis=1, keepdims=True) - members
    return (2 * members - 1) * lean * special.beta(others + lean, SEARCHES - others)


def _leaning(client: casi.Client, lean: float, groups: list[casi.Group]) -> list[list]:
    """The service has no such method. It values the subsets, and then shapes our credits."""
    with_subsets = casi.Options(return_subset_values=True).over(groups[0].options)
    valued = list(client.stream(dataclasses.replace(g, options=with_subsets) for g in groups))
    weights = leaning_weights(lean)
    # A search whose one candidate is worth c has a singleton credit of c.
    as_given = casi.Options(method="singleton", fusion="rrf").over(groups[0].options)

    def rollout(credits: np.ndarray) -> casi.Rollout:
        return casi.Rollout([casi.Action("", [n], None, [c]) for n, c in enumerate(credits)], 0.0)

    shaped = client.stream(
        casi.Group([rollout(r.subset_values @ weights) for r in each.rollouts], options=as_given)
        for each in valued
    )
    return [
        [dataclasses.replace(s, value=v.value) for s, v in zip(a.rollouts, b.rollouts, strict=True)]
        for a, b in zip(shaped, valued, strict=True)
    ]
