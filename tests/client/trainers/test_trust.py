"""A trainer's default options, and how far it trusts their shifts."""

import logging

import numpy as np
import pytest

import casi
from casi.tokens import Completion, tagged
from casi.trainers import Shaper, read_record
from casi.trainers.trust import TRAINER_DEFAULTS

BOTH = Completion(["first", "second"], np.array([-1, 0, 1]))


def step(shaper, rng, reward, groups=16, **keywords):
    """Rollouts of two turns, each of which finds a random value. `reward` is given both."""
    made = []
    for found in rng.random((groups, 8, 2)):
        rewards = np.array([reward(*each) for each in found])
        rollouts = [
            casi.Rollout(
                [
                    casi.Action(key, [key], [-turn], [values[turn]], turn=turn)
                    for turn, key in enumerate(BOTH.actions)
                ],
                advantage,
            )
            for values, advantage in zip(found, rewards - rewards.mean(), strict=True)
        ]
        made.append(casi.Group(rollouts))
    return shaper.shape(made, [BOTH] * 8 * groups, **keywords)


def shifts(shaped):
    return np.array([each.advantages - each.base_advantage for each in shaped.rollouts])


def shaper_of(client, **settings):
    return Shaper(client, tagged("search"), **settings)


def test_only_the_turn_that_the_reward_follows_keeps_its_shifts(client):
    shaper, whole = shaper_of(client), shaper_of(client, trust=1.0)
    for seed in range(4):
        trusted, full = (
            shifts(step(each, np.random.default_rng(seed), lambda first, second: second - first))
            for each in (shaper, whole)
        )
    assert not trusted[:, 0].any()
    assert trusted[:, 1].tolist() == full[:, 1].tolist()


def test_rewards_that_are_the_values_are_trusted_from_the_first_step(client):
    shaped = step(shaper_of(client), np.random.default_rng(0), lambda *found: sum(found), groups=1)
    assert shaped.metrics["casi/trust"] == 1


def test_a_fixed_trust_multiplies_the_shifts(client):
    half, whole = (
        shifts(step(shaper_of(client, trust=trust), np.random.default_rng(0), lambda a, b: -a, 2))
        for trust in (0.5, 1.0)
    )
    assert half == pytest.approx(whole / 2)
    with pytest.raises(casi.InvalidInputError, match="from 0 to 1"):
        shaper_of(client, trust=2)


def test_equal_rewards_and_evaluations_are_no_evidence(client):
    shaper, rng = shaper_of(client), np.random.default_rng(0)
    trust = step(shaper, rng, lambda a, b: 2 * a + b).metrics["casi/trust"]
    step(shaper, rng, lambda a, b: -a - b, groups=64, training=False)
    level = step(shaper, rng, lambda a, b: 1.0)
    assert level.metrics["casi/trust"] == trust > 0.5
    assert shifts(level).any()


def test_lost_trust_is_told_once_and_returns_with_agreement(client, caplog):
    shaper, rng = shaper_of(client, patience=2), np.random.default_rng(0)
    for _ in range(5):
        lost = step(shaper, rng, lambda a, b: -a - b, groups=8)
    assert lost.metrics["casi/trust"] == 0
    assert lost.metrics["casi/agreement"] < -0.5
    [warning] = [each for each in caplog.records if each.levelno == logging.WARNING]
    assert "does not trust" in warning.getMessage()
    assert step(shaper, rng, lambda a, b: 2 * a + b, groups=256).metrics["casi/trust"] > 0.5


@pytest.mark.parametrize(
    ("flags", "given", "sent"),
    [
        ({}, {}, TRAINER_DEFAULTS.given()),
        ({}, {"beta": 0.5}, TRAINER_DEFAULTS.given() | {"beta": 0.5}),
        ({}, {"method": "shapley"}, {"method": "shapley"}),
        ({"kappa": 1}, {}, TRAINER_DEFAULTS.given() | {"kappa": None}),
        ({"backend": "pr_filter"}, {}, {}),
    ],
)
def test_the_defaults_give_way_to_whatever_is_named(client, tmp_path, flags, given, sent):
    with casi.Client.local(**flags) if flags else client as served:
        shaper = shaper_of(served, options=casi.Options(**given), record=tmp_path / "r.jsonl")
        step(shaper, np.random.default_rng(0), max, groups=1)
    [recorded] = read_record(tmp_path / "r.jsonl")
    names = TRAINER_DEFAULTS.given()
    assert {name: getattr(recorded.group.options, name) for name in names} == {
        name: sent.get(name) for name in names
    }
