import dataclasses
import math

import numpy as np
import pytest

from casi import InvalidInputError
from casi.credit.estimation.sample_plan import Overlap
from casi.credit.estimation.shapley import plan_shapley
from tests.client.credit.estimation.games import (
    Rollout,
    apply,
    plan_orders,
    random_actions,
    shapley,
)

either_fusion = pytest.mark.parametrize("repeats_count", [False, True])


def plan(rollout, max_pools, seed=0):
    return plan_shapley(rollout.overlap, max_pools=max_pools, rng=np.random.default_rng(seed))


def bits(mask, actions):
    return np.array([mask >> action & 1 for action in range(actions)])


def recall_game(actions):
    """Each candidate is worth its key, which Shapley splits equally among those that found it."""

    def value(mask):
        return sum({key for index, keys in enumerate(actions) if mask >> index & 1 for key in keys})

    credits = [sum(key / sum(key in other for other in actions) for key in own) for own in actions]
    return value, np.array(credits)


@either_fusion
@pytest.mark.parametrize("picks", [[0], [3], [3, 3], [0, 3, 1], [0, 1, 0, 2, 3, 1, 0], [2] * 8])
def test_is_exact_when_the_subsets_fit(picks, repeats_count):
    choices = [*random_actions(3, seed=1), {}]
    rollout = Rollout([choices[pick] for pick in picks], repeats_count=repeats_count)
    sample = plan(rollout, 32)
    credits, errors = apply(sample, rollout.ranked)
    assert sample.exact
    assert rollout.all in sample.masks.tolist()
    np.testing.assert_allclose(credits, shapley(len(picks), rollout.ranked), atol=1e-13)
    assert not errors.any()


@pytest.mark.parametrize("actions", [8, 13])
def test_is_exact_just_when_the_distinct_pools_fit(actions):
    rollout = Rollout(random_actions(actions, seed=2, length=3), depth=2)
    pools = rollout.cost(range(1, 2**actions))
    assert pools < 100
    sample = plan(rollout, pools)
    assert sample.exact
    assert len(sample.masks) == pools
    expected = shapley(actions, rollout.ranked)
    np.testing.assert_allclose(apply(sample, rollout.ranked)[0], expected, atol=1e-13)

    one_short = plan(rollout, pools - 1)
    assert not one_short.exact
    np.testing.assert_allclose(apply(one_short, rollout.ranked)[0], expected, atol=0.02)


@pytest.mark.parametrize(("repeats_count", "kinds", "pools"), [(False, 7, 127), (True, 2, 483)])
def test_64_copies_of_a_few_actions_are_exact(repeats_count, kinds, pools):
    choices = [{}, *random_actions(kinds, seed=3)]
    actions = [choices[index % len(choices)] for index in range(64)]
    value, expected = recall_game(actions)
    sample = plan(Rollout(actions, repeats_count=repeats_count), pools)
    assert sample.exact
    np.testing.assert_allclose(apply(sample, value)[0], expected, rtol=1e-11)


def test_stops_naming_pools_soon_after_the_limit():
    rollout, named = Rollout(random_actions(16, seed=4), repeats_count=True), []
    overlap = dataclasses.replace(
        rollout.overlap, identify=lambda masks: named.extend(masks) or rollout.identify(masks)
    )
    plan_shapley(overlap, max_pools=256, rng=np.random.default_rng(0))
    assert len(named) < 400


@pytest.mark.parametrize("seed", range(30))
def test_any_estimate_is_within_its_limit_efficient_and_symmetric(seed):
    rng = np.random.default_rng(seed)
    count, max_pools = int(rng.choice([3, 6, 13, 20, 64])), int(rng.choice([2, 3, 7, 40, 100]))
    choices = [{}, *random_actions(int(rng.integers(2, 2 * count)), seed, length=3)]
    actions = [choices[pick] for pick in rng.integers(len(choices), size=count)]
    rollout = Rollout(actions, repeats_count=seed % 2, depth=[None, None, 4][seed % 3])
    sample = plan(rollout, max_pools, seed)
    masks = sample.masks.tolist()
    assert rollout.all in masks
    assert rollout.cost(masks) == len(masks) <= max_pools

    values = rng.normal(size=len(masks))
    credits, errors = sample.credit(values)
    assert credits.sum() == pytest.approx(values[masks.index(rollout.all)], abs=1e-11)
    assert np.isfinite(errors).all()
    assert np.array_equal(credits, credits[rollout.overlap.twins])
    assert np.array_equal(errors, errors[rollout.overlap.twins])
    empty = [not action for action in actions]
    assert not credits[empty].any()
    assert not errors[empty].any()


def test_the_seed_alone_decides_the_estimate():
    rollout = Rollout(random_actions(14, seed=5))
    first, again, other = (apply(plan(rollout, 64, seed), rollout.reranked) for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first[0], other[0])


@pytest.mark.parametrize("unit", [1e-300, -3.0, 1e299])
def test_the_unit_of_value_does_not_matter(unit):
    rollout = Rollout(random_actions(14, seed=6))
    sample = plan(rollout, 64)
    credits, errors = apply(sample, rollout.reranked)
    scaled = apply(sample, lambda mask: unit * rollout.reranked(mask))
    np.testing.assert_allclose(scaled[0] / unit, credits, atol=1e-7)
    np.testing.assert_allclose(scaled[1] / abs(unit), errors, atol=1e-7)


