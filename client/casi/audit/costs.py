"""What each rule would cost in training.

`Client.plan` cannot say: it leaves out what is cached, as after an earlier audit everything is.
"""

from __future__ import annotations

from casi.audit.batches import Batch, Row
from casi.audit.samples import Samples
from casi.audit.study import Study


def measure_costs(batch: Batch, samples: Samples, study: Study) -> None:
    costs = [_most_calls(row, study, "shapley" in batch.tables) for row in batch.rows]
    for rule in study.rules:
        samples.add(("calls", rule), batch.groups, [cost[rule] for cost in costs])


def mean_costs(samples: Samples, study: Study) -> dict[str, float]:
    """By rule, the most evaluator calls for a rollout when nothing is cached, on average."""
    return {rule: float(samples.values(("calls", rule)).mean()) for rule in study.rules}


def _most_calls(row: Row, study: Study, every_subset: bool) -> dict[str, int]:
    if study.has_scorer:
        candidates = {str(key) for action in row.actions for key in action.keys}
        return dict.fromkeys(study.rules, len(candidates))
    m, options = len(row.actions), row.case.results["shapley"].options
    subsets = 2**m - 1
    allowed = min(subsets, options.max_evaluations or subsets)
    shapley = subsets if every_subset else allowed
    if study.backend == "pr_filter":
        return dict.fromkeys(study.rules, 1) | {"pr_rerun": shapley}
    return {
        "shapley": shapley,
        "singleton": min(subsets, m + 1),
        "loo": min(subsets, m + 1),
        "permutation": min(allowed, (options.permutations or 0) * (m - 1) + 1),
        "pr_filter": 1,
    }
