"""From planned games to each action's advantage."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from casi.credit.advantages import centre, group_stds, project
from casi.credit.noise import without_noise
from casi.credit.plans import Plan
from casi.credit.rules import Rules
from casi.credit.snapshot import Snapshot
from casi.credit.subsets import Floats, Indexes
from casi.credit.top_k import largest_kept
from casi.options import Baseline


@dataclass(frozen=True)
class Credited:
    """A block of rollouts' credit. Every array has a row for each rollout."""

    positions: Indexes
    values: Floats
    credits: Floats
    standard_errors: Floats
    exact: bool
    subset_values: Floats | None
    magnitudes: Floats
    """The largest of the numbers that the credits came from."""


@dataclass(frozen=True)
class Outcome:
    """A batch of groups, credited and shaped, in the order of its rollouts.

    Rollout r has the entries `bounds[r]:bounds[r + 1]` of the arrays that go by action.
    """

    # By group:
    group_stds: Floats
    tolerances: Floats
    # By rollout:
    bounds: Indexes
    values: Floats
    exact: NDArray[np.bool_]
    subset_values: dict[int, Floats]
    """Empty without `return_subset_values`."""
    magnitudes: Floats
    # By action:
    credits: Floats
    standard_errors: Floats
    peers: Indexes
    """The number of the set that the action was centred and projected in. They count from 0."""
    offsets: Floats
    advantages: Floats


def credit(plan: Plan, evaluated: Floats) -> Credited:
    """`evaluated` is by column if the backend needs gains, and otherwise by `plan.pooled`."""
    table, rules = plan.table, plan.rules
    game = rules.backend.of(table, plan.valued, evaluated)
    credits, errors = np.empty((2, len(table.positions), table.actions))
    for turn, each in zip(table.turns, plan.turns, strict=True):
        within = game.turn(turn) if len(table.turns) > 1 else game
        credits[:, turn.actions], errors[:, turn.actions] = each.credit(within, table.positions)
    magnitudes = game.magnitudes(plan.masks)
    if rules.built_in and not game.needs_gains:
        # Large values that cancel leave their rounding in a small subset value.
        magnitudes = np.maximum(magnitudes, largest_kept(table))
    return Credited(
        table.positions,
        game.subset_values(plan.masks[-1:])[:, 0],
        credits,
        errors,
        all(each.exact for each in plan.turns),
        game.subset_values(plan.valued) if rules.options.return_subset_values else None,
        magnitudes,
    )


def shape(
    blocks: Sequence[Credited],
    snapshots: Sequence[Snapshot],
    groups: Indexes,
    base: Floats,
    rules: Rules,
) -> Outcome:
    """A_i = A + beta * z_i, given each rollout's snapshot, group and advantage A."""
    bounds = np.cumsum([0] + [len(snapshot.counts) for snapshot in snapshots])
    rollouts = np.arange(len(snapshots)).repeat(bounds[1:] - bounds[:-1])
    values, magnitudes = np.empty((2, len(snapshots)))
    credits, errors = np.empty((2, len(rollouts)))
    exact = np.empty(len(snapshots), bool)
    subset_values: dict[int, Floats] = {}
    for block in blocks:
        rows = block.positions
        values[rows], magnitudes[rows], exact[rows] = block.values, block.magnitudes, block.exact
        actions = bounds[rows, None] + np.arange(block.credits.shape[1])
        credits[actions], errors[actions] = block.credits, block.standard_errors
        if block.subset_values is not None:
            subset_values.update(zip(rows.tolist(), block.subset_values, strict=True))

    firsts = groups.searchsorted(np.arange(groups[-1] + 1))
    epsilons = np.maximum.reduceat([snapshot.rounding() for snapshot in snapshots], firsts)
    tolerances = np.maximum(epsilons, rules.tolerance)
    units = np.maximum(np.maximum.reduceat(magnitudes, firsts), np.finfo(float).tiny)
    peers, of_group = _peers(snapshots, groups, rollouts, rules.options.baseline), groups[rollouts]
    sets = list(_sets_by_size(peers))

    centred = _by_set(centre, credits, sets)
    stds = group_stds(centred, of_group, units, tolerances)
    if errors.any():
        turns = _numbered(rollouts, _turn_numbers(snapshots))
        centred = _by_set(
            centre, without_noise(credits, errors, turns, of_group, units[of_group]), sets
        )
        # Scaling by the spread that is left would make it as large as before.
        stds *= group_stds(centred, of_group, units, tolerances) > 0
    scaled = centred / np.where(stds > 0, stds, np.inf)[of_group]
    offsets = _by_set(lambda u: project(u, rules.options.kappa), scaled, sets)
    return Outcome(
        group_stds=stds,
        tolerances=tolerances,
        bounds=bounds,
        values=values,
        exact=exact,
        subset_values=subset_values,
        magnitudes=magnitudes,
        credits=credits,
        standard_errors=errors,
        peers=peers,
        offsets=offsets,
        advantages=base[rollouts] + rules.options.beta * offsets,
    )


def _peers(
    snapshots: Sequence[Snapshot], groups: Indexes, rollouts: Indexes, baseline: Baseline
) -> Indexes:
    """Numbers each action by what it is compared with: its rollout, or its turn in its group."""
    has_turns = np.bincount(groups, [bool(snapshot.turns) for snapshot in snapshots]) > 0
    by_turn = has_turns if baseline == "auto" else np.full(len(has_turns), baseline == "group")
    if not by_turn.any():
        return rollouts
    within_group = np.where(by_turn[groups[rollouts]], _turn_numbers(snapshots), rollouts)
    return _numbered(groups[rollouts], within_group)


def _turn_numbers(snapshots: Sequence[Snapshot]) -> Indexes:
    turns = (each.turns or (0,) * len(each.counts) for each in snapshots)
    return np.fromiter(itertools.chain.from_iterable(turns), np.intp)


def _numbered(outer: Indexes, inner: Indexes) -> Indexes:
    """Numbers the distinct pairs, from 0."""
    return np.unique(outer << 32 | inner, return_inverse=True)[1]


def _by_set(apply: Callable[[Floats], Floats], numbers: Floats, sets: list[Indexes]) -> Floats:
    applied = np.empty(len(numbers))
    for actions in sets:
        applied[actions] = apply(numbers[actions])
    return applied


def _sets_by_size(peers: Indexes) -> Iterator[Indexes]:
    """For each size, a (sets, size) array of the actions in the sets of that size."""
    order = peers.argsort(kind="stable")
    sizes = np.bincount(peers)
    starts = sizes.cumsum() - sizes
    for size in set(sizes.tolist()) - {0}:
        yield order[starts[sizes == size, None] + np.arange(size)]
