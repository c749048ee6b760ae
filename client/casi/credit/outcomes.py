"""From planned games to each action's advantage."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from casi.credit.advantages import Peers, centre, group_stds, project
from casi.credit.agreement import agreement
from casi.credit.noise import without_noise
from casi.credit.plans import Plan
from casi.credit.rules import Rules
from casi.credit.snapshot import FLOAT32_EPSILON, Snapshot, were_float32
from casi.credit.subsets import Floats, Indexes, Turn, numbered
from casi.credit.top_k import largest_kept
from casi.limits import MAX_ACTIONS


@dataclass(frozen=True)
class Credited:
    """A block of rollouts' credit. Every array has a row for each rollout."""

    positions: Indexes
    turns: tuple[Turn, ...]
    values: Floats
    """(rollouts, turns) v(E + turn). The last is v(all)."""
    credits: Floats
    standard_errors: Floats
    exact: bool
    subset_values: Floats | None
    magnitudes: Floats
    """The largest of the numbers that the credits came from."""
    were_float32: NDArray[np.bool_]


@dataclass(frozen=True)
class Outcome:
    """A batch of groups, credited and shaped, in the order of its rollouts.

    Rollout r has the entries `bounds[r]:bounds[r + 1]` of the arrays that go by action.
    """

    # By group:
    group_stds: Floats
    tolerances: Floats
    agreement: list[list[float]]
    """By turn number."""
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
        table.turns,
        game.subset_values(np.array([2**turn.stop - 1 for turn in table.turns], np.uint64)),
        credits,
        errors,
        all(each.exact for each in plan.turns),
        game.subset_values(plan.valued) if rules.options.return_subset_values else None,
        magnitudes,
        were_float32(table.values),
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
    exact, narrow = np.empty((2, len(snapshots)), bool)
    subset_values: dict[int, Floats] = {}
    for block in blocks:
        rows = block.positions
        values[rows], magnitudes[rows] = block.values[:, -1], block.magnitudes
        exact[rows], narrow[rows] = block.exact, block.were_float32
        actions = bounds[rows, None] + np.arange(block.credits.shape[1])
        credits[actions], errors[actions] = block.credits, block.standard_errors
        if block.subset_values is not None:
            subset_values.update(zip(rows.tolist(), block.subset_values, strict=True))

    firsts = groups.searchsorted(np.arange(groups[-1] + 1))
    epsilons = np.maximum([each.rounding() for each in snapshots], narrow * FLOAT32_EPSILON)
    tolerances = np.maximum(np.maximum.reduceat(epsilons, firsts), rules.tolerance)
    units = np.maximum(np.maximum.reduceat(magnitudes, firsts), np.finfo(float).tiny)
    turns, of_group = _turn_numbers(snapshots), groups[rollouts]
    has_turns = np.bincount(groups, [bool(snapshot.turns) for snapshot in snapshots]) > 0
    peers = Peers.of(of_group, rollouts, turns, has_turns[of_group], rules.options.baseline)

    centred = peers.apply(centre, credits)
    stds = group_stds(centred, of_group, units, tolerances)
    if errors.any():
        games = numbered(rollouts, turns)
        centred = peers.apply(
            centre, without_noise(credits, errors, games, of_group, units[of_group])
        )
        # Scaling by the spread that is left would make it as large as before.
        stds *= group_stds(centred, of_group, units, tolerances) > 0
    scaled = centred / np.where(stds > 0, stds, np.inf)[of_group]
    offsets = peers.apply(lambda u: project(u, rules.options.kappa), scaled)
    return Outcome(
        group_stds=stds,
        tolerances=tolerances,
        agreement=_by_turn(blocks, turns, bounds, groups, base, units, tolerances),
        bounds=bounds,
        values=values,
        exact=exact,
        subset_values=subset_values,
        magnitudes=magnitudes,
        credits=credits,
        standard_errors=errors,
        peers=peers.numbers,
        offsets=offsets,
        advantages=base[rollouts] + rules.options.beta * offsets,
    )


def _by_turn(
    blocks: Sequence[Credited],
    turns: Indexes,
    bounds: Indexes,
    groups: Indexes,
    base: Floats,
    units: Floats,
    tolerances: Floats,
) -> list[list[float]]:
    """Each group's agreement, up to its last turn. `turns` has each action's number."""
    before, after = np.zeros((2, len(turns)))
    starts_turn = np.zeros(len(turns), bool)
    for block in blocks:
        if block.credits.size:
            firsts = bounds[block.positions, None] + [turn.start for turn in block.turns]
            starts_turn[firsts], after[firsts] = True, block.values
            before[firsts[:, 1:]] = block.values[:, :-1]
    actions = np.flatnonzero(starts_turn & (turns < MAX_ACTIONS))
    rollouts, turns = bounds.searchsorted(actions, side="right") - 1, turns[actions]
    groups, lengths = groups[rollouts], np.ones(len(units), np.intp)
    np.maximum.at(lengths, groups, turns + 1)
    ends = lengths.cumsum()
    earlier = before[actions] / units[groups]
    added = after[actions] / units[groups] - earlier
    sets = (ends - lengths)[groups] + turns
    flat = agreement(added, earlier, base[rollouts], sets, tolerances.repeat(lengths)).tolist()
    return [flat[start:end] for start, end in itertools.pairwise([0, *ends.tolist()])]


def _turn_numbers(snapshots: Sequence[Snapshot]) -> Indexes:
    turns = (each.turns or (0,) * len(each.counts) for each in snapshots)
    return np.fromiter(itertools.chain.from_iterable(turns), np.intp)
