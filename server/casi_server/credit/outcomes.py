"""From planned games to each action's advantage."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from casi_server.credit.advantages import centre, group_stds, project
from casi_server.credit.games import FilterGame, Game, RerunGame
from casi_server.credit.plans import Plan
from casi_server.credit.rules import Rules
from casi_server.credit.subsets import Floats, Indexes
from casi_server.credit.top_k import largest_kept


@dataclass(frozen=True)
class Credited:
    """A block of rollouts' credit. Every array has a row for each rollout."""

    positions: Indexes
    values: Floats
    credits: Floats
    standard_errors: Floats | None
    subset_values: Floats | None
    magnitudes: Floats
    """The largest of the numbers that the credits came from."""


@dataclass(frozen=True)
class Outcome:
    """A batch of groups, credited and shaped. The lists have an entry for each block."""

    blocks: list[Credited]
    offsets: list[Floats]
    advantages: list[Floats]
    group_stds: Floats


def credit(plan: Plan, evaluated: Floats) -> Credited:
    """`evaluated` is by `plan.valued` under `pr_rerun`, and by column under `pr_filter`."""
    table, rules = plan.table, plan.rules
    game: Game
    if rules.options.backend == "pr_rerun":
        game = RerunGame(plan.valued, evaluated)
    else:
        game = FilterGame.of(table, evaluated)
    credits, errors = plan.credit(game)
    magnitudes = game.magnitudes(plan.masks)
    if rules.built_in and isinstance(game, RerunGame):
        # Large values that cancel leave their rounding in a small subset value.
        magnitudes = np.maximum(magnitudes, largest_kept(table))
    values = game.subset_values(plan.masks[-1:])[:, 0]
    every_value = game.subset_values(plan.valued) if rules.options.return_subset_values else None
    return Credited(table.positions, values, credits, errors, every_value, magnitudes)


def shape(blocks: list[Credited], groups: Indexes, base: Floats, rules: Rules) -> Outcome:
    """A_i = A + beta * z_i, given each rollout's group and its advantage A."""
    centred = [centre(block.credits) for block in blocks]
    stds = _group_stds(blocks, centred, groups, rules.tolerance)
    divisors = np.where(stds > 0, stds, np.inf)[groups, None]
    offsets = [
        project(d / divisors[block.positions], rules.options.kappa)
        for block, d in zip(blocks, centred, strict=True)
    ]
    advantages = [
        base[block.positions, None] + rules.options.beta * z
        for block, z in zip(blocks, offsets, strict=True)
    ]
    return Outcome(blocks, offsets, advantages, stds)


def _group_stds(
    blocks: Sequence[Credited], centred: Sequence[Floats], groups: Indexes, tolerance: float
) -> Floats:
    magnitudes = np.full(groups[-1] + 1, np.finfo(float).tiny)
    for block in blocks:
        np.maximum.at(magnitudes, groups[block.positions], block.magnitudes)
    squares, actions = np.empty(len(groups)), np.empty(len(groups), np.intp)
    for block, d in zip(blocks, centred, strict=True):
        relative = d / magnitudes[groups[block.positions], None]
        squares[block.positions] = (relative * relative).sum(axis=1)
        actions[block.positions] = d.shape[1]
    return group_stds(squares, actions, groups, magnitudes, tolerance)
