"""The options that train best, and how far the reward lets a trainer trust their shifts.

A value is often only a stand-in for the reward, and a policy learns to please a bad one. So each
turn's shifts count only as far as what that turn added has lately predicted the reward.
"""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from casi.errors import InvalidInputError
from casi.groups import Action, Group
from casi.limits import MAX_ACTIONS
from casi.options import Options
from casi.results import Result

_logger = logging.getLogger(__name__)

TRAINER_DEFAULTS = Options(backend="pr_rerun", method="loo", beta=1.5, kappa=2.0)

# Evidence is weighed in rollouts, less two for each group: that is the inverse of the variance of
# a partial correlation between numbers that have nothing to do with each other.
_HALF_LIFE = 150  # in groups whose rewards differ
_PRIOR_WEIGHT = 30.0  # of what is assumed: that a turn is like the others, and they are worthless
_LOW, _HIGH = 0.12, 0.22  # the bounds on agreement at which trust is 0, and 1

_LOOK_BACK = 10  # actions, for those that led to a page
_ARGUMENT = re.compile(r"""(?:\w+=\[?|, )(?:'([^']*)'|"([^"]*)"|(\d+))""")


def with_trainer_defaults(options: Options, flags: Options) -> Options:
    """A job or a server's `flags` that name a rule get that rule, with the service's defaults."""
    named = options.over(flags)
    if named.backend or named.method:
        return options
    defaults = TRAINER_DEFAULTS.given().items()
    return options.over(Options(**{k: v for k, v in defaults if getattr(named, k) is None}))


class Trust:
    """For each turn, the share of its shifts to apply, from a running mean of its agreement.

    Trust follows the mean less its standard error, so that a run of luck does not earn it. A turn
    with little evidence of its own, as late in a long episode, leans on the bound of all turns
    together. It starts at 0: where rewards are rare, even a little unearned trust is all that moves
    the policy, and can lead it where no reward will ever correct it.
    """

    def __init__(self, fixed: float | None = None, patience: int = 10) -> None:
        if fixed is not None and not 0 <= fixed <= 1:
            raise InvalidInputError(f"trust must be a number from 0 to 1, not {fixed!r:.80}")
        self._fixed = fixed
        self._patience = patience
        self._steps_without = 0
        self._sums, self._weights = np.zeros((2, MAX_ACTIONS))
        self._rewards_are_values = True

    def update(self, results: Sequence[Result]) -> None:
        """Takes in a training step's groups."""
        self._rewards_are_values = self._rewards_are_values and all(map(_follows_values, results))
        differ = sum(len({r.base_advantage for r in each.rollouts}) > 1 for each in results)
        kept = 0.5 ** (differ / _HALF_LIFE)
        self._sums *= kept
        self._weights *= kept
        for result in results:
            turns = np.flatnonzero(~np.isnan(result.agreement[:MAX_ACTIONS]))
            # A result does not say which rollouts reached a turn. Those with enough actions may.
            actions = np.array([len(rollout.credits) for rollout in result.rollouts])
            weights = np.maximum((actions > turns[:, None]).sum(axis=1) - 2, 1)
            self._sums[turns] += weights * result.agreement[turns]
            self._weights[turns] += weights

    def by_turn(self, *, hopeful: bool = False) -> NDArray[np.float64]:
        """Turns past the last entry take that one.

        `hopeful` adds the standard error instead, for the trust that more evidence might earn.
        """
        if self._fixed is not None or self._rewards_are_values:
            return np.array([1.0 if self._fixed is None else self._fixed])
        sign = 1 if hopeful else -1
        weight = self._weights.sum() + _PRIOR_WEIGHT
        pooled = (self._sums.sum() + sign * np.sqrt(weight)) / weight
        own = self._sums + sign * np.sqrt(self._weights)
        bounds = (own + _PRIOR_WEIGHT * pooled) / (self._weights + _PRIOR_WEIGHT)
        trusts: NDArray[np.float64] = np.clip((bounds - _LOW) / (_HIGH - _LOW), 0, 1)
        return trusts

    def sparing_leads(
        self, group: Group, result: Result, trusts: Sequence[NDArray[np.float64]]
    ) -> Sequence[NDArray[np.float64]]:
        """`trusts`, by rollout and action, with 0 where a shift would penalise a useful lead.

        A search that lists only titles adds nothing itself, and so falls behind the rollouts that
        open a page in that turn. A fixed trust spares nothing.
        """
        if self._fixed is not None:
            return trusts
        spared = [each.copy() for each in trusts]
        for rollout, credited, own in zip(group.rollouts, result.rollouts, spared, strict=True):
            for useful, credit in enumerate(credited.credits.tolist()):
                for lead in _leads(rollout.actions, useful) if credit > 0 else ():
                    if credited.advantages[lead] < credited.base_advantage:
                        own[lead] = 0.0
        return spared

    def warn_if_lost(self, applied: float) -> None:
        """Given the mean trust over a training step's actions. Warns once."""
        if self._fixed is not None or self._steps_without >= self._patience:
            return
        self._steps_without = self._steps_without + 1 if applied < 0.05 else 0
        if self._steps_without == self._patience:
            _logger.warning(
                "For %d steps, the rewards have not shown that searches which add value do better, "
                "so casi does not trust its credit, and the job is training as plain GRPO. Check "
                "that the labels or the evaluator measure what is rewarded, and that rewards "
                "differ within groups of at least three rollouts; `casi audit` on the job's record "
                "shows both. Credit applies by itself once the rewards bear it out",
                self._patience,
            )


def _leads(actions: Sequence[Action], index: int) -> Iterable[int]:
    """The actions of earlier turns that listed this one's only result, or showed its argument.

    A call that was repeated led there only the first time.
    """
    action = actions[index]
    if not action.turn:
        return ()
    leads: dict[object, int] = {}
    for place in range(max(index - _LOOK_BACK, 0), index):
        earlier = actions[place]
        if earlier.turn != action.turn and (
            (len(action.keys) == 1 and action.keys[0] in list(earlier.keys))
            or _shows_argument(earlier, str(action.key))
        ):
            leads.setdefault(earlier.key, place)
    return leads.values()


def _shows_argument(earlier: Action, call: str) -> bool:
    """`call` is written as `open(title='Oslo')`, or is the bare arguments, one to a line.

    An argument that the earlier call has too, such as `source='wiki'`, is not from its output.
    """
    if earlier.texts is None:
        return False
    values = call.split("\n")
    if call.endswith(")") and "=" in call:
        written = (each for each in _ARGUMENT.finditer(call) if each[0] not in str(earlier.key))
        values = ["".join(each.groups("")) for each in written]
    texts = list(filter(None, earlier.texts))
    if words := [value for value in values if not value.isdigit()]:
        return any(len(each) > 3 and each in text for each in words for text in texts)
    return any(re.search(rf"\b{number}\b", text) for number in values for text in texts)


def _follows_values(result: Result) -> bool:
    """Whether the advantages are what rewards of v(all) would give, in any unit."""
    columns = np.array([(each.value, each.base_advantage) for each in result.rollouts]).T
    spreads = np.ptp(columns, axis=1)
    varies = spreads > 1e-6 * np.abs(columns).max(axis=1)
    if not varies.all():
        return not varies.any()
    values, advantages = (columns - columns.min(axis=1, keepdims=True)) / spreads[:, None]
    return bool(np.abs(values - advantages).max() < 0.01)  # advantages may be in bfloat16
