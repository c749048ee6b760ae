from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import casi
from casi.credit.cost import rollout_cost
from casi.credit.games import BACKENDS, RerunGame
from casi.credit.methods import METHODS
from casi.credit.subsets import Turn
from casi.options import Backend, Method
from tests import definition, strategies
from tests.client.credit.direct import outcome_of, plans_of


def with_options(group, **options):
    return replace(group, options=replace(group.options, **options))


def flat(rows):
    return np.array([number for row in rows for number in row], float)


def defined_credits(group):
    return flat(definition.rollout_credits(each.actions, group.options) for each in group.rollouts)


def test_every_option_has_its_object():
    assert set(METHODS) == set(get_args(Method))
    assert set(BACKENDS) == set(get_args(Backend))


@settings(max_examples=200)
@given(strategies.groups(), st.booleans())
def test_exact_methods_match_the_definition(group, every_subset):
    outcome = outcome_of(with_options(group, return_subset_values=every_subset))
    std, advantages = definition.advantages(group, group.options)
    assert outcome.exact.all()
    assert outcome.credits == pytest.approx(defined_credits(group), abs=1e-9)
    assert outcome.group_stds == pytest.approx([std], abs=1e-9)
    assert outcome.advantages == pytest.approx(flat(advantages), abs=1e-9)


@given(strategies.groups())
def test_permutations_close_in_on_shapley_within_their_errors(group):
    outcome = outcome_of(with_options(group, method="permutation", permutations=2000))
    misses = outcome.credits - defined_credits(with_options(group, method="shapley"))
    assert (np.abs(misses) <= 5 * outcome.standard_errors + 1e-9).all()
    assert (outcome.standard_errors < 0.3).all()


@given(strategies.groups(), st.sampled_from([5, 256]))
def test_a_rollouts_permutations_do_not_depend_on_the_others(group, max_evaluations):
    group = with_options(
        group, method="permutation", permutations=3, max_evaluations=max_evaluations
    )
    alone = [outcome_of(replace(group, rollouts=[each])).credits for each in group.rollouts]
    together = outcome_of(replace(group, rollouts=group.rollouts * 2)).credits
    assert together.tolist() == flat(alone * 2).tolist()


@given(strategies.groups(), st.sampled_from(get_args(Method)))
def test_a_plan_keeps_to_its_cost_and_never_skips_an_earlier_turn(group, method):
    for plan in plans_of(with_options(group, method=method)):
        masks, turns = plan.masks.tolist(), plan.table.turns
        assert masks == sorted(set(masks))
        assert masks[-1] == 2**plan.table.actions - 1
        assert np.count_nonzero(plan.pooled) <= rollout_cost(turns, plan.rules).subsets
        for turn in turns:
            earlier = 2**turn.start - 1
            assert all(mask & earlier == earlier for mask in masks if mask > earlier)


@pytest.mark.parametrize("unvalued", [0b010, 0b1000])
def test_a_subset_that_was_not_valued_cannot_be_read(unvalued):
    game = RerunGame(np.array([0b001, 0b111], np.uint64), np.array([[1.0, 3.0]]))
    with pytest.raises(LookupError, match=bin(unvalued)):
        game.subset_values(np.array([0b001, unvalued], np.uint64))
    with pytest.raises(LookupError):
        game.turn(Turn(2, 3))


def test_a_last_turn_reaches_the_64th_action():
    actions = [casi.Action("", [i], [i], [i], turn=i // 2) for i in range(64)]
    for backend in BACKENDS:
        group = casi.Group([casi.Rollout(actions, 0)], options=casi.Options(backend, top_k=64))
        assert outcome_of(group).credits.tolist() == list(range(64))
