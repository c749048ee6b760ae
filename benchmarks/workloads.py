"""The baseline's workloads, as casi's groups."""

import casi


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
