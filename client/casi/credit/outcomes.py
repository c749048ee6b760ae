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
from casi.credit.plans import BlockPlan
from casi.credit.rules import Rules
from casi.credit.snapshot import FLOAT32_EPSILON, Snapshot, were_float32
from casi.credit.subsets import Floats, Indexes, numbered
from casi.credit.top_k import largest_kept
from casi.limits import MAX_ACTIONS


@dataclass(frozen=True)
class Credited:
    """A block of rollouts' credit. The arrays go by rollout."""

    positions: Indexes
    start: int
    """The first action that is credited."""
    values: Floats
    by_action: Floats
    """(4, rollouts, actions) The credits; their standard errors; and at each turn's first action,
    v(E) and what the turn added to it. At other actions v(E) is NaN."""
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


def credit(plan: BlockPlan, evaluated: Floats) -> Credited:
    """`evaluated` is by column if the backend needs gains, and otherwise by `plan.pooled`."""
    table, rules = plan.table, plan.rules
    game = rules.backend.of(table, plan.valued, evaluated)
    after = game.subset_values(np.array([2**turn.stop - 1 for turn in table.turns], np.uint64))
    credits, errors, earlier, added = np.zeros((4, len(table.positions), table.actions))
    if table.actions:
        firsts = [turn.start for turn in table.turns]
        earlier[:] = np.nan
        earlier[:, 0], earlier[:, firsts[1:]] = 0, after[:, :-1]
        credits[:, firsts] = added[:, firsts] = after - earlier[:, firsts]
    for turn, each in zip(table.turns, plan.turns, strict=True):
        if each.credit:
            within = game.turn(turn) if len(table.turns) > 1 else game
            credits[:, turn.actions], errors[:, turn.actions] = each.credit(within, table.positions)
    magnitudes = game.magnitudes(plan.masks)
    if rules.built_in and not game.needs_gains:
        # Large values that cancel leave their rounding in a small subset value.
        magnitudes = np.maximum(magnitudes, largest_kept(table))
    return Credited(
        table.positions,
        table.start,
        after[:, -1],
        np.stack([credits, errors, earlier, added])[:, :, table.own],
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
    values, magnitudes = np.zeros((2, len(snapshots)))
    by_action = np.empty((4, len(rollouts)))
    exact, narrow = np.ones((2, len(snapshots)), bool)
    subset_values: dict[int, Floats] = {}
    for block in blocks:
        rows = block.positions
        values[rows], narrow[rows] = block.values, block.were_float32
        magnitudes[rows] = np.maximum(magnitudes[rows], block.magnitudes)
        exact[rows] &= block.exact
        actions = bounds[rows, None] + block.start + np.arange(block.by_action.shape[2])
        by_action[:, actions] = block.by_action
        if block.subset_values is not None:
            subset_values.update(zip(rows.tolist(), block.subset_values, strict=True))
    credits, errors, earlier, added = by_action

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

    unit = units[of_group]
    by_turn = _agreement_by_turn(
        added / unit, earlier / unit, base[rollouts], of_group, turns, tolerances
    )
    return Outcome(
        group_stds=stds,
        tolerances=tolerances,
        agreement=by_turn,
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


def _agreement_by_turn(
    added: Floats,
    earlier: Floats,
    advantages: Floats,
    groups: Indexes,
    turns: Indexes,
    tolerances: Floats,
) -> list[list[float]]:
    """For each group, up to its last turn. All but `tolerances` go by action, as in `Credited`."""
    firsts = np.flatnonzero(~np.isnan(earlier) & (turns < MAX_ACTIONS))
    groups, turns = groups[firsts], turns[firsts]
    lengths = np.ones(len(tolerances), np.intp)
    np.maximum.at(lengths, groups, turns + 1)
    ends = lengths.cumsum()
    sets = (ends - lengths)[groups] + turns
    flat = agreement(
        added[firsts], earlier[firsts], advantages[firsts], sets, tolerances.repeat(lengths)
    ).tolist()
    return [flat[start:end] for start, end in itertools.pairwise([0, *ends.tolist()])]


def _turn_numbers(snapshots: Sequence[Snapshot]) -> Indexes:
    turns = (each.turns or (0,) * len(each.counts) for each in snapshots)
    return np.fromiter(itertools.chain.from_iterable(turns), np.intp)
