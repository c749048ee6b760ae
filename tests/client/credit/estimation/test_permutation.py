import numpy as np
import pytest

from casi import InvalidInputError
from tests.client.credit.estimation.games import Rollout, apply, random_actions, shapley
from tests.client.credit.estimation.games import plan_orders as plan


def test_gives_the_mean_marginal_and_its_standard_error():
    rollout = Rollout(random_actions(5, seed=1))
    rng, marginals = np.random.default_rng(0), []
    for _ in range(200):
        places = rng.permutation(5).tolist()
        before = [sum(1 << a for a in range(5) if places[a] < place) for place in places]
        marginals.append(
            [rollout.reranked(m | 1 << a) - rollout.reranked(m) for a, m in enumerate(before)]
        )
    sample = plan(rollout, 200)
    credits, errors = apply(sample, rollout.reranked)
    assert not sample.exact
    np.testing.assert_allclose(credits, np.mean(marginals, axis=0))
    np.testing.assert_allclose(errors, np.std(marginals, axis=0, ddof=1) / np.sqrt(200))


@pytest.mark.parametrize("repeats_count", [False, True])
def test_converges_with_copies_alike_and_empty_actions_at_zero(repeats_count):
    a, b, c = random_actions(3, seed=2)
    rollout = Rollout([a, {}, b, a, c, b, a], repeats_count=repeats_count)
    credits, errors = apply(plan(rollout, 4000), rollout.ranked)
    assert np.all(np.abs(credits - shapley(7, rollout.ranked)) <= 4 * errors)
    assert errors.max() < 0.03
    assert credits.sum() == pytest.approx(rollout.ranked(rollout.all))
    assert np.array_equal(credits, credits[rollout.overlap.twins])
    assert np.array_equal(errors, errors[rollout.overlap.twins])
    assert credits[1] == errors[1] == 0


@pytest.mark.parametrize("depth", [None, 3])
def test_takes_as_many_whole_orders_as_fit(depth):
    rollout = Rollout(random_actions(12, seed=3), depth=depth)
    fitting = max(n for n in range(1, 40) if rollout.cost(plan(rollout, n).masks) <= 40)
    sample = plan(rollout, 64, max_pools=40)
    assert rollout.cost(sample.masks) == rollout.cost(plan(rollout, fitting).masks) <= 40
    assert np.array_equal(
        apply(sample, rollout.ranked), apply(plan(rollout, fitting), rollout.ranked)
    )


def test_a_limit_below_one_order_is_refused_with_the_least_that_would_do():
    rollout = Rollout(random_actions(64, seed=4), repeats_count=True)
    with pytest.raises(InvalidInputError, match="max_evaluations to at least 64"):
        plan(rollout, max_pools=63)
    sample = plan(rollout, max_pools=64)
    assert len(sample.masks) == 64
    assert rollout.all in sample.masks.tolist()


@pytest.mark.parametrize("unit", [1e-300, 1.0, 1e299])
def test_one_order_has_finite_errors_that_are_not_zero(unit):
    rollout = Rollout(random_actions(6, seed=5))
    credits, errors = apply(plan(rollout, 1), lambda mask: unit * rollout.reranked(mask))
    np.testing.assert_allclose(errors / unit, np.sqrt(np.mean((credits / unit) ** 2)))
    assert errors.all()


@pytest.mark.parametrize("max_pools", [None, 1])
@pytest.mark.parametrize(
    ("actions", "expected"), [([{}], [0]), ([{}, {}], [0, 0]), ([{2: 1}, {}, {2: 1}], [1, 0, 1])]
)
def test_one_distinct_action_or_none_is_exact(actions, expected, max_pools):
    rollout = Rollout(actions)
    sample = plan(rollout, max_pools=max_pools)
    credits, errors = apply(sample, rollout.ranked)
    assert sample.exact
    assert sample.masks.tolist() == [rollout.all]
    assert credits.tolist() == expected
    assert not errors.any()
