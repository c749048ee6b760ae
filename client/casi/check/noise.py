"""Tells from a client alone whether a server's evaluator is random.

The cache makes even a random evaluator look steady. So a few rollouts are valued again, with a
label that makes them new to the cache and means nothing to the evaluator.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

import numpy as np

from casi.client import Client
from casi.credit.subsets import Floats
from casi.errors import CasiError
from casi.groups import Group
from casi.options import Options

_ROLLOUTS = 6
_LABEL = "casi-noise-check"
_ROUNDING = 1e-3  # of the largest value; half precision moves an answer by about this


def check_noise(client: Client, groups: Iterable[Group]) -> str | None:
    """A remark, if the first few groups' values change when asked again. They must be cached."""
    samples = _samples(groups)
    first = _values(client, samples, cached_only=True)
    for relabel in _with_context, _with_payloads:  # the second is for one that takes no context
        paid = client.evaluator_calls
        change = np.nan_to_num(np.abs(_values(client, map(relabel, samples)) - first))
        if moved := np.count_nonzero(change > _ROUNDING * np.nan_to_num(abs(first)).max(initial=0)):
            return (
                f"The evaluator looks random: asked again, it changed {moved} of {len(first)} "
                f"rollouts' values, by up to {change.max():.3g}. Credits then include its noise. "
                "Try it with `casi check`, then seed it or give the server --repeats."
            )
        if client.evaluator_calls > paid:
            break
    return None


def most_noise_calls(client: Client, groups: Iterable[Group]) -> int:
    """The most calls that `check_noise` makes, whatever the cache holds."""
    relabelled = (_with_payloads(_with_context(group)) for group in _samples(groups))
    plans = client.stream_plans(relabelled, return_exceptions=True, cached=False)
    return sum(plan for plan in plans if isinstance(plan, int))


def _values(client: Client, groups: Iterable[Group], cached_only: bool = False) -> Floats:
    replies = client.stream(groups, return_exceptions=True, cached_only=cached_only)
    return np.array([np.nan if isinstance(r, CasiError) else r.rollouts[0].value for r in replies])


def _samples(groups: Iterable[Group]) -> list[Group]:
    """The first few that found anything, each with one rollout."""
    samples: list[Group] = []
    for group in groups:
        found = [r for r in group.rollouts if any(len(action.keys) for action in r.actions)]
        if found and len(samples) < _ROLLOUTS:
            options = Options(method="broadcast").over(group.options)
            alone = [dataclasses.replace(found[0], advantage=0.0)]
            samples.append(dataclasses.replace(group, rollouts=alone, options=options))
    return samples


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
