"""The baseline's workloads, in the forms that users hold them, and as casi's groups."""

import numpy as np

import casi
from casi.files import read_groups


def as_group(workload, **options):
    """Under `pr_rerun`, which the baseline computes, unless `options` say otherwise."""
    advantages, rollouts = workload
    return casi.Group(
        [
            casi.Rollout([casi.Action("", *columns) for columns in actions], advantage)
            for advantage, actions in zip(advantages, rollouts, strict=True)
        ],
        options=casi.Options(**{"backend": "pr_rerun", **options}),
    )


def read_workloads(path):
    return [
        (
            [rollout.advantage for rollout in group.rollouts],
            [[(a.keys, a.rank_scores, a.values) for a in each.actions] for each in group.rollouts],
        )
        for group in read_groups(path)
    ]


def with_integer_keys(workload):
    return _each_action(workload, lambda keys, *rest: ([int(key[4:]) for key in keys], *rest))


def as_arrays(workload):
    return _each_action(workload, lambda *columns: tuple(map(np.array, columns)))


def ragged(workload):
    """Rollouts lose up to all of their actions, and actions up to all of their candidates."""
    advantages, rollouts = workload
    rng = np.random.default_rng(int(abs(advantages[0]) * 1e9))

    def shortened(*columns):
        length = rng.integers(len(columns[0]) + 1)
        return tuple(column[:length] for column in columns)

    fewer = [actions[: rng.integers(len(actions) + 1)] for actions in rollouts]
    return _each_action((advantages, fewer), shortened)


def _each_action(workload, change):
    advantages, rollouts = workload
    return advantages, [[change(*columns) for columns in actions] for actions in rollouts]
