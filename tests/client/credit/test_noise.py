"""An estimate's error must not be scaled up into a shift, and real differences must be."""

from dataclasses import replace

import numpy as np
import pytest

import casi
from tests.client.credit.direct import group_of, outcome_of

BETA = 0.2


def interchangeable(rng, actions, found=3, value=1.0):
    """Each finds candidates of its own, all worth the same, so the true offsets are 0."""
    return [
        casi.Action("", rng.integers(2**60, size=found), rng.random(found), [value] * found)
        for _ in range(actions)
    ]


def unequal(rng, actions):
    """Overlapping lists, whose candidates differ widely in value."""
    scores, values = rng.random(80), rng.exponential(size=80) * (rng.random(80) < 0.4)
    lists = [rng.choice(80, 6, replace=False) for _ in range(actions)]
    return [casi.Action("", keys, scores[keys], values[keys]) for keys in lists]


def mean_shift(group):
    return np.abs(outcome_of(group).advantages).mean()


@pytest.mark.parametrize("baseline", ["rollout", "group"])
@pytest.mark.parametrize("actions", [17, 32, 64])
def test_interchangeable_actions_are_not_shifted_by_a_shapley_estimate(actions, baseline):
    rng = np.random.default_rng(actions)
    outcome = outcome_of(group_of([interchangeable(rng, actions)] * 2, baseline=baseline))
    assert not outcome.exact.any()
    assert not outcome.advantages.any()
    assert outcome.group_stds == 0


@pytest.mark.parametrize("baseline", ["rollout", "group"])
@pytest.mark.parametrize("rollouts", [1, 8])
@pytest.mark.parametrize("actions", [2, 5, 20])
def test_interchangeable_actions_are_hardly_shifted_by_permutations(actions, rollouts, baseline):
    rng = np.random.default_rng(actions)
    groups = [
        group_of(
            [interchangeable(rng, actions, found=7) for _ in range(rollouts)],
            method="permutation",
            baseline=baseline,
        )
        for _ in range(40 // rollouts)
    ]
    assert np.mean([mean_shift(group) for group in groups]) < 0.02


@pytest.mark.parametrize("method", ["shapley", "permutation"])
@pytest.mark.parametrize("unit", [1e-290, 1, 1e290])
def test_real_games_of_20_actions_keep_their_whole_shift(method, unit):
    rng = np.random.default_rng(0)
    snapshots = [[replace(a, values=a.values * unit) for a in unequal(rng, 20)] for _ in range(3)]
    outcome = outcome_of(group_of(snapshots, method=method, kappa=100))
    credits = outcome.credits.reshape(3, 20) / unit
    centred = (credits - credits.mean(axis=1, keepdims=True)).ravel()
    assert not outcome.exact.any()
    assert outcome.advantages == pytest.approx(BETA * centred / centred.std())


def test_what_is_exact_beside_the_noise_keeps_its_shift():
    rng = np.random.default_rng(1)
    low, high = (interchangeable(rng, 20, value=value) for value in (1.0, 2.0))
    outcome = outcome_of(group_of([low, high], method="permutation", baseline="group"))
    lower, higher = outcome.advantages.reshape(2, 20)
    assert np.ptp(lower) == pytest.approx(0, abs=1e-12)
    assert higher == pytest.approx(-lower)
    assert higher.min() > 0.05

    exact = [casi.Action("", ["a"], [1], [0.5]), casi.Action(values=[])]
    outcome = outcome_of(group_of([exact, low], method="permutation", kappa=100))
    assert outcome.advantages[0] == pytest.approx(BETA * 0.25 / outcome.group_stds[0])
    assert outcome.advantages[2:] == pytest.approx(0, abs=1e-12)
