"""Agreement, and the other figures that say whether credit can be believed."""

import numpy as np
import pytest
from hypothesis import given, settings

import casi
from harness.servers import CasiServer
from tests import definition, strategies
from tests.client.credit.direct import outcome_of


@pytest.fixture(scope="module")
def client(server):
    with casi.Client(server.address) as client:
        yield client


def group_of(added, advantages, turns=True, **options):
    """`added` has, for each rollout, the value that each of its searches found."""
    rollouts = [
        casi.Rollout(
            [
                casi.Action("", [f"d{n}"], [-n], [value], turn=n if turns else None)
                for n, value in enumerate(values)
            ],
            advantage,
        )
        for values, advantage in zip(added, advantages, strict=True)
    ]
    return casi.Group(rollouts, options=casi.Options(**options))


@settings(max_examples=60)
@given(strategies.groups(size=(3, 6)))
def test_it_matches_the_definition(group):
    expected = definition.agreement(group, group.options)
    assert outcome_of(group).agreement == [pytest.approx(expected, abs=1e-9, nan_ok=True)]


def test_a_turn_is_judged_apart_from_what_earlier_turns_found(client):
    """The second turn adds most where the first found least, but the reward follows both."""
    added = [[3, 0], [3, 1], [0, 2], [0, 3]]
    result = client.assign(group_of(added, [6, 7, 2, 3]))
    assert result.agreement == pytest.approx([4 / 17**0.5, 1])


def test_groups_of_one_stream_do_not_affect_each_other(client):
    groups = [
        group_of([[0], [1], [2]], [-1, 0, 1], turns=False),
        group_of([[], [], []], [-1, 0, 1]),
        group_of([[0, 1], [1, 1], [2]], [1, 0, -1]),
    ]
    found = [result.agreement.tolist() for result in client.stream(groups)]
    assert found == [pytest.approx(each, nan_ok=True) for each in ([1], [np.nan], [-1, np.nan])]


@pytest.mark.parametrize(
    ("added", "advantages"),
    [
        ([[0], [1]], [-1, 1]),
        ([[0], [1], [2]], [0.1, 0.1, 0.1]),
        ([[0.1, 0.2], [0.3, 0], [0.15, 0.15]], [-1, 0, 1]),
    ],
    ids=["two rollouts", "equal rewards", "values equal but for rounding"],
)
def test_a_group_that_cannot_tell_gives_nan(client, added, advantages):
    assert np.isnan(client.assign(group_of(added, advantages, turns=False)).agreement).all()


@pytest.mark.parametrize("unit", [1e-300, 1e290])
def test_units_do_not_matter(client, unit):
    result = client.assign(group_of([[0], [unit], [3 * unit]], [-unit, unit, 0]))
    assert result.agreement == pytest.approx([np.corrcoef([0, 1, 3], [-1, 1, 0])[0, 1]])


def test_a_huge_turn_number_does_not_make_a_huge_reply(client):
    rollout = casi.Rollout([casi.Action("", ["d"], [0], [1], turn=2**31)], 0)
    assert len(client.assign(casi.Group([rollout])).agreement) == 1


def test_prometheus_has_each_runs_recent_mean():
    with CasiServer() as server, casi.Client(server.address, run="job") as client:
        client.assign(group_of([[0], [1], [2]], [-1, 0, 1]))
        assert server.metric("casi_reward_agreement", run="job") == pytest.approx(1)
        client.assign(group_of([[0], [1], [2]], [1, 0, -1]))
        assert server.metric("casi_reward_agreement", run="job") == pytest.approx(0, abs=0.01)


def test_wasted_actions_and_rewards_that_differ_are_counted_beyond_rounding(client):
    group = group_of([[0.1, 0.2, -0.3], [0, 1e-3]], [0, 0])
    group.rollouts[0].reward, group.rollouts[1].reward = 0.0, 2e-3
    result = client.assign(group)
    assert [each.tolist() for each in result.wasted()] == [[False, False, True], [True, False]]
    assert result.reward_mismatches == 1


@pytest.mark.parametrize(
    ("first", "second", "shifted"),
    [
        (np.float32([0.1, 0.2]).tolist(), np.float32([0.3]).tolist(), False),
        ([0.1, 0.2], [0.3 + 1e-9], True),
        ([2.0**23, 1], [2.0**23], True),
        ([2.0**23, 0.25], [2.0**23], True),
    ],
)
def test_float32_is_known_by_its_bits_and_exact_numbers_are_not(client, first, second, shifted):
    actions = [
        casi.Action("", [f"{n}-{i}" for i in range(len(values))], [0] * len(values), values)
        for n, values in enumerate((first, second))
    ]
    [rollout] = client.assign(casi.Group([casi.Rollout(actions, 0.0)])).rollouts
    assert rollout.advantages.any() == shifted
