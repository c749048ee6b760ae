"""Takes groups through the maths alone, with the built-in evaluator and no server."""

import numpy as np

import casi
from casi.credit import top_k
from casi.credit.outcomes import credit, shape
from casi.credit.plans import plan_table
from casi.credit.rules import BUILT_IN_TOLERANCE, DEFAULTS, Rules
from casi.credit.snapshot import Snapshot
from casi.credit.table import tabulate


def rules_of(options):
    options = options.over(DEFAULTS)
    return Rules(options, True, options.top_k, BUILT_IN_TOLERANCE)


def snapshots_of(group):
    return [_snapshot(index, rollout.actions) for index, rollout in enumerate(group.rollouts)]


def tables_of(group):
    rules = rules_of(group.options)
    return tabulate(snapshots_of(group), rules.options.fusion, rules.depth)


def plans_of(group):
    snapshots, rules = snapshots_of(group), rules_of(group.options)
    return [plan for table in tables_of(group) for plan in plan_table(table, snapshots, rules)]


def evaluate(plan):
    if plan.rules.backend.needs_gains:
        return top_k.column_gains(plan.table, plan.rules.options.discount)
    return top_k.subset_values(plan.table, plan.pooled, plan.rules.options.discount)


def outcome_of(group):
    blocks = [credit(plan, evaluate(plan)) for plan in plans_of(group)]
    base = np.array([rollout.advantage for rollout in group.rollouts], float)
    groups = np.zeros(len(base), int)
    return shape(blocks, snapshots_of(group), groups, base, rules_of(group.options))


def group_of(snapshots, **options):
    rollouts = [casi.Rollout(actions, 0) for actions in snapshots]
    return casi.Group(rollouts, options=casi.Options(**{"backend": "pr_rerun"} | options))


def _snapshot(index, actions):
    scores = [[0] * len(a.keys) if a.rank_scores is None else a.rank_scores for a in actions]
    return Snapshot(
        index=index,
        action_keys=[],
        counts=[len(action.keys) for action in actions],
        packed_keys="".join(f"{key}\0" for action in actions for key in action.keys).encode(),
        scores=np.concatenate([np.empty(0), *scores]),
        unscored=[],
        values=np.concatenate([np.empty(0), *(action.values for action in actions)]),
        texts=None,
        payloads=None,
        turns=tuple(action.turn for action in actions if action.turn is not None),
    )
