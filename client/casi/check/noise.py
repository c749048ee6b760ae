"""Tells from a client alone whether a server's evaluator is random.

The cache makes even a random evaluator look steady. So a few rollouts are valued again, with a
label that makes them new to the cache and means nothing to the evaluator.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from casi.client import Client
from casi.errors import CasiError
from casi.groups import Group
from casi.options import Options

_ROLLOUTS = 6
_LABEL = "casi-noise-check"
_ROUNDING = 1e-3  # of the largest value; half precision moves an answer by about this


@dataclass(frozen=True)
class NoiseCheck:
    remark: str | None
    """None if the values stayed the same, or could not be had again."""
    evaluator_calls: int


def check_noise(client: Client, groups: Iterable[Group]) -> NoiseCheck:
    """Values one rollout of each of the first few groups again. Their values must be cached."""
    samples, calls = _samples(groups), 0

    def values(relabel: Callable[[Group], Group], cached_only: bool = False) -> list[float]:
        nonlocal calls
        found = []
        sent = map(relabel, samples)
        for result in client.stream(sent, return_exceptions=True, cached_only=cached_only):
            found.append(np.nan if isinstance(result, CasiError) else result.rollouts[0].value)
            calls += 0 if isinstance(result, CasiError) else result.evaluator_calls
        return found

    first = np.array(values(lambda group: group, cached_only=True))
    for relabel in _with_context, _with_payloads:  # the second is for one that takes no context
        paid = calls
        change = np.nan_to_num(np.abs(values(relabel) - first))
        if moved := np.count_nonzero(change > _ROUNDING * np.nan_to_num(abs(first)).max(initial=0)):
            remark = (
                f"The evaluator looks random: asked again, it changed {moved} of {len(first)} "
                f"rollouts' values, by up to {change.max():.3g}. Credits then include its noise. "
                "Try it with `casi check`, then seed it or give the server --repeats."
            )
            return NoiseCheck(remark, calls)
        if calls > paid:
            break
    return NoiseCheck(None, calls)


def most_noise_calls(client: Client, groups: Iterable[Group]) -> int:
    """The most calls that `check_noise` makes, whatever the cache holds."""
    relabelled = (_with_payloads(_with_context(group)) for group in _samples(groups))
    plans = client.stream_plans(relabelled, return_exceptions=True, cached=False)
    return sum(plan for plan in plans if isinstance(plan, int))


def _samples(groups: Iterable[Group]) -> list[Group]:
    return list(itertools.islice(_one_rollout_each(groups), _ROLLOUTS))


def _one_rollout_each(groups: Iterable[Group]) -> Iterator[Group]:
    for group in groups:
        for rollout in group.rollouts:
            if any(len(action.keys) for action in rollout.actions):
                options = Options(method="broadcast").over(group.options)
                alone = [dataclasses.replace(rollout, advantage=0.0)]
                yield dataclasses.replace(group, rollouts=alone, options=options)
                break


def _with_context(group: Group) -> Group:
    return dataclasses.replace(group, context={**group.context, _LABEL: "1"})


def _with_payloads(group: Group) -> Group:
    """Real payloads are left as they are."""
    [rollout] = group.rollouts
    if any(action.payloads is not None for action in rollout.actions):
        return group
    actions = [
        dataclasses.replace(action, payloads=[_LABEL.encode()] * len(action.keys))
        for action in rollout.actions
    ]
    return dataclasses.replace(group, rollouts=[dataclasses.replace(rollout, actions=actions)])
