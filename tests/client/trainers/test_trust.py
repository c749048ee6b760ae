"""A trainer's default options, and how far it trusts their shifts."""

import logging
from types import SimpleNamespace

import numpy as np
import pytest

import casi
from casi.tokens import Completion, tagged
from casi.trainers import Shaper, read_record
from casi.trainers.trust import TRAINER_DEFAULTS, Trust

BOTH = Completion(["first", "second"], np.array([-1, 0, 1]))


def step(shaper, rng, reward, groups=16, size=8, **keywords):
    """Rollouts of two turns, each of which finds a random value. `reward` is given both."""
    made = []
    for found in rng.random((groups, size, 2)):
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
    return shaper.shape(made, [BOTH] * size * groups, **keywords)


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


@pytest.mark.parametrize(("reward", "size"), [(lambda a, b: 0.0, 8), (lambda a, b: a - b, 2)])
def test_credit_that_no_reward_has_checked_is_not_applied(client, caplog, reward, size):
    shaped = step(shaper_of(client, patience=1), np.random.default_rng(0), reward, size=size)
    assert not shifts(shaped).any()
    assert "at least three rollouts" in caplog.text


def result(agreement, size=8):
    """A group whose rewards differ, and are not its values."""
    credits = np.zeros(len(agreement))
    rollouts = [
        SimpleNamespace(value=0.0, base_advantage=float(n), credits=credits) for n in range(size)
    ]
    return SimpleNamespace(rollouts=rollouts, agreement=np.array(agreement))


def trust_after(results):
    trust = Trust()
    for each in results:
        trust.update([each])
    return trust.by_turn()


def test_one_lucky_group_earns_no_trust():
    assert not trust_after([result([-0.4, 1.0])]).any()


def test_the_same_mean_earns_more_trust_from_larger_groups():
    doubted = [result([-0.5], 8)]
    small, large = (trust_after(doubted + [result([0.3], size)] * 20)[0] for size in (4, 64))
    assert small < 0.5
    assert large == 1


@pytest.mark.parametrize(("usual", "stray", "expected"), [(0.4, -0.5, 1), (0.0, 0.6, 0)])
def test_a_turn_with_little_or_no_evidence_follows_the_others(usual, stray, expected):
    results = [result([usual] * 5)] * 50 + [result([usual] * 5 + [np.nan, stray], size=4)]
    assert set(trust_after(results)) == {expected}


@pytest.mark.parametrize("seed", range(5))
def test_noise_is_seldom_trusted_in_any_of_fifty_turns(seed):
    rng, trust, applied = np.random.default_rng(seed), Trust(), []
    for _ in range(60):
        lengths = np.minimum(rng.geometric(0.08, 8), 50)
        trust.update([result(rng.normal(0, 6**-0.5, length)) for length in lengths])
        applied.append(trust.by_turn()[:50])
    assert np.mean(applied[2:]) < 0.03


def test_values_that_go_wrong_lose_the_trust_that_they_had_earned():
    earned = [result([0.4])] * 1000
    assert trust_after(earned)[0] == 1
    assert trust_after(earned + [result([0.0])] * 400)[0] == 0


@pytest.mark.parametrize(
    ("opening", "page"),
    [
        ("open(title='Bay of Fundy', source='Gales')", "text"),
        ("visit(url=['Nowhere', 'Bay of Fundy'])", "text"),
        ("Bay of Fundy", "text"),
        ("get_document(docid=77120)", "text"),
        ("open(place='first')", 7),
    ],
)
@pytest.mark.parametrize("trust", [None, 1.0])
def test_the_search_that_led_to_the_useful_page_is_not_penalised(client, opening, page, trust):
    def rollout(advantage, *turns):
        actions = [
            casi.Action(key, [found], None, [value], texts=[text], turn=turn)
            for turn, (key, found, text, value) in enumerate(turns)
        ]
        owners = np.arange(len(actions))
        return casi.Rollout(actions, advantage), Completion([a.key for a in actions], owners)

    idle, lead = (
        ("search(query='weather', source='Gales')", 1, "Gales", 0),
        ("tides", 7, "[77120] Bay of Fundy", 0),
    )
    useful = opening, page, "It has the highest tides.", 1
    rollouts, completions = zip(
        rollout(0.5, ("wind", 2, "Gusts", 0), lead, useful),
        rollout(0.5, lead, useful),
        rollout(-1.0, ("wind", 2, "Gusts", 0), idle, useful),
        strict=True,
    )
    shaper = Shaper(client, trust=trust)
    step(shaper, np.random.default_rng(0), lambda a, b: 2 * a + b)  # earns trust
    shaped = shaper.shape([casi.Group(list(rollouts))], completions)
    led, opened, wasted = (each.advantages[1] - each.base_advantage for each in shaped.rollouts)
    assert wasted < 0 < opened
    assert led == pytest.approx(wasted if trust else 0)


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