@pytest.mark.parametrize("constant", [0.0, 7.0])
@pytest.mark.parametrize("max_pools", [2, 64])
def test_a_constant_game_is_shared_equally(constant, max_pools):
    sample = plan(Rollout(random_actions(14, seed=7)), max_pools)
    credits, errors = apply(sample, lambda _: constant)
    np.testing.assert_allclose(credits, constant / 14, atol=1e-12)
    assert np.isfinite(errors).all()


def test_one_pool_is_refused_unless_it_is_the_only_one():
    rollout = Rollout(random_actions(5, seed=8))
    with pytest.raises(InvalidInputError, match="max_evaluations to at least 2"):
        plan(rollout, 1)
    assert plan(Rollout([{1: 9, key: 1} for key in range(2, 7)], depth=1), 1).exact


@either_fusion
@pytest.mark.parametrize("game", ["reranked", "ranked"])
def test_beats_permutations_tenfold_with_errors_that_cover_the_truth(game, repeats_count):
    misses, errors, permutation_misses = [], [], []
    for seed in range(5):
        rollout = Rollout(random_actions(10, seed), repeats_count=repeats_count)
        value = getattr(rollout, game)
        truth = shapley(10, value)
        credits, error = apply(plan(rollout, 64, seed), value)
        orders = plan_orders(rollout, max_pools=64, seed=seed)
        misses.append(credits - truth)
        errors.append(error)
        permutation_misses.append(apply(orders, value)[0] - truth)
    assert np.linalg.norm(misses) < np.linalg.norm(permutation_misses) / math.sqrt(10)
    assert np.mean(np.abs(misses) <= 2 * np.array(errors)) >= 0.9
    assert np.linalg.norm(errors) < np.linalg.norm(permutation_misses) / 3


@pytest.mark.parametrize("count", [12, 32])
def test_learns_a_game_of_pairs_that_has_nothing_to_do_with_the_candidates(count):
    effects = np.random.default_rng(9).normal(size=(count, count))
    sample = plan(Rollout(random_actions(count, seed=9), repeats_count=True), 256)
    credits, _ = apply(sample, lambda mask: bits(mask, count) @ effects @ bits(mask, count))
    np.testing.assert_allclose(credits, (effects.sum(axis=0) + effects.sum(axis=1)) / 2, atol=0.01)


@pytest.mark.parametrize(("count", "max_pools"), [(64, 256), (12, 1500), (20, 1100), (20, 2**15)])
def test_many_actions_or_many_pools_come_close_to_a_known_answer(count, max_pools):
    actions = random_actions(count, seed=10)
    value, truth = recall_game(actions)
    overlap = dataclasses.replace(
        Rollout(actions).overlap, identify=lambda masks: [mask.tobytes() for mask in masks]
    )
    sample = plan_shapley(overlap, max_pools=max_pools, rng=np.random.default_rng(0))
    credits, errors = apply(sample, value)
    assert 0.99 * max_pools <= len(sample.masks) <= max_pools
    assert credits.sum() == pytest.approx(truth.sum(), rel=1e-12)
    assert np.linalg.norm(credits - truth) < 0.1 * np.linalg.norm(truth - truth.mean())
    assert np.mean(np.abs(credits - truth) <= 3 * errors) >= 0.9


@either_fusion
def test_thousands_of_candidates_with_scores_of_any_sign_and_size(repeats_count):
    rng = np.random.default_rng(11)
    found = rng.random((16, 5000)) < rng.uniform(0.05, 0.3, size=(16, 1))
    scores = rng.random(found.shape) if repeats_count else 1e300 * rng.uniform(-1, 1, found.shape)
    overlap = Overlap(
        found,
        np.where(found, scores, -np.inf),
        rng.normal(size=5000) ** 3,
        np.arange(16),
        repeats_count,
        lambda masks: [mask.tobytes() for mask in masks],
    )
    sample = plan_shapley(overlap, max_pools=128, rng=rng)
    credits, _ = apply(sample, lambda mask: found[bits(mask, 16) > 0].any(axis=0).sum())
    np.testing.assert_allclose(credits, found @ (1 / found.sum(axis=0).clip(1)), rtol=0.05)


@pytest.mark.parametrize(("count", "max_pools"), [(9, 256), (20, 64), (32, 256)])
def test_interchangeable_actions_differ_by_far_less_than_their_errors(count, max_pools):
    sample = plan(Rollout(random_actions(count, seed=12), repeats_count=True), max_pools)
    for by_size in (np.arange(count + 1).clip(max=2), np.random.default_rng(0).normal(size=65)):
        credits, errors = sample.credit(by_size[[m.bit_count() for m in sample.masks.tolist()]])
        assert credits.std() < 0.3 * errors.mean()


def test_the_candidates_values_sharpen_the_estimate_of_an_evaluator_that_goes_by_them():
    misses = {"given": [], "withheld": []}
    for seed in range(4):
        rollout = Rollout(random_actions(10, seed))
        truth, given = shapley(10, rollout.ranked), rollout.overlap
        withheld = dataclasses.replace(given, values=0 * given.values)
        for name, overlap in (("given", given), ("withheld", withheld)):
            sample = plan_shapley(overlap, max_pools=64, rng=np.random.default_rng(seed))
            misses[name].append(apply(sample, rollout.ranked)[0] - truth)
    assert np.linalg.norm(misses["given"]) < 0.2 * np.linalg.norm(misses["withheld"])
